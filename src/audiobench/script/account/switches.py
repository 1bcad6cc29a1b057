"""Global settings that slow every step, and are easily left on."""

import os
import sys
import tracemalloc


def costly_switches() -> set[str]:
    """Give those that are on now. A context manager may set one, so ask inside a step."""
    torch = sys.modules["torch"]
    on_gpu = torch.cuda.is_initialized()
    switches = {
        "anomaly_detection": torch.is_anomaly_enabled(),
        "profiler": torch.autograd._profiler_enabled(),
        "tracemalloc": tracemalloc.is_tracing(),
        "launch_blocking": on_gpu and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
        "cudnn_benchmark": on_gpu and torch.backends.cudnn.benchmark,
    }
    return {name for name, is_on in switches.items() if is_on}
