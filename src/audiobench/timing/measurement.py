"""A whole measurement in audiobench's own loop: training, and then the loader alone."""

from collections.abc import Callable
from dataclasses import dataclass

from audiobench.analysis.stall import MIN_BLOCKS
from audiobench.analysis.unseen_device import QUEUED_SHARE
from audiobench.debug import log
from audiobench.result.timings import Timings
from audiobench.timing.afterwards import Afterwards
from audiobench.timing.course import ALONE_SHARE, LOOKS, MOST_BLOCK_STEPS, Recent
from audiobench.timing.loop import Loop
from audiobench.timing.reference import Reference
from audiobench.timing.stream import ExhaustedError
from audiobench.timing.training import Steps

KEEP_EVERY_MS = 3000.0  # between two updates of `so_far`
LATER_RATIO = 1.2  # an end that moves out by this much is announced again
NOTABLE_WAIT_SHARE = 0.015  # of the time: a device that the clock cannot see would hide no more than the waits
LEAST_CHECKING_STEPS = 8
CHECKING_SHARE = 0.012  # of the budget, in steps that check for such a device


@dataclass(frozen=True)
class Listener:
    """Is told the most seconds that a measurement expects to take, and the share of them that has passed."""

    progress: Callable[[float], object] = lambda share: None
    announce: Callable[[float], object] = lambda seconds: None


class Measurement(Loop):
    """Trains until the answer is clear or its share of `seconds` is spent, and then times the loader alone.

        with closing(Measurement(feed, step, 30, Clock, RankGroup())) as measurement:
            timings = measurement.run()

    `so_far` has the blocks that have ended, for a caller that is interrupted.
    """

    def run(self, listener: Listener | None = None, reference: Reference | None = None) -> Timings:
        """Give the timings of all ranks. Beside a `reference`, it also times the laps that `diff` compares."""
        self._listener = listener or Listener()
        self._end_ms = self.budget_ms
        self._listener.announce(self._end_ms / 1e3)
        try:
            recent = self._follow(self._train())
            self._follow(self._check_for_unseen_device(recent))
        except ExhaustedError:
            if len(self.own_timings().blocks) < MIN_BLOCKS or self.group.size > 1:  # others are in the middle of a step
                raise
        self._batch = None
        self._gather_so_far()
        self._listener.progress(min(1.0, self.elapsed_ms() / self._end_ms))
        if any(self.group.gather(self._loads_with_other_ranks)):  # at paces of their own, they would wait for ever
            log.debug("the ranks meet inside the loader, so it is not timed alone")
            own = self.own_timings()
        else:
            own = Afterwards(self, reference).time()
        self.so_far = self.timings(self.group.gather(own))
        return self.so_far

    def _on_block(self, recent: Recent, block_steps: int) -> None:
        missing_blocks = max(0, MIN_BLOCKS - len(self._blocks) - len(self._unread))
        afterwards_ms = (1 - LOOKS[-1]) * self.budget_ms
        end_ms = self.elapsed_ms() + missing_blocks * block_steps * recent.period_ms + afterwards_ms
        if end_ms > LATER_RATIO * self._end_ms:
            self._end_ms = end_ms
            self._listener.announce(end_ms / 1e3)
        is_stale = not self.so_far or self.elapsed_ms() > 1e3 * self.so_far.elapsed_seconds + KEEP_EVERY_MS
        if self.group.gather(is_stale)[0]:
            self._gather_so_far()
        self._listener.progress(min(1.0, self.elapsed_ms() / self._end_ms))

    def _check_for_unseen_device(self, recent: Recent) -> Steps[None]:
        """A step may only queue its work, on a device that then works through the waits. Steps in a row show that.

        If the first of them return at once, a longer row follows, which fills that device's queue.
        """
        has_waited = self.waiting_share() > NOTABLE_WAIT_SHARE
        if not any(self.group.gather(has_waited and self.clock.device == "cpu")):
            return
        affordable = int(ALONE_SHARE * self.budget_ms / (recent.period_ms + recent.step_ms))
        affordable = min(affordable, MOST_BLOCK_STEPS, self._fitting_steps(recent))
        if affordable < LEAST_CHECKING_STEPS:
            return
        wanted = round(CHECKING_SHARE * self.budget_ms / recent.step_ms)
        wanted = max(LEAST_CHECKING_STEPS, min(wanted, affordable))
        most_waiting_ms = ALONE_SHARE * self.budget_ms if recent.may_contend else 0.0
        for steps in sorted({wanted, affordable}):
            alone = yield from self._step_ahead(steps, most_waiting_ms)
            self._unread[-1].alone = alone
            first_ms = min(alone.series(self.clock).period_ms[:2]) if alone else recent.step_ms
            if not any(self.group.gather(first_ms < QUEUED_SHARE * recent.step_ms)):
                return
