"""A loader as a contestant in a race. `compare` and `tune` use it."""

import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from statistics import fmean
from typing import Any

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.contention import own_steps_ms
from audiobench.analysis.steady import steady_pulls
from audiobench.distributed.group import RankGroup
from audiobench.errors import InputError
from audiobench.loader.feed import Feed
from audiobench.result.timings import BatchFacts, Block, Series, Timings
from audiobench.timing import calibrate
from audiobench.timing.clock import Clock
from audiobench.timing.course import Recent
from audiobench.timing.loading import (
    AMPLE_RATIO,
    MOST_TIMED_BATCHES,
    STARVING_RATIO,
    Pace,
    await_idle_loader,
    time_loader,
)
from audiobench.timing.loop import MOST_ALONE_STEPS, Loop
from audiobench.timing.race import Contestant
from audiobench.timing.recorder import Recording
from audiobench.timing.training import Steps, UnreadBlock

BRIEF_SHARE = 1 / 400  # of a comparison's seconds: what one turn times at a time
TRIAL_PARTS = 3  # of a trial's seconds: the loader alone, the two together, and all else
PROBE_TURNS = 4  # the longest that a loader is left idle, to find how far it reads ahead
STEPPING_TURN_EVERY = 4  # where the step is slow and is kept fed
SHIFTED_SHARE = 0.25  # of turns take a batch more, so as not to fall in step with something periodic in the loader
ALONE_PARTS = 4  # the step is timed alone for one of so many parts of the time together


@dataclass(frozen=True)
class Guess:
    """Rough times, which only size the turns."""

    loader_ms: float
    step_ms: float

    @classmethod
    def of(cls, timings: Timings) -> "Guess":
        """Take them from an earlier measurement."""
        analysis = Analysis(timings)
        return cls(analysis.loader_ms, analysis.stall.step_ms)


