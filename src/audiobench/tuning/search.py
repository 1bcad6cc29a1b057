"""The cheapest setting of a loader that comes within 3% of the best."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean
from typing import Any, TypeVar

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.model import MAX_WORKERS, TOLERANCE
from audiobench.analysis.trials import Trialled, exceeded, pace_ms, readings, usual_seconds
from audiobench.result.answer import Setup
from audiobench.result.timings import Timings
from audiobench.result.tuning import Budget, Setting, Trial
from audiobench.tuning.confirm import Rate, run_off

MAX_PREFETCH = 16
MAX_TRIALS = 14
NOISE = 1.3  # one short trial can be off by this much
RUN_OFF_SETTINGS = 4
WORTH_TRYING = 1.08  # fewer workers that are predicted to be within this of the best may prove as fast

Attempt = Callable[[Setting], Timings | None]  # None: it failed
T = TypeVar("T")
Judge = Callable[[Sequence[Rate], int], T]  # the rates of some settings, and how many rounds there is time for
InTurns = Callable[[list[Setting], Judge[Any]], Any]  # a judge's answer from brief turns; None if there can be none


@dataclass(frozen=True)
class Space:
    """What may be tried."""

    budget: Budget
    least_workers: int = 0
    pools: bool = True  # whether processes may be swapped for threads, and back
    prefetch: bool = True


class Search:
    def __init__(
        self,
        start: Setting,
        space: Space,
        attempt: Attempt,
        setup: Setup | None = None,
        in_turns: InTurns | None = None,
    ) -> None:
        self.start = start
        self.space = space
        self.setup = setup
        self._attempt = attempt
        self._in_turns = in_turns
        self._native_threads = bool(setup and setup.traits.native_threads)
        self.repeats: dict[Setting, list[Timings]] = {}  # empty for a setting that failed
        self.readings: dict[Setting, Trialled] = {}
        self._settled_ms: dict[Setting, float] = {}  # paces that a run-off has corrected
        self._left_out: set[Setting] = set()  # of a run-off: their one trial is no match for a corrected pace

    def run(self) -> Setting | None:
        """Find the best setting; None if nothing could be measured."""
        self._try_all(self._workers_and_pools())
        if not self.readings:
            return None
        self._run_off(list(self.readings), None)
        if self.space.prefetch:
            leader = self.best()
            known = len(self.readings)
            self._try_all(self._queues())
            self._try_all(self._fill_cores())
            self._run_off(list(self.readings)[known:], leader)
        return self.best()

    def judged(self, settings: list[Setting], judge: Judge[T]) -> T:
        """Judge fresh measurements: brief turns if all fit in memory at once, or else whole trials."""
        fit = not exceeded(self.space.budget, {setting: self.readings[setting] for setting in settings})
        answer: T | None = self._in_turns(settings, judge) if self._in_turns and fit else None
        usual = self.usual_seconds()

        def rate(setting: Setting) -> float | None:
            timings = self._try(setting)
            return 1 / pace_ms(Analysis(timings, self.setup), usual) if timings else None

        return judge([partial(rate, setting) for setting in settings], 0) if answer is None else answer

    def usual_seconds(self) -> float:
        return usual_seconds([timings for some in self.repeats.values() for timings in some])

    def best(self, pool: str | None = None) -> Setting:
        standing = (setting for setting in self.readings if setting not in self._left_out)
        among = {setting: self.readings[setting] for setting in standing if pool in (None, setting.pool)}
        fastest_ms = min(reading.pace_ms for reading in among.values())
        # One that keeps the model fed is as good as any, even if its steps happened to be slow.
        good = [
            setting for setting, reading in among.items() if reading.is_fed or reading.pace_ms <= TOLERANCE * fastest_ms
        ]
        # A loader slower than the step ties with one that keeps up only as long as the hand-over hides it.
        return min([setting for setting in good if among[setting].keeps_up] or good, key=self.cost)

    def cost(self, setting: Setting) -> tuple[int, bool, int]:
        return setting.workers, setting.pool != self.start.pool, max(setting.prefetch, min(2, self.start.prefetch))

    def trials(self, reasons: Mapping[Setting, str]) -> list[Trial]:
        """Give a row for each setting that was tried. `reasons` say why some failed."""
        rows = []
        for setting, timings in self.repeats.items():
            row = Trial(setting, self.start.overrides_to(setting), "failed", reasons.get(setting))
            if reading := self.readings.get(setting):
                row = replace(
                    row,
                    status="measured",
                    summary=reading.analysis.summary,
                    pace_ms=reading.pace_ms,
                    limit="model" if reading.is_fed else reading.model.limit,
                    memory_bytes=reading.memory_bytes(setting),
                    repeats=list(timings),
                )
            rows.append(row)
        return rows

    def _workers_and_pools(self) -> Iterator[Setting]:
        """List the settings to try. Each is proposed in the light of the trials before it."""
        start = self.start
        yield start
        lean = replace(start, workers=1, prefetch=1 if start.workers == 1 else start.prefetch)
        for fallback in (lean, replace(lean, pool="thread") if self.space.pools else lean):  # threads need no /dev/shm
            if not self.readings:
                yield fallback
        if not self.readings:
            return
        if not self.readings[self.best()].is_fed and (workers := self._from_stage_costs()):
            yield self._affordable(replace(self.best(), workers=workers))
        yield from self._climb(self.best().pool)
        best = self.best()
        if self.space.pools and not self.readings[best].is_fed:
            other = replace(best, workers=max(1, best.workers), pool="thread" if best.pool == "process" else "process")
            other = self._affordable(other)
            yield other
            found = self.readings.get(other)
            rival = self.readings[best]
            if found and (found.pace_ms < NOISE * rival.pace_ms or rival.model.limit in ("gil", "hand_over")):
                yield from self._climb(other.pool)

    def _from_stage_costs(self) -> int | None:
        """Give enough workers to keep up with the step, as far as whole cores allow.

        Reading that waits needs no core.
        """
        if not self.setup:
            return None
        total_ms = sum(self.setup.stage_ms.values())
        cpu_ms = total_ms - (0.0 if self.setup.cache == "warm" else self.setup.stage_ms.get("read", 0.0))
        model = self.readings[self.best()].model
        cores = max(1.0, self.space.budget.physical_cores - min(1.0, round(model.load.step_cpu_share)))
        most = min(MAX_WORKERS // 4, cores * total_ms / max(1e-6, cpu_ms))
        return max(1, min(math.ceil(total_ms / max(1e-6, model.step_ms)), math.floor(most)))

    def _climb(self, pool: str) -> Iterator[Setting]:
        while len(self.repeats) < MAX_TRIALS:
            best = self.best(pool)
            tried = {setting.workers for setting in self.repeats if setting.pool == pool or not setting.workers}
            wanted = (self._affordable(replace(best, workers=workers)) for workers in self._neighbours(best, tried))
            if not (fresh := next((setting for setting in wanted if setting.workers not in tried), None)):
                return
            yield fresh

    def _neighbours(self, best: Setting, tried: set[int]) -> Iterator[int]:
        reading = self.readings[best]
        workers = best.workers
        least = self.space.least_workers
        model = reading.model
        cores = math.ceil(self.space.budget.cores)
        above = min((count for count in tried if count > workers), default=None)
        below = max((count for count in tried if count < workers), default=least - 1)
        if model.limit in ("cpu", "nested_threads") and below < cores < workers:
            yield cores
        # Only workers that wait may outnumber the cores by much.
        waits = model.limit == "latency" or model.load.workers_wait
        most = min(MAX_WORKERS, 4 * max(2, workers)) if waits else max(cores, workers)
        ideal = model.fewest_workers(workers if reading.is_fed else most, least)
        if below < ideal < (above or math.inf):
            yield ideal
        # Native threads share each batch, and so idle at its end, however many there are.
        if self._native_threads:
            is_saturated = model.limit == "cpu" or (workers >= cores and not waits)
        else:
            is_saturated = model.limit == "cpu" and workers > cores
        if not reading.is_fed and above is None and (waits or workers <= cores) and not is_saturated:
            yield min(MAX_WORKERS, workers + max(1, workers // 3))
        if not reading.is_fed and above and above > workers + 1 and model.limit in ("workers", "latency"):
            yield (workers + above) // 2  # too many may be worse than too few
        for fewer in ((below + workers + 1) // 2, workers - 1):
            if below < fewer < workers and model.end_to_end_ms(fewer) < WORTH_TRYING * model.end_to_end_ms(workers):
                yield fewer

    def _queues(self) -> Iterator[Setting]:
        best = self.best()
        if best.workers and best.prefetch > 2:
            yield replace(best, prefetch=2)
            return
        while best.workers and self._leaves_gaps(best) and best.prefetch < MAX_PREFETCH:
            deeper = replace(best, prefetch=2 * best.prefetch)
            if not exceeded(self.space.budget, {deeper: self.readings[best]}):
                yield deeper
            best = self.best()
            if best != deeper:
                return

    def _fill_cores(self) -> Iterator[Setting]:
        """Batches come in order, so workers idle behind a late one. More of them, with deeper queues, fill the gaps."""
        best = self.best()
        workers = 2 * math.ceil(self.space.budget.cores)
        if best.pool == "thread" or self._native_threads or best.workers > workers:  # more threads would only contend
            return
        if self.readings[best].model.limit == "cpu" and self._leaves_gaps(best):
            yield self._affordable(replace(best, workers=workers, prefetch=max(8, best.prefetch)))

    def _leaves_gaps(self, setting: Setting) -> bool:
        """Tell whether the step waits, for more than the hand-over, while a core is idle."""
        reading = self.readings[setting]
        load = reading.model.load
        step_ms = reading.model.step_ms
        one_at_a_time = self._native_threads and self.setup and self.setup.features_on == "cpu"
        if one_at_a_time and setting.prefetch > 1 and load.loader_ms > 2 * step_ms:
            return False  # a queue only evens out a close race
        waits = not reading.is_fed and reading.pace_ms > TOLERANCE * (step_ms + load.handover_ms + load.copy_ms)
        return waits and TOLERANCE * load.busy_cores < load.cores

    def _run_off(self, tried: list[Setting], leader: Setting | None) -> None:
        """Correct the paces of the closest of `tried`, relative to that of the `leader` of an earlier run-off."""
        paces = {setting: reading.pace_ms for setting, reading in self.readings.items()}
        anchor_ms = paces[leader] if leader else min(paces.values())
        close = [setting for setting in sorted(tried, key=paces.__getitem__) if paces[setting] <= NOISE * anchor_ms]
        field = list(dict.fromkeys([leader or self.best(), *close]))[:RUN_OFF_SETTINGS]
        if len(field) > 1 and not self.readings[self.best()].is_fed and (speeds := self.judged(field, run_off)):
            # Every trial is a witness of the fastest one's pace. The best trial alone would be the luckiest.
            witnesses_ms = [paces[setting] * speed for setting, speed in zip(field, speeds, strict=True)]
            scale_ms = witnesses_ms[0] if leader else geometric_mean(witnesses_ms)
            self._settled_ms |= {setting: scale_ms / speed for setting, speed in zip(field, speeds, strict=True)}
            self._left_out |= set(tried) - set(field)
            self._read()

    def _affordable(self, setting: Setting) -> Setting:
        like = max(self.readings.values(), key=lambda reading: reading.worker_bytes)
        while setting.workers > 1 and exceeded(self.space.budget, {setting: like}):
            setting = replace(setting, workers=setting.workers - 1)
        return setting if setting.workers else replace(self.start, workers=0)

    def _try_all(self, proposals: Iterator[Setting]) -> None:
        for setting in proposals:
            if setting not in self.repeats and len(self.repeats) < MAX_TRIALS:
                self._try(setting)

    def _try(self, setting: Setting) -> Timings | None:
        timings = self._attempt(setting)
        repeats = self.repeats.setdefault(setting, [])
        if timings:
            repeats.append(timings)
        self._read()
        return timings

    def _read(self) -> None:
        self.readings = {
            setting: replace(reading, pace_ms=self._settled_ms.get(setting, reading.pace_ms))
            for setting, reading in readings(self.repeats, self.setup).items()
        }
