"""The cores and memory that this process may really use, under its affinity and its cgroups."""

import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from audiobench.errors import InputError

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
SHARED_MEMORY = Path("/dev/shm")
FolderId = tuple[int, int]  # a device and an inode, which are the same by whatever path a container sees the folder
MORE_SHARED_MEMORY = (
    "Enlarge it, as with docker run --shm-size=8g; or lower loader.workers, or set backend.pool=thread."
)


def usable_cores() -> float:
    """Give logical cores that this process may use, given its affinity and any cgroup quota."""
    return min([float(len(affinity())), *cpu_quotas().values()])


def total_memory_bytes() -> int:
    """Give the host's memory, or the cgroup's limit, which bounds the page cache too."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in memory_limits().values())])


def cpu_quotas() -> dict[FolderId, float]:
    """Read the CPU quota, in cores, of each cgroup above this process that has one."""
    return {folder_id(folder): cores for folder, cores in cgroup_quotas(_membership(), _CGROUPS)}


def memory_limits() -> dict[FolderId, tuple[int, int]]:
    """Read the memory limit of each cgroup above this process that has one, and the bytes that it has left."""
    return {folder_id(folder): (limit, free) for folder, limit, free in cgroup_memory(_membership(), _CGROUPS)}


def folder_id(folder: Path) -> FolderId:
    """Tell a folder from every other on the host."""
    status = folder.stat()
    return status.st_dev, status.st_ino


def busy_ms(cpus: set[int]) -> float:
    """Read the time that all programs together have spent on these cores. It is 0 where Linux does not tell."""
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = (line.split() for line in _read(Path("/proc/stat")).splitlines() if line.startswith("cpu"))
    ticks = sum(int(user) + int(nice) + int(system) for name, user, nice, system, *_ in rows if name in names)
    return 1e3 * ticks / os.sysconf("SC_CLK_TCK")


def require_shared_memory(size_bytes: int) -> None:
    """A process that writes to more of it than there is dies of a bus error."""
    if SHARED_MEMORY.is_dir() and (usage := shutil.disk_usage(SHARED_MEMORY)).total and usage.free < size_bytes:
        raise InputError(
            f"Workers hand batches over in {SHARED_MEMORY}, which is too small: the next takes {size_bytes / 1e6:,.1f} "
            f"MB, and {usage.free / 1e6:,.1f} of its {usage.total / 1e6:,.1f} are free.\n{MORE_SHARED_MEMORY}"
        )


def host_id() -> str:
    """Name the host whose cores this process uses, even from a container with a host name of its own."""
    return _read(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def physical_cores(cpus: set[int], root: Path = _CPUS) -> int:
    return len({_read(root / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def cgroup_quotas(membership: str, root: Path) -> Iterator[tuple[Path, float]]:
    """Give the CPU quota, in cores, of each cgroup above a process whose /proc/self/cgroup reads `membership`."""
    for folder in _cgroups(membership, root, "cpu"):
        version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():  # no limit reads "max" or "-1"
            yield folder, int(quota) / int(period)


def cgroup_memory(membership: str, root: Path) -> Iterator[tuple[Path, int, int]]:
    """Give each cgroup's memory limit, and what it has left. The page cache gives way, and so counts as free."""
    for folder in _cgroups(membership, root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            used_bytes = sum(int(used.get(kind, 0)) for kind in ("anon", "total_rss", "shmem"))
            yield folder, int(limit), max(0, int(limit) - used_bytes)


def _cgroups(membership: str, root: Path, controller: str) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (root / controllers / level for level in (relative, *relative.parents))


def affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _membership() -> str:
    return _read(Path("/proc/self/cgroup"))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
