"""What programs outside the job took from it, and what the stall could have been without them."""

from collections.abc import Sequence
from dataclasses import dataclass

from audiobench.analysis.contention import SLOWED_SHARE
from audiobench.analysis.stall import Stall
from audiobench.result.timings import RankTimings, Series, Timings

# Other programs matter if all three are passed.
LEAST_CORE_SHARE = 0.05  # of the job's cores; below it, the kernel's 10 ms ticks blur who used them
LEAST_HELD_SHARE = 0.10  # of the time in which the job wanted a core
LEAST_STEP_SHARE = 0.03  # of a step, end to end


@dataclass(frozen=True)
class Crowding:
    """Other programs on one rank's cores, during one of the experiments."""

    other_cores: float  # that they kept busy
    cores: float  # that this rank and its neighbours may use
    wall_ms: float  # of each step
    cpu_ms: float  # that the rank's threads and workers spent for each step
    held_ms: float  # the most that other programs can have kept those from a core, for each step

    @property
    def held_share(self) -> float:
        """The part that was withheld, of the time in which the rank wanted a core."""
        return self.held_ms / max(1e-9, self.held_ms + self.cpu_ms)

    def relieved_ms(self, period_ms: float) -> float:
        """Work out the least that a step of `period_ms` could have taken on idle cores."""
        lost_share = (self.held_ms + SLOWED_SHARE * self.cpu_ms) / self.wall_ms
        kept_share = (1 - self.held_share) * (1 - SLOWED_SHARE)
        return period_ms * max(1 - lost_share, kept_share)


def find_crowding(timings: Timings, end_to_end_ms: float) -> Crowding | None:
    """Return the crowding of the rank that other programs held up most, or None if they held none up."""
    crowded = [
        crowding
        for crowding in _crowdings(timings, "together")
        if crowding.other_cores >= LEAST_CORE_SHARE * crowding.cores
        and crowding.held_share >= LEAST_HELD_SHARE
        and crowding.held_ms >= LEAST_STEP_SHARE * end_to_end_ms
    ]
    return max(crowded, key=lambda crowding: crowding.held_ms, default=None)


def with_other_programs(stall: Stall, crowding: Crowding | None, timings: Timings, loader_ms: float) -> Stall:
    """Widen the interval to hold the stall on idle cores.

    That is smaller if other programs slowed the loading, and larger if they slowed the step and so hid a wait.
    """
    if crowding is None:
        return stall
    low, high = stall.interval
    least_ms = crowding.relieved_ms(stall.step_ms / max(1e-9, 1 - low))
    if loaders := _crowdings(timings, "loader"):  # training goes no faster than its loader would
        least_ms = max(least_ms, min(crowded.relieved_ms(loader_ms) for crowded in loaders))
    low = min(low, max(0.0, 1 - stall.step_ms / max(1e-9, least_ms)))

    alone = _crowdings(timings, "model") or [crowding]
    step_ms = min((crowded.relieved_ms(stall.step_ms) for crowded in alone), default=stall.step_ms)
    most_ms = stall.step_ms / max(1e-9, 1 - high)
    most_ms = max(most_ms - (stall.step_ms - step_ms), min(loader_ms, most_ms))
    return stall.widened("other_programs", low, 1 - step_ms / max(1e-9, most_ms))


def idle_loader_share(timings: Timings) -> float:
    """Give the least share of its measured time that the loader alone could have taken on idle cores."""
    shares = (
        crowding.relieved_ms(1.0)
        for crowding in _crowdings(timings, "loader")
        if crowding.other_cores >= LEAST_CORE_SHARE * crowding.cores and crowding.held_share >= LEAST_HELD_SHARE
    )
    return min(shares, default=1.0)


def _crowdings(timings: Timings, experiment: str) -> list[Crowding]:
    return [crowding for rank in timings.ranks if (crowding := _crowding_of(rank, timings, experiment))]


def _crowding_of(rank: RankTimings, timings: Timings, experiment: str) -> Crowding | None:
    def series_of(record: RankTimings) -> list[Series]:
        return [getattr(block, experiment) for block in record.blocks]

    series = series_of(rank)
    steps = sum(len(part.period_ms) for part in series)
    wall_ms = sum(part.usage.wall_ms for part in series)
    if not (rank.neighbours and steps and wall_ms):
        return None
    neighbours = [timings.ranks[number] for number in rank.neighbours]
    cores = sum(neighbour.cores for neighbour in neighbours)
    job_ms = sum(_cpu_ms(series_of(neighbour)) for neighbour in neighbours)
    spare_ms = max(0.0, rank.visible_cores - cores) * wall_ms  # under a quota, the job has no claim to these
    others_ms = max(0.0, sum(part.usage.host_cpu_ms for part in series) - job_ms - spare_ms)
    queued_ms = sum(part.usage.queued_ms + part.usage.helpers_queued_ms for part in series)
    held_ms = min(others_ms, queued_ms)
    return Crowding(others_ms / wall_ms, cores, wall_ms / steps, _cpu_ms(series) / steps, held_ms / steps)


def _cpu_ms(series: Sequence[Series]) -> float:
    return sum(part.usage.cpu_ms for part in series)
