"""The second task of `plan`: what one backend takes for a batch from each store."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from audiobench.config.settings import Settings
from audiobench.errors import InputError, redact
from audiobench.experiments.trial import Trial, open_trial
from audiobench.result.plans import Cost
from audiobench.timing.calibrate import call_ms
from audiobench.timing.laps import time_lap
from audiobench.timing.loading import MOST_TIMED_BATCHES, await_idle_loader
from audiobench.timing.reference import Reference
from audiobench.timing.stream import Stream

LAP_SHARE = 0.01  # of measure.seconds
Wanted = tuple[Cost, Settings]  # what is to be measured, and how it is built


def time_costs(settings: Settings, turns: Iterator[None], wanted: list[Wanted]) -> list[Cost]:
    """In each of `turns`, a lap of each of one backend's loaders. Those that read the same sample share one."""
    with ExitStack() as stack:
        lanes: dict[str, Lane | str] = {}
        for cost, own in wanted:
            try:
                if (key := repr(own.data)) not in lanes:
                    is_first = not any(isinstance(lane, Lane) for lane in lanes.values())
                    lanes[key] = Lane(stack.enter_context(open_trial(own)), cost, checks_parity=is_first)
            except InputError as error:
                lanes[key] = redact(str(error))
        live = [lane for lane in lanes.values() if isinstance(lane, Lane)]
        if failed := next(
            (lane.cost.parity for lane in live if lane.cost.parity and not lane.cost.parity.passed), None
        ):
            return [replace(cost, reason=failed.detail, parity=failed) for cost, _ in wanted]
        for lane in live:  # before the reference's thread starts, since workers are forked
            stack.callback(lane.stream.close)
            lane.start()
        for _ in turns:
            with Reference() as reference:
                for lane in live:
                    lane.take_lap(reference, 1e3 * LAP_SHARE * settings.measure.seconds)
        found = (lanes[repr(own.data)] for _, own in wanted)
        return [
            replace(cost, reason=lane)
            if isinstance(lane, str)
            else replace(lane.cost, store=cost.store, is_packed=cost.is_packed)
            for (cost, _), lane in zip(wanted, found, strict=True)
        ]


class Lane:
    """A loader with one worker, which is idle between its laps."""

    def __init__(self, trial: Trial, cost: Cost, *, checks_parity: bool) -> None:
        parity = trial.parity() if checks_parity else None
        self._feed = trial.loader.timing_feed()
        self._clock = trial.clock()
        self.stream = Stream(self._feed.batches, self._clock)
        self.cost = replace(cost, parity=parity, setup=trial.describe((0, 0), with_costs=False))
        self._capacity, self._handovers_ms = trial.loader.backend.read_ahead.capacity, list[float]()

    def start(self) -> None:
        self._feed.on_device(self.stream.pull())
        self.stream.pull()
        await_idle_loader(self._clock, self._capacity * self.stream.waits_ms[-1])

    def take_lap(self, reference: Reference, lap_ms: float) -> None:
        feed, stream, clock = self._feed, self.stream, self._clock
        clock.find_children()
        self._handovers_ms.append(call_ms(lambda _: feed.on_device(stream.pull()), None, clock, 1))
        time_lap(feed, stream, clock, reference, self._capacity, 1, follows=True)  # empties the queue
        batch_ms = self.cost.laps[-1].wall_ms if self.cost.laps else max(stream.waits_ms[-self._capacity :])
        pulls = max(2, min(MOST_TIMED_BATCHES, math.ceil(lap_ms / max(batch_ms, 1e-3))))
        if lap := time_lap(feed, stream, clock, reference, pulls, 1, follows=True):
            self.cost = replace(self.cost, laps=[*self.cost.laps, lap], handover_ms=median(self._handovers_ms))
            assert self.cost.setup
            await_idle_loader(clock, self.cost.setup.prefetch * lap.wall_ms)
