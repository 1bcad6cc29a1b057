"""`audiobench plan`: measure each cost on a sample, time one rank of each option, and predict the whole machine."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.plan import EXTERNAL_READER
from audiobench.backends.registry import backend_class
from audiobench.config.settings import BackendSettings, ModelSettings, Settings
from audiobench.distributed.devices import wants_gpu
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError, JobError, redact
from audiobench.experiments.child import Outcome
from audiobench.experiments.costs import Wanted, time_costs
from audiobench.experiments.options import time_options
from audiobench.experiments.runner import Runner
from audiobench.experiments.starting_point import StartingPoint
from audiobench.experiments.survey import Surveyed, survey_corpus
from audiobench.experiments.tasks import time_block
from audiobench.host.environment import environment
from audiobench.report.results import conclude_plan
from audiobench.result.answer import CorpusFacts
from audiobench.result.plans import Conditions, Cost, Evidence, Recorded

BUDGETS = 2.0  # of measure.seconds, for all the costs
STEP_SHARE = 0.2  # and for the step
LEAST_TURNS = 2
MOST_TURNS = 12


def plan(runner: Runner, start: StartingPoint) -> None:
    """Measure what `start` has not recorded, and save the options."""
    if find_place().world_size > 1:
        raise InputError("plan measures one worker at a time. Run it without a launcher, and give what_if.ranks.")
    if runner.settings.data.store != "auto":
        raise InputError("plan tries every store. Leave data.store out.")
    given = replace(start.given, ranks=start.given.ranks or runner.settings.ranks)
    settings = runner.settings.changed({"ranks": None})
    recorded = start.recorded
    with runner.joined(settings):
        found, costs, unread = _costs_if_readable(runner, settings, start)
        step_cpu_share = None
        if found and recorded:
            if recorded.setup and not _is_same(recorded.setup.corpus, found.survey.setup.corpus):
                recorded = replace(recorded, gives_loader=False)
        elif found:
            model = settings.model
            if model.name == "emulated":
                step_ms = model.step_ms + model.ms_per_audio_second * found.survey.batch_seconds
                given = replace(given, step_ms=given.step_ms or step_ms or None)
                step_cpu_share = model.host_share
            if not given.step_ms:
                runner.progress("Timing the step", 1.0)
                timings = runner.run(partial(time_block, share=STEP_SHARE), settings).unwrap().timings
                recorded = Recorded(None, False, timings, None, found.environment["cpu"], found.environment["gpu"])

        workers = None if settings.loader.workers == "auto" else settings.loader.workers
        if recorded:
            load = Analysis(recorded.timings, recorded.setup).load
            step_cpu_share = min(1.0, load.step_cpu_share)
            if workers is None and recorded.path:
                workers = load.workers
        host = found.environment if found else environment()
        survey = found.survey if found else None
        evidence = Evidence(
            survey, costs, recorded, workers, step_cpu_share, host["cores"], host["memory_bytes"], unread
        )
        if found:
            evidence = time_options(runner, evidence, given, _built_by(settings, found, costs, given))
        runner.save(conclude_plan(evidence, given, list(map(redact, start.loader_words)), host))


def _costs_if_readable(
    runner: Runner, settings: Settings, start: StartingPoint
) -> tuple[Surveyed | None, list[Cost], str]:
    """Measure the costs, or say why not. Data that only a saved result names may be on another machine."""
    if not start.has_data:
        return None, [], ""
    try:
        return *_measure_costs(runner, settings, start), ""
    except JobError as error:
        if error.status == 2 and start.is_data_saved and start.recorded and start.recorded.gives_loader:
            return None, [], f"The recorded data cannot be read here: {error}"
        raise


def _measure_costs(runner: Runner, settings: Settings, start: StartingPoint) -> tuple[Surveyed, list[Cost]]:
    """Each backend has a process, so that one which crashes takes no other with it."""
    start_s = time.monotonic()
    is_recorded = bool(start.recorded and start.recorded.gives_loader)
    kind = backend_class(settings.backend)
    if not (kind.has_cpu_form or wants_gpu(settings.device) or settings.recipe_reading):
        if not is_recorded:
            raise InputError(
                f"backend={settings.backend.label} computes its features on a GPU, and there is none here.\n"
                "Give plan a result that was saved on one, or add pipeline=waveform backend=torch to plan for the rest."
            )
        settings = settings.changed({"backend": BackendSettings(name="torch")})
    settings = settings.changed({"model": ModelSettings(name="emulated"), "loader.workers": 1})
    runner.progress("Converting a sample to each store", 0.0)
    found: Surveyed = runner.run(survey_corpus, settings).unwrap()
    wanted = {
        label: list(_wanted(settings.changed({"backend": backend}), label, found))
        for label, backend in _backends(settings, found, start.given).items()
    }

    def goes_on(end_share: float, turns: int, spent_s: float) -> bool:
        share = (time.monotonic() - start_s + spent_s / turns) / (BUDGETS * settings.measure.seconds)
        runner.progress("Timing each backend on each store", min(1.0, share))
        return turns < LEAST_TURNS or (turns < MOST_TURNS and share < end_share)

    runner.progress("Checking each backend", 0.0)
    tasks = {name: (partial(time_costs, wanted=own), settings) for name, own in wanted.items()}
    groups = [tasks]
    if not runner.can_share_device(*(settings for _ in tasks)):
        groups = [{name: task} for name, task in tasks.items()]
    outcomes: dict[str, Outcome] = {}
    for number, group in enumerate(groups, 1):
        outcomes |= runner.run_in_turns(group, partial(goes_on, number / len(groups)))
    costs: list[Cost] = []
    for name, own in wanted.items():
        costs += outcomes[name].value or [replace(cost, reason=outcomes[name].reason) for cost, _ in own]
    if not (costs[0].laps or is_recorded):
        first = outcomes[settings.backend.label]
        raise JobError(costs[0].reason or "", first.status or (1 if costs[0].parity else 2), first.traceback)
    return found, costs + [Cost(settings.backend.label, store, True, why) for store, why in found.reasons.items()]


def _is_same(first: CorpusFacts, second: CorpusFacts) -> bool:
    """Tell whether two corpora are the same, wherever they lie."""
    return (first.layout, first.clips, first.formats) == (second.layout, second.clips, second.formats)


def _has_link(found: Surveyed, given: Conditions) -> bool:
    """Tell whether any option may read from storage that was described or probed."""
    return given.has_storage or found.survey.storage is not None


def _backends(settings: Settings, found: Surveyed, given: Conditions) -> dict[str, BackendSettings]:
    """Give the user's backend and then the others, by what follows `backend=` in the overrides that choose them."""
    others = {"torch_fast": BackendSettings(name="torch_fast")}
    if _has_link(found, given):
        others[f"dali{EXTERNAL_READER}"] = BackendSettings(name="dali", reader="external")
    else:
        others["dali"] = BackendSettings(name="dali")
    if wants_gpu(settings.device):
        on_device = BackendSettings(name="torch_fast", features="device")
        others[on_device.label] = on_device
    own = {settings.backend.label: settings.backend}
    return own | {
        label: backend for label, backend in others.items() if label not in own and backend != settings.backend
    }