class TurnTaker(Loop, Contestant):
    """Its loader is idle between its turns. Each turn times the loader alone, and then training, for `seconds` each.

        with closing(TurnTaker(feed, step, 0.15, Clock, RankGroup())) as taker:
            taker.prepare()
            for _ in range(turns):
                taker.take_turn()
            timings = taker.finish()

    No step is taken on the batches that are timed alone, or on those that queued up between two turns.
    """

    def prepare(self, earlier: Timings | Guess | None = None) -> None:
        """Take first looks at the loader and the step, which an `earlier` measurement of the same setup spares."""
        self._turns = 0
        self._working_ms = 0.0
        guess = Guess.of(earlier) if isinstance(earlier, Timings) else earlier
        loader_ms = guess.loader_ms if guess else calibrate.sample_loader_ms(self.stream, self.read_ahead.burst)
        if not self.feed.read_ahead:
            limit_ms = max(PROBE_TURNS * self.budget_ms, calibrate.LONG_WAIT_MS)
            self.read_ahead = calibrate.probe_read_ahead(self.stream, self.clock, loader_ms, limit_ms)
        if not (guess and self.feed.read_ahead):  # those pulls may have reused the memory of the batch in hand
            self._batch = self._take()
        step_ms = guess.step_ms if guess else _step_ms(self._follow(self._record(2)).series(self.clock))
        self._pace = Pace(max(1e-3, loader_ms), max(1e-3, step_ms), self.read_ahead.burst, self.read_ahead.capacity)
        self._expected_wait_ms = self._pace.period_ms - self._pace.step_ms
        await_idle_loader(self.clock, self._pace.filling_ms)

    def take_turn(self) -> None:
        """Time all three experiments. Most turns leave out a slow step that is kept fed, and so are many more."""
        start_ms = self.clock.now_ms()
        pace = self._agree_on_pace()
        is_fed = STARVING_RATIO * pace.loader_ms <= pace.step_ms
        fitting = min(MOST_TIMED_BATCHES, round(self.budget_ms / pace.loader_ms))
        block = self._empty_queue(pace, self._in_rounds(max(2 if is_fed else 1, fitting), pace))
        if is_fed and pace.step_ms > self.budget_ms and self._turns % STEPPING_TURN_EVERY:
            self._blocks.append(block)
        else:
            recorded, recent = self._follow(self._train_briefly(pace))
            recorded.block = replace(recorded.block, loader=block.loader, workers=block.workers, epoch=0)
            if recent.may_contend and pace.capacity:
                recorded.alone = self._follow(self._time_alone(recent))
            self._keep(recorded)
            self._read_marks()  # which also waits for the device, before another's turn
            step_ms = (self._pace.step_ms + _step_ms(self._blocks[-1].together)) / 2
            self._pace = replace(self._pace, step_ms=step_ms)
        self._pace = replace(self._pace, loader_ms=(self._pace.loader_ms + fmean(block.loader.timed_ms)) / 2)
        await_idle_loader(self.clock, self._pace.filling_ms)
        self._turns += 1
        self._working_ms += self.clock.now_ms() - start_ms

    def train_for_a_turn(self) -> tuple[list[BatchFacts], Series]:
        """Time only training, and keep no record of it. Give the batches that were stepped on too."""
        pace = self._agree_on_pace()
        self._empty_queue(pace, 0)
        recorded, _ = self._follow(self._train_briefly(pace))
        await_idle_loader(self.clock, pace.filling_ms)
        self._turns += 1
        return recorded.together.weighed_batches(), recorded.together.series(self.clock)

    def training_turn_ms(self) -> float:
        """Work out how long `train_for_a_turn` takes."""
        pace = self._agree_on_pace()
        steps = pace.timed_steps(self.budget_ms)
        stepping_ms = (self._settling_steps(pace, steps) + steps) * pace.period_ms
        return 2 * pace.round_batches * pace.loader_ms + stepping_ms + pace.filling_ms

    def finish(self) -> Timings:
        """Give the timings of all ranks."""
        own = replace(self.own_timings(), epoch=None, worker_bytes=self.clock.worker_bytes())
        ranks = self.group.gather(own)
        if not all(map(steady_pulls, ranks)):
            raise InputError(
                "The loader's epochs are too short to reach a steady state. Give it more data, or repeat it."
            )
        return replace(self.timings(ranks), elapsed_seconds=self._working_ms / 1e3)

    def _agree_on_pace(self) -> Pace:
        paces = self.group.gather(astuple(self._pace))
        return Pace(*map(max, zip(*paces, strict=True)))

    def _in_rounds(self, batches: int, pace: Pace) -> int:
        """A restart takes a round and a batch out of the count, and one whole round must be left."""
        least = 3 * pace.burst if self.feed.may_restart else 1
        return pace.in_rounds(max(least, batches))

    def _empty_queue(self, pace: Pace, timed: int) -> Block:
        untimed = max(1, pace.capacity + pace.burst)
        if pace.burst > 1 and pace.loader_ms > pace.step_ms:
            # Idling lined the workers up. In training the quicker ones are ahead, by more the deeper their queues are.
            untimed += max(0, pace.capacity - 2 * pace.burst) // 2
        if random.Random(self._turns).random() < SHIFTED_SHARE:
            untimed += 1
        self.group.gather(None)
        block, self._batch = time_loader(self.feed, self.stream, self.clock, pace, untimed, timed)
        return block

    def _train_briefly(self, pace: Pace) -> Steps[tuple[UnreadBlock, Recent]]:
        steps = pace.timed_steps(self.budget_ms)
        self.group.gather(None)
        for _ in range(self._settling_steps(pace, steps)):
            yield
        return (yield from self._time_block(steps))

    def _settling_steps(self, pace: Pace, timed_steps: int) -> int:
        if pace.burst == 1 and pace.loader_ms > AMPLE_RATIO * pace.step_ms and self.group.size == 1:
            return 0
        return pace.settling_steps(timed_steps)

    def _time_alone(self, recent: Recent) -> Steps[Recording | None]:
        wanted = round(self.budget_ms / ALONE_PARTS / recent.period_ms)
        steps = max(1, min(wanted, MOST_ALONE_STEPS, self._fitting_steps(recent)))
        return (yield from self._step_ahead(steps, max(calibrate.LONG_WAIT_MS, 2 * self._pace.filling_ms)))


def time_trial(
    feed: Feed,
    step: Callable[[Any], object],
    seconds: float,
    find_clock: Callable[[], Clock],
    group: RankGroup,
    earlier: Timings | None = None,
) -> Timings:
    """Spend `seconds` on a single turn, for a caller that repeats it and takes its own interval."""
    with closing(TurnTaker(feed, step, seconds / TRIAL_PARTS, find_clock, group)) as taker:
        taker.prepare(earlier)
        taker.take_turn()
        return taker.finish()


def rate_of_a_turn(taker: TurnTaker, earlier: Analysis, usual_seconds: float) -> float:
    """Give usual batches a millisecond. A turn may draw long clips or short ones, so what set its pace is counted."""
    stepped, series = taker.train_for_a_turn()
    seconds = usual_seconds
    if earlier.paced_by == "loaded batches":
        seconds = fmean(series.audio_seconds)
    elif earlier.paced_by == "stepped batches":
        seconds = fmean(batch.padded_seconds or 0.0 for batch in stepped) * (1 - (earlier.padding or 0.0))
    everyone = taker.group.gather((seconds / usual_seconds, fmean(series.period_ms)))
    return fmean(batches for batches, _ in everyone) / max(period_ms for _, period_ms in everyone)


def _step_ms(series: Series) -> float:
    return max(1e-3, fmean(own_steps_ms([series])))
