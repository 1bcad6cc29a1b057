"""Joining ranks into a group that can trade small messages."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

from audiobench.distributed.budget import Seat, own_seat, rank_budget
from audiobench.distributed.gloo import connecting_gloo
from audiobench.distributed.launcher import Place, find_place, meeting_point
from audiobench.errors import JobError, SetupWarning
from audiobench.host.processes import note_other_ranks
from audiobench.host.resources import affinity
from audiobench.result.tuning import Budget

T = TypeVar("T")

TRIAL_VARIABLE = "AUDIOBENCH_TRIAL"  # tells apart the jobs that one launcher's ranks start in turn
TORCH_TIMEOUT = timedelta(minutes=30)  # torch's default

_groups_started = count()


class RankGroup:
    """The ranks that measure together. This base class is a group of one."""

    rank = 0
    size = 1
    _seats: Sequence[Seat] = ()  # of the ranks on this host

    def gather(self, value: T) -> list[T]:
        """Give every rank's `value`, in rank order. All ranks must call it, so it is also a barrier."""
        return [value]

    def gather_all(self, values: list[T]) -> list[T]:
        """Give every rank's `values` in one list."""
        return [value for some in self.gather(values) for value in some]

    def collectives(self) -> int:
        """Count the collectives that this rank has entered, in any of its process groups."""
        return collectives_entered() if self.size > 1 else 0

    def budget(self) -> Budget:
        """This rank's share of its host."""
        return rank_budget(self._seats)

    def least_budget(self) -> Budget:
        """Give the budget of the rank with the fewest cores. Every rank calls it."""
        return min(self.gather(self.budget()), key=lambda budget: budget.cores)

    def neighbours(self) -> list[int]:
        """List the ranks that may use this one's cores, this one too. It is empty if some are outside the group."""
        if self.size == 1:
            return [0] if find_place().ranks_here == 1 else []
        return [seat.rank for seat in self._seats if seat.cpus & affinity()]


class _TorchGroup(RankGroup):
    def __init__(self, group: Any) -> None:
        place = find_place()
        self._group = group
        self.rank = place.rank
        self.size = place.world_size
        own = own_seat(self.rank)
        self._seats = [seat for seat in self.gather(own) if seat.host == own.host]
        note_other_ranks(seat.process for seat in self._seats if seat.rank != self.rank)

    def gather(self, value: T) -> list[T]:
        import torch.distributed as dist

        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values


@contextmanager
def current_group(timeout: timedelta = TORCH_TIMEOUT) -> Iterator[RankGroup]:
    """Give all ranks of the job. If the caller has started no process group, one is started for the while."""
    place = find_place()
    if place.launcher == "Lightning" and place.world_size > 1 and not place.in_group:
        # Its first process ran this line alone, before it started the others.
        message = "Lightning has not joined its ranks yet, so this one measures alone. Call this from a Trainer's hook."
        warnings.warn(message, SetupWarning, stacklevel=5)
        place = Place()
    if place.world_size == 1:
        yield RankGroup()
        return
    import torch.distributed as dist

    group = None
    if not place.in_group:
        store = fresh_prefix(meet(place, timeout), "messages")
        with connecting_gloo():
            dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.world_size, timeout=timeout)
    elif dist.get_backend() != "gloo":  # NCCL would queue these small messages behind the GPU's work
        with connecting_gloo():
            group = dist.new_group(backend="gloo", timeout=timeout)
    else:
        yield _TorchGroup(None)
        return
    yield _TorchGroup(group)
    dist.destroy_process_group(group)


def separate_group() -> RankGroup:
    """Give all ranks of the process group that is up, for messages that must not mix with its own.

    All must call this.
    """
    import torch.distributed as dist

    with connecting_gloo():
        return _TorchGroup(dist.new_group(backend="gloo"))


def meet(place: Place, timeout: timedelta) -> Any:
    """Give the job's store, once every rank has reached it. The error names any rank that does not."""
    import torch.distributed as dist

    host, port = meeting_point()
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    try:
        store = next(dist.rendezvous(url, place.rank, place.world_size, timeout=timeout))[0]
    except RuntimeError as error:
        raise JobError(
            f"The {place.world_size} ranks could not meet at {host}:{port}: {str(error).partition(chr(10))[0]}\n"
            "Every rank must run this, and reach that port. MASTER_ADDR and MASTER_PORT choose another.",
            1,
        ) from None
    roll = fresh_prefix(store, "roll")
    names = [str(rank) for rank in range(place.world_size)]
    roll.set(str(place.rank), "")
    try:
        roll.wait(names, timeout)
    except RuntimeError:
        absent = ", ".join(name for name in names if not roll.check([name]))
        raise JobError(f"rank {absent} did not start within {timeout.total_seconds():g} s.", 1) from None
    return store


def fresh_prefix(store: Any, purpose: str) -> Any:
    """Name a part of the launcher's store, which outlives process groups and restarts, that none of them has used."""
    import torch.distributed as dist

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    trial = os.environ.get(TRIAL_VARIABLE, "")
    return dist.PrefixStore(f"audiobench/{purpose}/{attempt}/{trial}/{next(_groups_started)}", store)


def collectives_entered() -> int:
    """Sum the numbers that torch gives each group's collectives. That counts DDP's too, and adds nothing to a step."""
    import torch.distributed as dist

    return sum(group._get_sequence_number_for_group() for group in list(dist.distributed_c10d._world.pg_map))  # type: ignore[attr-defined]
