"""The costs that `plan` measured, to a prediction for each option and the least change that feeds the GPUs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.predict import Machine, Way, machine_like, predict, way_of
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.analysis.timed_options import correction_of, rank_share
from audiobench.analysis.ways import PROCESS_MARGIN, measured_ways, scaled
from audiobench.defaults import usual_workers
from audiobench.result.plans import Conditions, Cost, Evidence, Option, Prediction, TimedOption

AS_GOOD_RATIO = 1.035  # of an option's pace over the best's, so that it is within 5% when both are really run
MOST_CORES_RATIO = 64
ROUNDING_SHARE = 0.01
EXTERNAL_READER = " backend.reader=external"  # with which DALI's threads wait for storage side by side
HARMLESS_STAGES = {"dither"}  # which stored features may rule out
# What each change asks of a team: other code; rewriting the corpus; and doing that with a loss, or for one pipeline.
WORKERS_EFFORT = 0.1
BACKEND_EFFORT = 1.0
STORE_EFFORTS = {"auto": 2.0, "flac": 2.4, "wav": 2.5, "opus": 4.0, "features": 4.5}
# The least gain in speed for which a team would change its backend, and for which it would rewrite its corpus.
BACKEND_GAIN = 1.05
STORE_GAIN = 1.10


@dataclass(frozen=True)
class Choice:
    """A way of loading, and what it takes to get there."""

    name: str
    overrides: list[str]
    way: Way
    effort: float = 0.0
    convert_ms: float | None = None  # of CPU time, for a second of audio
    other_work: tuple[str, ...] = ()
    is_combined: bool = False  # it changes both the backend and the store
    cost: int | None = None  # its index among the costs; None for a recorded loader


@dataclass(frozen=True)
class Plan:
    """The predictions that follow from `evidence`. Each is worked out once, when it is first asked for."""

    evidence: Evidence
    given: Conditions

    @cached_property
    def recorded(self) -> Analysis | None:
        recorded = self.evidence.recorded
        return Analysis(recorded.timings, recorded.setup) if recorded else None

    @cached_property
    def machine(self) -> Machine:
        """The machine that is planned for. What was not given is as it was recorded, or as it is here."""
        evidence = self.evidence
        given = self.given
        if self.recorded:
            machine = replace(machine_like(self.recorded, given), step_ms=given.step_ms or self.recorded.stall.step_ms)
        else:
            machine = Machine(
                given.step_ms, given.ranks or 1, given.hosts or 1, given.cores or evidence.cores, given, given.hours
            )
        memory_bytes: float | None = None if given.has_storage else evidence.memory_bytes
        if given.memory_gb:
            memory_bytes = 1e9 * given.memory_gb
        machine = replace(
            machine, memory_bytes=memory_bytes, storage=None, is_step_known=evidence.step_cpu_share is not None
        )
        if not (survey := evidence.survey):
            return machine
        return replace(
            machine,
            hours=given.hours or (survey.hours if survey.setup.corpus.path else None),
            memory_bytes=None if survey.setup.cache == "remote" else memory_bytes,
            storage=survey.storage,
        )

    @cached_property
    def measured(self) -> list[tuple[Cost, Way]]:
        ways = measured_ways(self.evidence, self.machine.step_ms or 0.0)
        return [(cost, self._corrected(cost, way)) for cost, way in ways]

    @property
    def untimed_options(self) -> list[TimedOption]:
        """The options that are shown, and that have not been timed for this step and this storage."""
        recorded = self.evidence.recorded
        if recorded and recorded.gives_loader and not recorded.setup:  # its batches are of another size than ours
            return []
        untimed: list[TimedOption] = []
        known = [replace(timed, stretches=[]) for timed in self.evidence.timed]
        for choice, option in self._shown:
            if choice.cost is not None:
                wanted = TimedOption(choice.cost, option.workers, rank_share(choice.way, self.machine))
                if wanted not in known + untimed:
                    untimed.append(wanted)
        return untimed

    @cached_property
    def host_ratio(self) -> float | None:
        """The same loader's CPU time where it was recorded, over that here. None unless it was timed in both places."""
        recorded = self.evidence.recorded
        if not (self.recorded and self.measured and recorded and recorded.gives_loader and recorded.setup):
            return None
        cost, way = self.measured[0]
        if cost is not self.evidence.costs[0] or cost.setup is None or recorded.setup.cache == "remote":
            return None
        here = (cost.backend, cost.setup.features_on, cost.setup.left_to_gpu)
        there = (recorded.setup.backend, recorded.setup.features_on, recorded.setup.left_to_gpu)
        return self.recorded.load.cpu_ms / way.model.load.cpu_ms if here == there else None

    @cached_property
    def choices(self) -> list[Choice]:
        """The ways of loading, of which the first is the loader as it is."""
        evidence = self.evidence
        if not (self.recorded and evidence.recorded and evidence.recorded.gives_loader):
            return [self._choice(cost, way, evidence.costs[0].backend) for cost, way in self.measured]
        own = way_of(self.recorded)
        setup = self.recorded.setup
        batches = 1.0
        if self.measured and not setup:  # the user's own batches may hold more audio, and are read from the same corpus
            batches = own.audio_seconds / self.measured[0][1].audio_seconds or 1.0
        ways = [(cost, scaled(way, batches, self.host_ratio or 1.0, own.model)) for cost, way in self.measured]
        if ways:
            like = ways[0][1]
            own = replace(own, audio_seconds=like.audio_seconds, size_bytes=like.size_bytes, requests=like.requests)
        if not setup and evidence.survey and evidence.survey.setup.cache != "warm":  # its waits were for storage
            own = replace(own, read_ms=own.model.waiting_ms, client_ms=0.0)
        others = [self._choice(cost, way, setup.backend if setup else "") for cost, way in ways]
        return [Choice("as it is", ["data.store=auto"], own), *(choice for choice in others if choice.effort)]

    @cached_property
    def options(self) -> list[Option]:
        first = self.choices[0]
        options = [option for _, option in self._shown]
        cores = self.cores_needed(first.way) or 0
        cores = cores if cores > self.machine.cores else 2 * self.machine.cores
        larger = self._option(first, self.given.workers, replace(self.machine, cores=cores))
        return [*options, replace(larger, name="more cores", overrides=[*larger.overrides, f"what_if.cores={cores:g}"])]

    @cached_property
    def recommended(self) -> Option:
        """The option for the machine as it was given. More work is taken on only where it surely pays."""
        best = least_change([(choice.effort, option) for choice, option in self._predicted[:2]])
        best_way = self.choices[0].way
        for choice, option in self._changes:
            if _is_worth(choice, option, best) and self._is_sure(choice.way, option, best_way, best):
                best = option
                best_way = choice.way
        return best

    def _is_sure(self, way: Way, option: Option, other_way: Way, other: Option) -> bool:
        """Tell whether `option` surely beats `other`.

        Slower cores slow both, so their intervals may overlap. It must then win at each end of them. It must also win
        by more than the noise of the costs, which were timed in brief turns, where the options were timed apart.
        """
        busy = replace(self.machine, is_step_known=True)  # a GPU's training thread seldom sleeps
        ours = predict(way, busy, option.workers)
        theirs = predict(other_way, busy, other.workers)
        if _at_worst(ours) < _at_best(theirs):
            return True
        wins_at_ends = _at_best(ours) + ROUNDING_SHARE < _at_best(theirs) and _at_worst(ours) < _at_worst(theirs)
        by_costs = predict(replace(way, corrections={}), self.machine, option.workers)
        other_by_costs = predict(replace(other_way, corrections={}), self.machine, other.workers)
        noise = math.hypot(way.noise, other_way.noise, PROCESS_MARGIN)
        return wins_at_ends and other_by_costs.end_to_end_ms > (1 + noise) * by_costs.end_to_end_ms

    @property
    def unproved(self) -> Option | None:
        """The least work that seems to pay beside the recommended option, though not surely."""
        return next((option for choice, option in self._changes if _is_worth(choice, option, self.recommended)), None)

    @cached_property
    def _changes(self) -> list[tuple[Choice, Option]]:
        """The options that change the backend or the store, with the least work first."""
        return sorted(self._predicted[2:], key=lambda pair: pair[0].effort)

    @cached_property
    def _shown(self) -> list[tuple[Choice, Option]]:
        """Of the options that change two things, only those that the report names."""
        named = (self.recommended, self.unproved)
        return [(choice, option) for choice, option in self._predicted if not choice.is_combined or option in named]

    @cached_property
    def _predicted(self) -> list[tuple[Choice, Option]]:
        first, *others = self.choices
        as_it_is = self._option(first, self.workers_as_it_is)
        tuned = self._option(first, self.given.workers)
        name = "the best workers" if self.given.workers is None else "other workers"
        if tuned.workers > as_it_is.workers:
            name = "more workers"
        own = [(first, as_it_is), (replace(first, effort=WORKERS_EFFORT), replace(tuned, name=name))]
        return own + [(choice, self._option(choice, self.given.workers)) for choice in others]

    @property
    def workers_as_it_is(self) -> int:
        return usual_workers(self.machine.rank_cores) if self.evidence.workers is None else self.evidence.workers

    def cores_needed(self, way: Way) -> float | None:
        """Find the fewest cores of a host, in whole ones for each rank, with which the loader surely keeps up."""
        ranks = math.ceil(self.machine.ranks / self.machine.hosts)
        sizes = range(ranks, round(MOST_CORES_RATIO * max(ranks, self.machine.cores)), ranks)
        ample = self.on_cores(way, sizes[-1])
        if ample.limit != "model":
            return None
        enough = max(STALL_LIMIT, _at_worst(ample) + ROUNDING_SHARE)  # what loading adds to the step stays
        return sizes[bisect_left(sizes, True, key=lambda cores: _at_worst(self.on_cores(way, cores)) <= enough)]

    def on_cores(self, way: Way, cores: float) -> Prediction:
        return predict(way, replace(self.machine, cores=cores), self.given.workers)

    def _option(self, choice: Choice, workers: int | None, machine: Machine | None = None) -> Option:
        is_native = bool(choice.way.setup and choice.way.setup.traits.native_threads)
        if workers == 0 and is_native:  # they are its threads
            workers = 1
        prediction = predict(choice.way, machine or self.machine, workers)
        hours = self.machine.hours
        correction = choice.way.corrections.get(prediction.workers)
        return Option(
            **vars(prediction),
            name=choice.name,
            overrides=[*choice.overrides, f"loader.workers={prediction.workers}"],
            convert_core_hours=choice.convert_ms * hours / 1e3 if choice.convert_ms and hours else None,
            other_work=list(choice.other_work),
            timed_ms=correction.timed_ms if correction else None,
        )

    def _corrected(self, cost: Cost, way: Way) -> Way:
        corrections = {}
        wanted = (self.evidence.costs.index(cost), rank_share(way, self.machine))
        for timed in self.evidence.timed:
            if (timed.cost, timed.share) == wanted and (correction := correction_of(way, timed, self.evidence.cores)):
                corrections[timed.workers] = correction
        return replace(way, corrections=corrections)

    def _choice(self, cost: Cost, way: Way, backend: str) -> Choice:
        survey = self.evidence.survey
        assert survey and cost.setup
        changes = []
        overrides = []
        effort = 0.0
        convert_ms = None
        if cost.backend != backend:
            changes.append(cost.backend.removesuffix(EXTERNAL_READER))
            overrides += f"backend={cost.backend}".split()
            effort += BACKEND_EFFORT
        if cost.is_packed:
            changes.append("shards" if cost.store == "auto" else f"{cost.store} in shards")
            overrides.append("data=tarred")
            effort += STORE_EFFORTS[cost.store]
            convert_ms = next(kept.convert_ms for kept in survey.kept if kept.store == cost.store)
        harmless = (*HARMLESS_STAGES, *survey.setup.ruled_out)
        return Choice(
            name=" on ".join(changes) or "as it is",
            overrides=[*overrides, f"data.store={cost.store}"],
            way=way,
            effort=effort,
            convert_ms=convert_ms,
            other_work=tuple(name for name in cost.setup.ruled_out if name not in harmless),
            is_combined=len(changes) == 2 and cost.backend != self.evidence.costs[0].backend,
            cost=self.evidence.costs.index(cost),
        )


