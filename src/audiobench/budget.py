"""What a rank may really use of its host: cores, memory and shared memory."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from audiobench.result.tuning import Budget

MAX_AUTO_WORKERS = 8
_CGROUPS, _CPUS = Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")


def usable_cores() -> float:
    """Logical cores that this process may use, given its affinity and any cgroup quota."""
    return min([float(len(_affinity())), *cgroup_quotas(_membership(), _CGROUPS)])


def cores_per_rank() -> float:
    """This rank's even share of the cores."""
    return usable_cores() / _local_ranks()


def usual_workers() -> int:
    """A guess with no measurement: the rank's cores, less one for its training process."""
    return max(1, min(MAX_AUTO_WORKERS, math.floor(cores_per_rank()) - 1))


def rank_budget() -> Budget:
    ranks, cores = _local_ranks(), usable_cores()
    memory_bytes = min([psutil.virtual_memory().available, *cgroup_free_bytes(_membership(), _CGROUPS)])
    return Budget(
        local_ranks=ranks,
        cores=cores / ranks,
        physical_cores=min(cores, physical_cores(_affinity(), _CPUS)) / ranks,
        memory_bytes=memory_bytes // ranks,
        shared_bytes=(shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else memory_bytes) // ranks,
    )


def physical_cores(cpus: set[int], root: Path) -> int:
    return len({_read(root / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def cgroup_quotas(membership: str, root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup above a process whose /proc/self/cgroup reads `membership`."""
    for folder in _cgroups(membership, root, "cpu"):
        version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():  # no limit reads "max" or "-1"
            yield int(quota) / int(period)


def cgroup_free_bytes(membership: str, root: Path) -> Iterator[int]:
    """Likewise, what each has left under its memory limit. The page cache gives way, and so counts as free."""
    for folder in _cgroups(membership, root, "memory"):
        if (limit := _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).isdigit():
            used = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            yield max(0, int(limit) - sum(int(used.get(kind, 0)) for kind in ("anon", "total_rss", "shmem")))


def _cgroups(membership: str, root: Path, controller: str) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (root / controllers / level for level in (relative, *relative.parents))


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _membership() -> str:
    return _read(Path("/proc/self/cgroup"))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
