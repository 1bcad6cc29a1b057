"""The ranks that measure together."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")

TRIAL_VARIABLE = "AUDIOBENCH_TRIAL"  # tells apart the jobs that one launcher's ranks start in turn

_groups_started = count()


class Team:
    """A team of one."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. All ranks must call it, so it is also a barrier."""
        return [value]


class _TorchTeam(Team):
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = place_in_job()

    def gather(self, value: T) -> list[T]:
        import torch.distributed as dist

        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values


def place_in_job() -> tuple[int, int]:
    """This process's rank and the world size: the process group's if there is one, else the launcher's."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def current_team() -> Iterator[Team]:
    """All ranks of the job. If the caller has started no process group, one is started for the while."""
    if place_in_job()[1] == 1:
        yield Team()
        return
    import torch.distributed as dist

    group = None
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group("gloo", store=fresh_prefix(store, "team"), rank=rank, world_size=size)
    elif dist.get_backend() != "gloo":  # NCCL would queue these small messages behind the GPU's work
        group = dist.new_group(backend="gloo")
    else:
        yield _TorchTeam(None)
        return
    yield _TorchTeam(group)
    dist.destroy_process_group(group)


def fresh_prefix(store: Any, purpose: str) -> Any:
    """A part of the launcher's store, which outlives process groups and restarts, that none of them has used."""
    import torch.distributed as dist

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    trial = os.environ.get(TRIAL_VARIABLE, "")
    return dist.PrefixStore(f"audiobench/{purpose}/{attempt}/{trial}/{next(_groups_started)}", store)
