"""The ranks that measure together."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Team:
    """A team of one."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. All ranks must call it, so it is also a barrier."""
        return [value]


class _TorchTeam(Team):
    def __init__(self, group: Any) -> None:
        import torch.distributed as dist

        self._group = group
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather(self, value: T) -> list[T]:
        import torch.distributed as dist

        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values


@contextmanager
def current_team() -> Iterator[Team]:
    """The ranks of torch's default process group, or a team of one."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        yield Team()
        return
    # A gloo group of our own: NCCL would queue these small messages behind the GPU's work.
    group = dist.new_group(backend="gloo")
    yield _TorchTeam(group)
    dist.destroy_process_group(group)