def _built_by(settings: Settings, found: Surveyed, costs: list[Cost], given: Conditions) -> list[Settings | None]:
    """Give the settings with which each cost's options are timed, or None where a link cannot stand for the storage."""
    backends = _backends(settings, found, given)
    built_by: list[Settings | None] = []
    for cost in costs:
        changes = found.packed.get(cost.store) if cost.is_packed else found.as_it_is
        backend = backends.get(cost.backend)
        if _has_link(found, given) and cost.setup:
            if not cost.is_packed:
                changes = found.sample_as_it_is
            if cost.setup.traits.native_threads and backend and backend.reader != "external":
                changes = None  # DALI's own readers open their files in native code
        if backend and changes is not None:
            built_by.append(settings.changed(changes | {"backend": backend, "data.cache": "warm"}))
        else:
            built_by.append(None)
    return built_by


def _wanted(settings: Settings, backend: str, found: Surveyed) -> Iterator[Wanted]:
    """Give the corpus as it is, and then the sample in each store."""
    corpus = found.survey.setup.corpus
    warm = {"data.cache": "warm"}
    yield Cost(backend, "auto", False), settings.changed(found.as_it_is | warm)
    for store, changes in found.packed.items():
        if store != "auto" or corpus.layout != "tarred" or corpus.gzipped:
            yield Cost(backend, store, True), settings.changed(changes | warm)
