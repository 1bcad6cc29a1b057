"""The second task of `plan`: what one backend takes for a batch from each store."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

from audiobench.config.settings import Settings
from audiobench.errors import InputError, redact
from audiobench.experiments.rig import Rig, open_rig
from audiobench.result.plans import Cost
from audiobench.timing.calibrate import call_ms
from audiobench.timing.laps import time_lap
from audiobench.timing.loading import MOST_TIMED_BATCHES, await_idle_loader
from audiobench.timing.race import Contestant, race
from audiobench.timing.reference import Reference
from audiobench.timing.stream import BatchStream

LAP_SHARE = 0.01  # of measure.seconds
Wanted = tuple[Cost, Settings]  # what is to be measured, and how it is built


def time_costs(settings: Settings, turns: Iterator[None], wanted: list[Wanted]) -> list[Cost]:
    """Race one backend's loaders, with a lap of each in each of `turns`. Those that read the same sample are one."""
    lanes: dict[str, Lane] = {}
    reasons: dict[str, str] = {}
    lap_ms = 1e3 * LAP_SHARE * settings.measure.seconds
    with ExitStack() as stack:
        for cost, own in wanted:
            data = repr(own.data)
            try:
                if data not in lanes and data not in reasons:
                    lanes[data] = Lane(stack.enter_context(open_rig(own)), cost, lap_ms, checks_parity=not lanes)
            except InputError as error:
                reasons[data] = redact(str(error))
        for lane in lanes.values():
            if (parity := lane.cost.parity) and not parity.passed:
                return [replace(cost, reason=parity.detail, parity=parity) for cost, _ in wanted]
            stack.callback(lane.stream.close)
            lane.start()  # before any reference's thread starts, since workers are forked
        laps = race(list(lanes.values()))
        for _ in turns:
            next(laps, None)
    costs = []
    for cost, own in wanted:
        if timed := lanes.get(repr(own.data)):
            costs.append(replace(timed.cost, store=cost.store, is_packed=cost.is_packed))
        else:
            costs.append(replace(cost, reason=reasons[repr(own.data)]))
    return costs


class Lane(Contestant):
    """A loader with one worker, which is idle between its laps."""

    def __init__(self, rig: Rig, cost: Cost, lap_ms: float, *, checks_parity: bool) -> None:
        parity = rig.parity() if checks_parity else None
        self._feed = rig.loader.timing_feed()
        self._clock = rig.clock()
        self._lap_ms = lap_ms
        self._capacity = rig.loader.backend.read_ahead.capacity
        self._handovers_ms: list[float] = []
        self.stream = BatchStream(self._feed.batches, self._clock)
        self.cost = replace(cost, parity=parity, setup=rig.describe(with_costs=False))

    def start(self) -> None:
        """Start the worker, and let it fill its queue."""
        self._feed.on_device(self.stream.pull())
        self.stream.pull()
        await_idle_loader(self._clock, self._capacity * self.stream.waits_ms[-1])

    def take_turn(self) -> None:
        """Time a hand-over, empty the queue, and time a lap."""
        self._clock.find_children()
        self._handovers_ms.append(
            call_ms(lambda _: self._feed.on_device(self.stream.pull()), None, self._clock, calls=1)
        )
        with Reference() as reference:
            time_batches = partial(time_lap, self._feed, self.stream, self._clock, reference, burst=1, follows=True)
            time_batches(self._capacity)
            batch_ms = self.cost.laps[-1].wall_ms if self.cost.laps else max(self.stream.waits_ms[-self._capacity :])
            lap = time_batches(max(2, min(MOST_TIMED_BATCHES, math.ceil(self._lap_ms / max(batch_ms, 1e-3)))))
        if lap:
            self.cost = replace(self.cost, laps=[*self.cost.laps, lap], handover_ms=median(self._handovers_ms))
            assert self.cost.setup
            await_idle_loader(self._clock, self.cost.setup.prefetch * lap.wall_ms)
