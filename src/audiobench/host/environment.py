"""Facts about this host and its software."""

import platform
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from audiobench.host.compatibility import DALI_DISTRIBUTIONS, dali_warnings, installed_version, unusable_gpu
from audiobench.host.resources import total_memory_bytes, usable_cores

_PACKAGES = ("audiobench-harness", "torch", "torchaudio", *DALI_DISTRIBUTIONS, "webdataset", "soundfile", "numpy")


def environment() -> dict[str, Any]:
    """Give what a reader needs to judge or repeat a measurement."""
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and torch.cuda.is_initialized()
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "system": platform.platform(),
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": total_memory_bytes(),
        "gpu": torch.cuda.get_device_name() if torch and on_gpu else None,
        "python": platform.python_version(),
        "packages": {name: version for name in _PACKAGES if (version := installed_version(name))},
        "warnings": [*filter(None, [unusable_gpu()]), *dali_warnings(on_gpu=on_gpu)],
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
