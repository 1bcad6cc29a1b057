"""`ranks=N`: start local ranks through torch's own launcher."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import psutil
import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from audiobench.errors import InputError, JobError
from audiobench.ranks.devices import wants_gpu


def launch(ranks: int, device_choice: str, argv: Sequence[str]) -> None:
    """Run `audiobench *argv` on each rank. They print their own errors; this raises JobError with their status."""
    os.environ.update(local_ranks_environment(ranks, device_choice))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "10")  # seconds until a frozen rank gets SIGKILL
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with TemporaryDirectory(prefix="audiobench-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
        )
        try:
            elastic_launch(config, sys.executable)("-m", "audiobench", *argv)
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            raise _job_error({rank: failure.exitcode for rank, failure in error.failures.items()}) from None


def local_ranks_environment(ranks: int, device_choice: str) -> dict[str, str]:
    """The variables that local ranks need beyond the launcher's own. Refuses more ranks than GPUs."""
    if wants_gpu(device_choice) and ranks > torch.cuda.device_count():
        raise InputError(
            f"ranks={ranks} needs a GPU for each, and {torch.cuda.device_count()} are visible.\n"
            "Use fewer ranks, or device=cpu to let cores stand in for GPUs."
        )
    wanted = {"OMP_NUM_THREADS": "1"}  # as torchrun does
    if "lo" in psutil.net_if_addrs():  # local ranks need no network, nor a host name that resolves
        wanted["GLOO_SOCKET_IFNAME"] = "lo"
    return {name: value for name, value in wanted.items() if name not in os.environ}


def describe_exit(code: int) -> str:
    how = f"was killed by {signal.Signals(-code).name}." if code < 0 else f"ended with status {code}."
    return how + (" Did it run out of memory?" if code == -signal.SIGKILL else "")


def _job_error(exit_codes: dict[int, int]) -> JobError:
    if any(code in (1, 2) for code in exit_codes.values()):  # a rank has said why
        return JobError("", 2 if 2 in exit_codes.values() else 1)
    # The launcher itself ends the rest with SIGTERM.
    rank, code = min(exit_codes.items(), key=lambda item: item[1] in (-signal.SIGTERM, 128 + signal.SIGTERM))
    return JobError(f"rank {rank} {describe_exit(code)}", 1)
