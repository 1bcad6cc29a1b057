"""The reports of `tune` on a script, and of `compare` on commands."""

from collections.abc import Iterator, Sequence
from functools import partial

from audiobench.findings.edits import NOTABLE_WAIT, SAMENESS_WORDS, changes_words, site_words
from audiobench.findings.script import files_label, script_labels
from audiobench.findings.units import count, ms, percent, size, times
from audiobench.report.diff import OUTCOME_COLOURS
from audiobench.report.document import Code, Document, Findings, Labels, Part, Plot, Table
from audiobench.report.hotspots import hotspots_section
from audiobench.report.plots import plot_paces
from audiobench.report.profile import files_section
from audiobench.report.shared import closing_sections
from audiobench.result.races import CommandRow, TriedSetting
from audiobench.result.records import CompareScriptsRecord, TuneScriptRecord
from audiobench.result.rows import Ratio

_LEFT_OUT = "Validation and saving are left out."


def tune_script_document(result: TuneScriptRecord) -> Document:
    start = result.trials[0]
    kept = result.trials[result.chosen]
    summary: list[Part] = []
    if result.edits and result.gain and kept.sameness:
        title = f"Training is {_speed(result.gain)}, with {SAMENESS_WORDS[kept.sameness]}."
        lead = f"A step takes {ms(kept.pace_ms or 0)} ms, where it took {ms(start.pace_ms or 0)}. Make these edits:"
        summary.append(Table(["Paste", "Where"], [(edit.text, site_words(edit)) for edit in result.edits], "rows"))
    else:
        title = "Change nothing: no setting of the loader makes training faster."
        if any(finding.code == "changes_clips" for finding in result.findings):
            title = "Change nothing: no setting that keeps the clips makes training faster."
        lead = ""
        if start.wait_share is not None and start.wait_share <= NOTABLE_WAIT:
            lead = f"Training waits {percent(start.wait_share)} of the time, so the limit is the step itself."
        if result.gain:
            lead += f" The best other setting was {_speed(result.gain)}."
    if result.findings:
        summary.append(Findings(result.findings))
    names = [changes_words(start.setting, trial.setting) for trial in result.trials]
    header = ["Setting", "ms a step", "Waits", "Workers' memory", "Gives"]
    table = Table(header, list(map(_trial_row, names, result.trials)), "with header")
    measured = [
        (name, trial.pace_ms, trial.wait_share)
        for name, trial in zip(names, result.trials, strict=True)
        if trial.pace_ms
    ]
    sections: dict[str, Sequence[Part]] = {
        "Settings": [table, Plot("Each setting's step", "report-settings.png", partial(plot_paces, measured))],
        "Method": [Labels(list(_tuning_labels(result)))],
        "Hotspots": hotspots_section(result.hotspots),
        "Failures": [Code(trial.reason.rstrip()) for trial in result.trials if trial.reason],
        "The script's files": files_section(result.files),
    }
    return Document(
        title, lead.strip(), summary, sections | closing_sections(result, tracebacks_in_terminal=False), "green"
    )


def _trial_row(name: str, trial: TriedSetting) -> tuple[str, ...]:
    if trial.pace_ms is None:
        return name, "failed", "", "", ""
    gives = SAMENESS_WORDS[trial.sameness] if trial.sameness else ""
    return name, ms(trial.pace_ms), _waits(trial.wait_share), size(trial.memory_bytes), gives


def _tuning_labels(result: TuneScriptRecord) -> Iterator[str]:
    yield _device_label(result.script.world_size, is_on_gpu=result.is_on_gpu)
    yield script_labels(result.script, None)[0]
    between = _between_epochs(is_counted=result.between_epochs_ms is not None)
    yield f"The script was started {_how_often(result.starts)}. {_LEFT_OUT}{between if result.edits else ''}"
    if result.is_split_on_trust:
        yield "The stream's epoch was too long to read. Its start repeats no clip, and its library splits it by shard."
    if result.edits:
        yield "The gain is from new turns of both settings. The other rows have few turns, and are rough."
    yield from files_label(result.files)


