"""A rank's share of its host."""

import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from audiobench.distributed.launcher import RANK_VARIABLES, Place, find_place
from audiobench.host import resources
from audiobench.host.processes import ProcessId, id_of
from audiobench.host.resources import SHARED_MEMORY, FolderId
from audiobench.result.tuning import Budget


@dataclass(frozen=True)
class Seat:
    """Where a rank runs, which shows what it shares with the others."""

    rank: int
    host: str
    process: ProcessId
    cpus: set[int]
    limits: set[FolderId]  # the cgroups that limit it, and its /dev/shm


def own_seat(rank: int) -> Seat:
    """Describe this process to the other ranks."""
    limits = {*resources.cpu_quotas(), *resources.memory_limits(), *_free_shared_bytes()}
    return Seat(rank, resources.host_id(), id_of(psutil.Process()), resources.affinity(), limits)


def rank_budget(seats: Sequence[Seat] = ()) -> Budget:
    """Work out this rank's share of its host's cores and memory.

    `seats` are those of the ranks on this host, this one too. Each core and each limit is divided among the ranks that
    share it, so a rank with cores or a container of its own keeps them whole. With no `seats`, the launcher's ranks
    are taken to share every limit, and its cores to be dealt out evenly.
    """
    cpus = resources.affinity()
    place = find_place()
    ranks = len(seats) or place.ranks_here

    def least_share(limits: Mapping[FolderId, float]) -> float:
        sharers = {folder: sum(folder in seat.limits for seat in seats) or ranks for folder in limits}
        return min((limit / sharers[folder] for folder, limit in limits.items()), default=math.inf)

    if seats:
        cores = round(sum(1 / max(1, sum(cpu in seat.cpus for seat in seats)) for cpu in cpus), 6)
    else:
        cores = min(float(len(cpus)), len(cpus | _launcher_affinity(place)) / ranks)
    quota = least_share(resources.cpu_quotas())
    free_bytes = {folder: free for folder, (_, free) in resources.memory_limits().items()}
    memory_bytes = int(min(psutil.virtual_memory().available / ranks, least_share(free_bytes)))
    shared_bytes = _free_shared_bytes()
    return Budget(
        local_ranks=ranks,
        cores=min(quota, cores),
        physical_cores=min(quota, cores * resources.physical_cores(cpus) / len(cpus)),
        memory_bytes=memory_bytes,
        shared_bytes=int(least_share(shared_bytes)) if shared_bytes else memory_bytes,
    )


def _free_shared_bytes() -> dict[FolderId, int]:
    if not SHARED_MEMORY.is_dir():
        return {}
    return {resources.folder_id(SHARED_MEMORY): shutil.disk_usage(SHARED_MEMORY).free}


def _launcher_affinity(place: Place) -> set[int]:
    """The launcher is the nearest ancestor that was not started as a rank."""
    with suppress(psutil.Error):
        process = psutil.Process()
        with suppress(psutil.AccessDenied):  # Slurm's daemon is root's
            while place.launcher and RANK_VARIABLES[place.launcher] in process.environ():
                if (parent := process.parent()) is None:
                    break
                process = parent
        return set(process.cpu_affinity())
    return set()
