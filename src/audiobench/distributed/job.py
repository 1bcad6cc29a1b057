"""One rank's part in a command: its device, its process group, and a clean end whatever happens."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from audiobench.distributed.devices import rank_device
from audiobench.distributed.gloo import connecting_gloo
from audiobench.distributed.group import RankGroup, current_group, fresh_prefix, meet
from audiobench.distributed.launcher import find_place, meeting_point
from audiobench.distributed.watchdog import Failure, Watchdog
from audiobench.errors import InputError, JobError, PlacementError, WorkerError, exit_status
from audiobench.host.signals import signal_behind

MIN_JOIN_SECONDS = 120  # importing torch from a network file system can take this long


@contextmanager
def joined_job(device_choice: str, timeout_s: float) -> Iterator[tuple[RankGroup, torch.device]]:
    place = find_place()
    rank = place.rank
    world_size = place.world_size
    if world_size == 1:
        yield RankGroup(), _take_device(device_choice)
        return
    store = meet(place, timedelta(seconds=max(MIN_JOIN_SECONDS, timeout_s)))
    # A connection of its own, since a store serves one call at a time.
    own_store = dist.TCPStore(*meeting_point(), timeout=timedelta(seconds=timeout_s))
    watchdog = Watchdog(fresh_prefix(own_store, "watchdog"), rank, world_size, timeout_s)
    try:
        device = _take_device(device_choice)
        backstop = timedelta(seconds=2 * timeout_s + 30)  # the watchdog comes first, since it can name the rank
        with nullcontext() if device.type == "cuda" else connecting_gloo():
            backend = "nccl" if device.type == "cuda" else "gloo"
            prefixed = fresh_prefix(store, "group")
            dist.init_process_group(backend, store=prefixed, rank=rank, world_size=world_size, timeout=backstop)
        with current_group(backstop) as group:
            yield group, device
            group.gather(None)
    except (Exception, KeyboardInterrupt) as error:
        failure = _account_for(error, rank, watchdog)
        if failure is None:
            raise
        raise watchdog.error_for(failure) from None
    finally:
        watchdog.stop()
    dist.destroy_process_group()


def _take_device(choice: str) -> torch.device:
    device = rank_device(choice)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _account_for(error: BaseException, rank: int, watchdog: Watchdog) -> Failure | None:
    if signal_behind(error):  # the user's, or the launcher's once another rank has failed: this rank is not at fault
        with suppress(RuntimeError):
            return watchdog.recorded()
        return None
    if isinstance(error, InputError | WorkerError):
        return watchdog.report(f"rank {rank}: {error}", exit_status(error))
    if isinstance(error, PlacementError | JobError):
        return watchdog.report(str(error), exit_status(error), getattr(error, "traceback", ""))
    # When one rank goes, the collectives of all the others break, and that is not their fault.
    lost_peer = isinstance(error, dist.DistError) or re.search("gloo|NCCL|Connection (closed|reset)", str(error))
    failure = watchdog.explain_lost_connection() if lost_peer else None
    message = f"rank {rank} raised: {type(error).__name__}: {error}"
    return failure or watchdog.report(message, 1, "".join(traceback.format_exception(error)))
