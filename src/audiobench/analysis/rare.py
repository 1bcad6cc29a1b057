"""A loader's pauses, and a step's slow calls, where they are too far apart for each block to hold its share.

Whether a short block catches one is luck. So they are taken out of the blocks, and counted by their rate over the run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median, median_low

from audiobench.analysis.quantiles import gamma_quantile
from audiobench.result.timings import Block, RankTimings, Series, Timings

SLOW_RATIO = 3  # a slow step takes this many times as long as usual on its batch
MIN_SLOW_MS = 100.0  # and so much more
# Two random gaps, or three, agree to within these shares of their mean under once in 100 times.
CLOSE_GAPS = 0.01
ROUGH_GAPS = 0.15
MAX_DUE_RATIO = 2  # of the events that a cycle would have brought, over those that came. With more it is no cycle
RATE_ALPHA = 0.05
UNLIKELY = 0.02  # slow steps that chance would so seldom put all beside the running loader are the loader's doing


def are_regular(gaps: Sequence[int], burst: int) -> bool:
    """Tell whether they agree more closely than random ones would.

    A pause can move by a round or two of the workers.
    """
    if len(gaps) < 2:
        return False
    slack = CLOSE_GAPS * fmean(gaps) if len(gaps) == 2 else min(2 * burst, ROUGH_GAPS * fmean(gaps))
    return max(gaps) - min(gaps) <= max(slack, CLOSE_GAPS * fmean(gaps))


@dataclass(frozen=True)
class Recurring:
    """Events of one kind, and what they cost a step on average: at least, most likely, and at most."""

    count: int = 0
    every: float = 0.0  # steps
    longest_ms: float = 0.0
    low_ms: float = 0.0
    mean_ms: float = 0.0
    high_ms: float = 0.0

    @classmethod
    def of(cls, costs_ms: Sequence[float], steps: int, gaps: Sequence[int], burst: int) -> "Recurring":
        """Events with regular `gaps` have a known rate. Others get Poisson's interval."""
        if not (total_ms := sum(costs_ms)):
            return cls()
        count = len(costs_ms)
        longest_ms = max(costs_ms)
        if are_regular(gaps, burst) and steps / (every := fmean(gaps)) <= MAX_DUE_RATIO * count:
            short_ms = sorted(costs_ms)[count // 4]  # one that came just after the loader had been idle costs less
            return cls(count, every, longest_ms, short_ms / every, total_ms / count / every, longest_ms / every)
        effective = total_ms**2 / sum(ms**2 for ms in costs_ms)  # fewer, if a few of them make most of the cost
        low = gamma_quantile(effective, RATE_ALPHA / 2)
        high = gamma_quantile(effective + 1, 1 - RATE_ALPHA / 2)
        mean_ms = total_ms / steps
        return cls(count, steps / count, longest_ms, mean_ms * low / effective, mean_ms, mean_ms * high / effective)


@dataclass(frozen=True)
class SlowStep:
    usual_ms: float
    extra_ms: float
    is_alone: bool  # the loader was idle
    is_first_sight: bool  # of its batch, whose new shape may be the cause


@dataclass(frozen=True)
class Rare:
    """The rare events of all ranks."""

    pause_pulls: list[set[int]]  # by rank
    slow: dict[int, SlowStep] = field(default_factory=dict)  # by the step's number, which all ranks share
    slow_steps: Recurring = Recurring()

    @property
    def may_be_the_loaders(self) -> bool:
        """No slow step came while the loader was idle."""
        return not any(step.is_alone for step in self.slow.values())


def find_rare(timings: Timings) -> Rare:
    ranks = timings.ranks
    if ranks[0].epoch is None:  # a short trial is taken as it came
        return Rare([set() for _ in ranks])
    pause_pulls = [set() if rank.holds_pauses else set(rank.pause_pulls) for rank in ranks]
    found = {} if ranks[0].holds_slow_steps else _slow_steps(ranks)
    slow = _own_doing(found, ranks[0])
    costs_ms = [step.extra_ms for step in slow.values()]
    recurring = Recurring.of(costs_ms, sum(map(_steps_in, ranks[0].blocks)), _gaps(slow), burst=0)
    return Rare(pause_pulls, slow, recurring)


def pause_costs(rank: RankTimings, headroom_ms: float) -> Recurring:
    """Price the rank's pauses. One that came with no step to feed counts less what a full queue covers.

    `headroom_ms` is by how much the loader is otherwise quicker than the step.
    """
    series = [part for block in rank.blocks for part in (block.together, block.unbroken) if part]
    training = {pull for part in series for pull in range(part.first_pull + part.timed_from, _end_pull(part))}
    if not rank.blocks[0].is_replayed:  # steps that did not count were fed too, and only pulling ahead was not training
        alone = [block.model for block in rank.blocks]
        ahead = {pull for part in alone for pull in range(part.first_pull - len(part.period_ms), part.first_pull)}
        training |= set(range(max(training, default=0))) - ahead
    together = 2 * max(1, rank.read_ahead.burst)
    covered_ms = rank.read_ahead.capacity * max(0.0, headroom_ms)
    events: list[list[tuple[int, float]]] = []  # workers that pause together make one pause
    for pull, ms in zip(rank.pause_pulls, rank.pauses_ms, strict=True):
        if not events or pull - events[-1][-1][0] > together:
            events.append([])
        events[-1].append((pull, ms))
    costs_ms = [sum(ms for _, ms in event) - (0.0 if event[0][0] in training else covered_ms) for event in events]
    return Recurring.of([max(0.0, ms) for ms in costs_ms], rank.pulls, rank.pause_gaps, rank.read_ahead.burst)


def _slow_steps(ranks: Sequence[RankTimings]) -> dict[int, SlowStep]:
    found: dict[int, SlowStep] = {}
    for rank in ranks:
        first_sights = [ms for block in rank.blocks for ms in block.model.period_ms[: len(block.batches)]]
        for number, block in enumerate(rank.blocks):
            peers = [other.blocks[number] for other in ranks]
            if block.batches:
                for step, slow in _slow_steps_in(block, peers, median(first_sights)):
                    found[step] = max(slow, found.get(step, slow), key=lambda found_step: found_step.extra_ms)
    return dict(sorted(found.items()))


def _slow_steps_in(block: Block, peers: Sequence[Block], first_sight_ms: float) -> Iterator[tuple[int, SlowStep]]:
    copies = len(block.batches)
    own_ms = {}
    for name in ("model", "together", "unbroken"):
        if series := getattr(block, name):  # a rank waits inside its step for another rank's batch
            loading = zip(*(_loading_ms(getattr(peer, name)) for peer in peers), strict=True)
            own_ms[name] = [ms - max(waits) for ms, waits in zip(series.period_ms, loading, strict=True)]

    def copy_at(name: str, index: int) -> int:
        return (
            index + len(block.together.timed_ms) if name == "unbroken" else index - getattr(block, name).timed_from
        ) % copies

    quickest = [float("inf")] * copies
    for name, times in own_ms.items():
        for index, ms in enumerate(times):
            quickest[copy_at(name, index)] = min(quickest[copy_at(name, index)], ms)
    for name, times in own_ms.items():
        typical_ms = max(median_low(block.model.timed_ms), median_low(times))
        for index, ms in enumerate(times):
            is_first_sight = name == "model" and index < copies
            usual_ms = max(quickest[copy_at(name, index)], typical_ms, first_sight_ms if is_first_sight else 0.0)
            if ms > max(SLOW_RATIO * usual_ms, usual_ms + MIN_SLOW_MS):
                slow = SlowStep(usual_ms, ms - usual_ms, name == "model", is_first_sight)
                yield getattr(block, name).first_step + index, slow


def _own_doing(slow: dict[int, SlowStep], rank: RankTimings) -> dict[int, SlowStep]:
    """Give all of `slow`; or none, if new shapes or the loader explain them."""
    if all(step.is_first_sight for step in slow.values()):
        return {}
    alone_share = sum(len(block.model.period_ms) for block in rank.blocks) / sum(map(_steps_in, rank.blocks))
    is_loaders = not any(step.is_alone for step in slow.values()) and (1 - alone_share) ** len(slow) < UNLIKELY
    return {} if is_loaders else slow


def _gaps(slow: dict[int, SlowStep]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(slow) if later - earlier > 1]


def _steps_in(block: Block) -> int:
    return sum(len(series.period_ms) for series in (block.model, block.together, block.unbroken) if series)


def _loading_ms(series: Series) -> list[float]:
    return list(map(sum, zip(series.wait_ms, series.copy_ms, strict=True))) or [0.0] * len(series.period_ms)


def _end_pull(series: Series) -> int:
    return series.first_pull + len(series.period_ms)
