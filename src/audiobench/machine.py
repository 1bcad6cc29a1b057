"""Facts about this host and its software."""

import os
import platform
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

_PACKAGES = ("audiobench-harness", "torch", "torchaudio", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "webdataset",
             "soundfile")  # fmt: skip


def usable_cores() -> float:
    """Logical cores that this process may use, given its affinity and any cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([float(cores), *cgroup_quotas(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup"))])


def cores_per_rank() -> float:
    """This rank's even share of the cores."""
    return usable_cores() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cgroup_quotas(membership: str, root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup above a process whose /proc/self/cgroup reads `membership`."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / controllers / level
            version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            quota, period = _read(folder / "cpu.max").split() or version_1
            if quota.isdigit() and period.isdigit():  # no limit reads "max" or "-1"
                yield int(quota) / int(period)


def environment() -> dict[str, Any]:
    """What a reader needs to judge or repeat a measurement."""
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and torch.cuda.is_initialized()
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "system": platform.platform(),
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name() if torch and on_gpu else None,
        "python": platform.python_version(),
        "packages": {name: version for name in _PACKAGES if (version := _version(name))},
    }


def _cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