def compare_scripts_document(result: CompareScriptsRecord) -> Document:
    others = result.rows[1:]
    title = _verdict(others[0], "Training")
    lead = f"The loader alone is {_speed(others[0].preprocessing)}."
    if len(others) > 1:
        number, best = max(enumerate(others, 2), key=lambda pair: pair[1].training.value if pair[1].training else 0)
        title = _verdict(best, f"Training under command {number}")
        lead = "It is the fastest of those that are set against the first."
    header = ["", "Loader, ms a batch", "Speed", "Training, ms a step", "Speed", "Waits", "Command"]
    rows = [_command_row(number, row) for number, row in enumerate(result.rows, 1)]
    changes = [
        (number, change.name, ms(change.before), ms(change.after))
        for number, row in enumerate(others, 2)
        for change in row.changes
    ]
    measured = [(row.command, row.pace_ms, row.wait_share) for row in result.rows]
    summary: list[Part] = [Findings(result.findings)] if result.findings else []
    summary.append(Table(header, rows, "with header"))
    if changes:
        summary.append(Table(["", "What accounts for it", "ms a batch before", "After"], changes, "with header"))
    summary.append(Plot("Each command's step", "report-commands.png", partial(plot_paces, measured)))
    sections: dict[str, Sequence[Part]] = {
        "Method": [Labels(list(_comparing_labels(result)))],
        "The scripts' files": files_section(result.files),
    }
    return Document(
        title,
        lead,
        summary,
        sections | closing_sections(result, tracebacks_in_terminal=False),
        OUTCOME_COLOURS[result.outcome],
    )


def _verdict(row: CommandRow, subject: str) -> str:
    batches = f"other batches: {row.difference}"
    if row.same_batches:
        batches = f"the same first {count(row.compared_batches, 'batch')}"
        if row.is_whole_epoch:
            batches = "the same batches" if row.has_next_epoch else "the same batches in the first epoch"
    return f"{subject} is {_speed(row.training)}, with {batches}."


def _command_row(number: int, row: CommandRow) -> tuple[object, ...]:
    loading, training = (_ratio(ratio) for ratio in (row.preprocessing, row.training))
    return number, ms(row.loader_ms), loading, ms(row.pace_ms), training, _waits(row.wait_share), row.command


def _comparing_labels(result: CompareScriptsRecord) -> Iterator[str]:
    for number, row in enumerate(result.rows[1:], 2):
        if row.same_batches:
            extent = "the whole first epoch" if row.is_whole_epoch else "the start of the first epoch"
            later = "and at the start of the next" if row.has_next_epoch else "and later epochs were not compared"
            yield (
                f"Command {number} gave the same contents in {extent} ({count(row.compared_batches, 'batch')}), "
                f"{later}. What a step does to its labels is not seen."
            )
        elif len(result.rows) > 2:
            yield f"Command {number} gives other batches: {row.difference}."
        if row.size_ratio != 1:
            yield f"Command {number} takes {row.size_ratio:.2f} times the clips in a step, so its speeds are per clip."
    if not all(row.same_batches for row in result.rows):
        yield "Python's, NumPy's and torch's generators got one seed. Any other that is unseeded makes batches differ."
    yield _device_label(result.scripts[0].world_size, is_on_gpu=result.is_on_gpu)
    if result.apart_because:
        yield f"Fresh runs alternated, which is less exact than brief turns, since {result.apart_because}."
    yield f"{_LEFT_OUT}{_between_epochs(is_counted=result.counts_between_epochs)}"
    yield "A file that one command has read is in the page cache for the others."
    yield from files_label(result.files)


def _speed(ratio: Ratio | None) -> str:
    assert ratio
    low, high = ratio.interval
    if not ratio.differs:
        return f"{'as fast' if ratio.is_narrow else 'not surely faster or slower'} ({low:.2f}-{high:.2f}x)"
    if low > 1:
        return f"{times(ratio.value)} faster ({times(low)[:-1]}-{times(high)[:-1]})"
    return f"{times(1 / ratio.value)} slower ({times(1 / high)[:-1]}-{times(1 / low)[:-1]})"


def _ratio(ratio: Ratio | None) -> str:
    return f"{ratio.value:.2f}x ({ratio.interval[0]:.2f}-{ratio.interval[1]:.2f})" if ratio else ""


def _waits(share: float | None) -> str:
    return "" if share is None else percent(share)


def _how_often(starts: int) -> str:
    return "once" if starts == 1 else f"{starts} times"


def _between_epochs(*, is_counted: bool) -> str:
    return "" if is_counted else " So is the script's own work between epochs, which was not seen."


def _device_label(ranks: int, *, is_on_gpu: bool) -> str:
    return f"Measured with {count(ranks, 'rank')} {'on a GPU' if is_on_gpu else 'on the CPU, not on a GPU'}."