def _at_worst(prediction: Prediction) -> float:
    return prediction.stall_interval[1] if prediction.stall_interval else prediction.stall_share


def _at_best(prediction: Prediction) -> float:
    return prediction.stall_interval[0] if prediction.stall_interval else prediction.stall_share


def _is_worth(choice: Choice, option: Option, instead_of: Option) -> bool:
    """Tell whether the expected gain pays for the work.

    A loader that keeps up only adds its hand-over to the step. What that costs a GPU's host cannot be told from here.
    """
    if option.other_work or instead_of.limit == "model":
        return False
    least_gain = BACKEND_GAIN if choice.effort == BACKEND_EFFORT else STORE_GAIN
    return instead_of.end_to_end_ms >= least_gain * option.end_to_end_ms


def least_change(options: Sequence[tuple[float, Option]]) -> Option:
    """Choose among the options that are as good as the best: one that is surely fed, and then the least effort."""
    allowed = [(effort, option) for effort, option in options if not option.other_work]
    best_ms = min(option.end_to_end_ms for _, option in allowed)
    good = [(effort, option) for effort, option in allowed if option.end_to_end_ms <= AS_GOOD_RATIO * best_ms]
    return min(good, key=lambda pair: (_at_worst(pair[1]) > STALL_LIMIT, pair[1].stall_share > STALL_LIMIT, pair[0]))[1]
