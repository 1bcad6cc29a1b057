"""What to edit in a script, and what `tune` must say beside that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from audiobench.findings.script import OWN_KEYS_PLACE
from audiobench.findings.units import count, percent, times
from audiobench.findings.whereabouts import MOSTLY, costliest_function, described
from audiobench.result.answer import Finding
from audiobench.result.races import KEEPS_CLIPS, Edit, LoaderSetting, Sameness, TriedSetting
from audiobench.result.records import TuneScriptRecord
from audiobench.result.script import ScriptFacts, Site

NOTABLE_WAIT = 0.05  # of the time

SAMENESS_WORDS: dict[Sameness, str] = {
    "same": "the same batches",
    "rounding": "the same batches but for rounding",
    "draws": "the same clips, but other random draws",
    "order": "the same clips in another order",
    "repeats": "repeated clips",
    "drops": "fewer clips",
    "other": "other clips",
    "unproven": "clips that could not be checked",
}
_KEYWORDS = {
    "loader.workers": "num_workers",
    "loader.prefetch": "prefetch_factor",
    "loader.persistent_workers": "persistent_workers",
    "loader.pin_memory": "pin_memory",
}
_SPLIT_CURE = "Give each worker its own part of the stream, by torch.utils.data.get_worker_info(), and tune again."
_REFUSALS: dict[Sameness, str] = {
    "repeats": f"its workers repeat clips. {_SPLIT_CURE}",
    "drops": "it drops clips. See how the stream is split among workers, and whether drop_last is set.",
    "other": "it gives other data, which no random draw explains. Workers may share a file that is kept open.",
    "unproven": "it splits the stream anew, and it could not be shown that an epoch keeps each clip once. If the "
    "stream is long, tune on a part of it, or raise measure.seconds.",
}


@dataclass(frozen=True)
class Outcome:
    """What the search knows of the setting that is to be used."""

    kept: LoaderSetting
    is_saturated: bool
    short_of: str | None
    own_generators: Sequence[str]  # that the script's dataset draws from
    refuses_persistence: bool


def site_words(site: Site | Edit) -> str:
    """Say where an edit goes."""
    line = f"{Path(site.file).name}:{site.line}"
    return {
        "command": "on the script's command line",
        "environment": "before the command",
        "library": f"wherever {line} takes its loader's arguments from",
    }.get(site.where, f"at {line}")


def site_of(keyword: str, facts: ScriptFacts) -> Site:
    """Give the site of a DataLoader's argument. With none known, it is the line that iterates the loader."""
    file, _, line = facts.loaders[(facts.picked or 1) - 1].site.rpartition(":")
    return facts.sites.get(keyword) or Site("library", file, int(line), f"{keyword}={{}}")


def in_scripts_terms(finding: Finding, facts: ScriptFacts) -> Finding:
    """Turn a finding's overrides into an edit of the script. Of audiobench's own keys, only `profile`'s are kept."""
    values = dict(word.split("=", 1) for word in finding.overrides)
    for key, keyword in _KEYWORDS.items():
        if key in values:
            site = site_of(keyword, facts)
            return replace(finding, overrides=[site.text(values[key])], where=site_words(site))
    own = [word for word in finding.overrides if word.startswith("measure.seconds=")]
    return replace(finding, overrides=own, where=OWN_KEYS_PLACE if own else "")


def edits_of(start: LoaderSetting, kept: LoaderSetting, facts: ScriptFacts, sameness: Sameness | None) -> list[Edit]:
    """List the edits that turn the script's own setting into the one that is `kept`."""
    edits = []
    for keyword, value in start.changes_to(kept).items():
        site = site_of(keyword, facts)
        text = site.text(value)
        shown: int | bool | str = value
        if keyword == "worker_init_fn":  # its site holds the whole edit
            text = site.form
            shown = text.partition("=")[2]
        edits.append(Edit(site.file, site.line, keyword, shown, text, sameness == "same", site.where))
    return edits


def changes_words(start: LoaderSetting, setting: LoaderSetting) -> str:
    """Write what sets a setting apart from the script's own."""
    words = (
        "one thread a worker" if keyword == "worker_init_fn" else f"{keyword}={value}"
        for keyword, value in start.changes_to(setting).items()
    )
    return ", ".join(words) or "the script's own setting"


def tuning_findings(result: TuneScriptRecord, outcome: Outcome) -> Iterator[Finding]:
    """Name what still limits training, and each faster setting that is not proposed."""
    start = result.trials[0]
    kept = result.trials[result.chosen]
    if (kept.wait_share or 0.0) > NOTABLE_WAIT:
        yield _limit(result, kept, outcome)
    if result.edits and outcome.own_generators and not start.setting.num_workers and kept.setting.num_workers:
        yield Finding(
            "copied_generator",
            f"Each worker gets a copy of {outcome.own_generators[0]}, so they all draw the same numbers, and again in "
            "every epoch. Seed it in worker_init_fn, from torch.initial_seed().",
        )
    if outcome.refuses_persistence:
        yield Finding(
            "not_persistent",
            "persistent_workers=True would be faster. It is not proposed, since the script was not seen to go on to "
            "another epoch with the same loader and the same data. Kept workers would miss a change.",
        )
    refused = [trial for trial in result.trials if trial.sameness and trial.sameness not in KEEPS_CLIPS]
    if refused := sorted(refused, key=lambda trial: trial.pace_ms or 0.0):
        trial = refused[0]
        assert trial.sameness and trial.pace_ms and start.pace_ms
        yield Finding(
            "changes_clips",
            f"{changes_words(start.setting, trial.setting)} would be about {times(start.pace_ms / trial.pace_ms)} "
            f"faster. It is not proposed, since {_REFUSALS[trial.sameness]}",
        )
    if failed := next((trial for trial in result.trials if trial.pace_ms is None), None):
        cause = failed.reason.strip().rpartition("\n")[2]
        yield Finding(
            "setting_failed", f"The script failed with {changes_words(start.setting, failed.setting)}: {cause}"
        )


def _limit(result: TuneScriptRecord, kept: TriedSetting, outcome: Outcome) -> Finding:
    waits = f"It {'still ' if result.edits else ''}waits {percent(kept.wait_share or 0.0)} of the time."
    hotspot = costliest_function(result.hotspots)
    costliest = f" The loader's costliest part is {described(hotspot)}." if hotspot else ""
    restarts_ms = [turn.restart_ms for turn in kept.turns if turn.restart_ms is not None]
    restart_ms = max(restarts_ms, default=0.0) / (result.epoch_batches or 1)
    if restart_ms > MOSTLY * (kept.wait_share or 0.0) * (kept.pace_ms or 0.0):
        code = "epoch_restart"
        limit = (
            f"Most of that is for the first batch of each epoch, which has {count(result.epoch_batches or 1, 'batch')}."
        )
    elif outcome.is_saturated:
        code = "cpu_limit"
        limit = f"The limit is the CPU: a rank has {count(round(result.budget.cores, 1), 'core')}, and keeps them busy."
    elif outcome.short_of:
        code = "memory_limit"
        limit = f"More workers would not fit in {outcome.short_of}."
    else:
        code = "loader_limit"
        limit = "No other setting that keeps the clips makes training faster, so do less work for each batch."
    return Finding(code, f"{waits} {limit}{costliest}", share=kept.wait_share)
