"""The latency and the bandwidth of the storage that holds a corpus, as this machine reads it."""

import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, median

from audiobench.corpus import page_cache
from audiobench.corpus.catalog import Catalog, Clip
from audiobench.corpus.storage import paths
from audiobench.result.plans import Storage

PROBES = 3  # of which the median is taken, so that a brief slowdown of the host or the storage is not planned for
LONE_REQUESTS = 5  # of each size, in a probe
MOST_REQUESTS = 2048
STREAMS = 32
CONNECTING_SECONDS = 5
MOST_BYTES = 2**20  # in one request
CROWDED_RATIO = 2  # of a request's time among many over its time alone, that shows that the storage is full
BUSY_SHARE = 0.7  # of a core: a client that uses more is itself the limit


@dataclass(frozen=True)
class Request:
    megabytes: float
    wall_ms: float
    cpu_ms: float  # of the whole process, so it is the request's own only if that was alone


@dataclass(frozen=True)
class Probe:
    """Requests that were made alone, for one byte and for a whole clip, and then a crowd of them at once."""

    bare: list[Request]
    lone: list[Request]
    crowd: list[Request]
    crowd_wall_ms: float
    crowd_cpu_ms: float


def probe_storage(catalog: Catalog, seconds: float) -> Storage | None:
    """Measure the storage; or give None if local files cannot be made to leave the page cache."""
    drawn = random.Random(0).sample(range(len(catalog.clips)), min(len(catalog.clips), MOST_REQUESTS))
    probes = []
    with ThreadPoolExecutor(STREAMS) as pool:
        _connect(pool, catalog.clips[drawn[0]])
        for number in range(PROBES):
            clips = catalog.clips.take(drawn[number::PROBES] or drawn)
            if not (catalog.is_remote or page_cache.evict(clips)):
                return None
            # A local file that is read again comes from memory.
            requests = MOST_REQUESTS if catalog.is_remote else len(clips)
            probes.append(_probe(pool, [clips[at % len(clips)] for at in range(requests)], seconds / PROBES))
    return storage_of(probes)


def storage_of(probes: Sequence[Probe]) -> Storage:
    """The latency is what is left of a lone request's time, after the CPU time and the transfer that the model adds."""
    lone = [request for probe in probes for request in probe.lone]
    bare = [request for probe in probes for request in probe.bare]
    request_cpu_ms = min(median(request.cpu_ms for request in requests) for requests in (bare, lone))
    megabyte_cpu_ms = median((request.cpu_ms - request_cpu_ms) / request.megabytes for request in lone)
    idle_ms = median(request.wall_ms for request in bare)  # in which a crowd's first answers are on their way
    rate = median(_megabytes_per_second(probe, idle_ms) for probe in probes)
    is_saturated = 2 * sum(map(_is_saturated, probes)) > len(probes)
    megabyte_ms = 1e3 / rate if is_saturated else 0.0
    latency_ms = median(request.wall_ms - request.cpu_ms - megabyte_ms * request.megabytes for request in lone)
    return Storage(max(0.0, latency_ms), rate, is_saturated, request_cpu_ms, max(0.0, megabyte_cpu_ms))


def _megabytes_per_second(probe: Probe, idle_ms: float) -> float:
    busy_ms = probe.crowd_wall_ms - min(idle_ms, probe.crowd_wall_ms / 2)
    return 1e3 * sum(request.megabytes for request in probe.crowd) / busy_ms


def _is_saturated(probe: Probe) -> bool:
    crowded_ms = fmean(request.wall_ms for request in probe.crowd)
    alone_ms = fmean(request.wall_ms for request in probe.lone)
    return crowded_ms > CROWDED_RATIO * alone_ms and probe.crowd_cpu_ms < BUSY_SHARE * probe.crowd_wall_ms


def _connect(pool: ThreadPoolExecutor, clip: Clip) -> None:
    """Each thread makes a client of its own, which is slow."""
    all_connected = threading.Barrier(STREAMS, timeout=CONNECTING_SECONDS)

    def connect(_: int) -> None:
        _request(clip, 1)
        with suppress(threading.BrokenBarrierError):
            all_connected.wait()

    _request(clip, 1)
    list(pool.map(connect, range(STREAMS)))


def _probe(pool: ThreadPoolExecutor, clips: list[Clip], seconds: float) -> Probe:
    lone = [_request(clip, MOST_BYTES) for clip in clips[-LONE_REQUESTS:]]
    bare = [_request(clip, 1) for clip in clips[-LONE_REQUESTS:]]
    others = clips[:-LONE_REQUESTS] or clips
    start_s = time.monotonic()
    start_cpu_s = time.process_time()

    def in_time(number: int) -> Request | None:
        is_due = number == 0 or time.monotonic() < start_s + seconds
        return _request(others[number], MOST_BYTES) if is_due else None

    crowd = list(filter(None, pool.map(in_time, range(len(others)))))
    return Probe(bare, lone, crowd, 1e3 * (time.monotonic() - start_s), 1e3 * (time.process_time() - start_cpu_s))


def _request(clip: Clip, most_bytes: int) -> Request:
    """Read from where the clip starts, as a loader would."""
    source = clip.source
    is_remote = paths.is_remote(source.path)
    size_bytes = 0
    start_s = time.perf_counter()
    start_cpu_s = time.process_time()
    with suppress(FileNotFoundError):  # the loader names a missing clip, or skips it
        if is_remote and most_bytes > 1 and not (source.in_shard or clip.is_segment):
            size_bytes = len(source.read())
        else:
            with paths.open_file(source.path, 0) as file:
                if is_remote:  # it has asked for the size, which a loader does not for each clip
                    start_s = time.perf_counter()
                    start_cpu_s = time.process_time()
                file.seek(0 if source.is_sequential else getattr(source, "offset", 0))
                size_bytes = len(file.read(most_bytes))
    wall_ms = 1e3 * (time.perf_counter() - start_s)
    return Request(max(1, size_bytes) / 1e6, wall_ms, 1e3 * (time.process_time() - start_cpu_s))
