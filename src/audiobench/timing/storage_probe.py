"""The latency and the bandwidth of the storage that holds a corpus, as this machine reads it."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import fmean, median

from audiobench.corpus import page_cache
from audiobench.corpus.catalog import Catalog, Clip
from audiobench.corpus.storage import paths
from audiobench.result.plans import Storage

LATENCY_REQUESTS = 9
MOST_REQUESTS = 2048
STREAMS = 32
CONNECTING_SECONDS = 5
MOST_BYTES = 2**20  # in one request
CROWDED_RATIO = 2  # of a request's time among many over its time alone, that shows that the storage is full
BUSY_SHARE = 0.7  # of a core: a client that uses more is itself the limit


def probe_storage(catalog: Catalog, seconds: float) -> Storage | None:
    """Measure the storage; or give None if local files cannot be made to leave the page cache."""
    drawn = random.Random(0).sample(range(len(catalog.clips)), min(len(catalog.clips), MOST_REQUESTS))
    clips = catalog.clips.take(drawn)

    def is_cold() -> bool:
        return catalog.is_remote or page_cache.evict(clips)

    if not is_cold():
        return None
    _request(clips[0], 1)  # connects
    cpu_s = time.process_time()
    some = [clips[-1 - at % len(clips)] for at in range(LATENCY_REQUESTS)]
    latency_s = median(_request(clip, 1)[1] for clip in some)
    requests = 2 * len(some) if catalog.is_remote else len(some)  # each asked a server for a size too
    request_cpu_s = (time.process_time() - cpu_s) / requests
    is_cold()
    alone_s = fmean(_request(clip, MOST_BYTES)[1] for clip in some[:3])
    all_connected = threading.Barrier(STREAMS, timeout=CONNECTING_SECONDS)

    def connect(_: int) -> None:
        _request(clips[0], 1)
        with suppress(threading.BrokenBarrierError):
            all_connected.wait()

    def in_time(number: int) -> tuple[int, float] | None:
        return _request(clips[number % len(clips)], MOST_BYTES) if time.monotonic() < start_s + seconds else None

    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(connect, range(STREAMS)))  # each thread makes a client of its own, which is slow
        start_s = time.monotonic()
        cpu_s = time.process_time()
        # A local file that is read again comes from memory.
        done = list(filter(None, pool.map(in_time, range(MOST_REQUESTS if catalog.is_remote else len(clips)))))
    spent_s = time.monotonic() - start_s
    cpu_s = time.process_time() - cpu_s
    megabytes = max(1, sum(size for size, _ in done)) / 1e6
    is_crowded = fmean([own_s for _, own_s in done] or [0.0]) > CROWDED_RATIO * alone_s
    megabyte_cpu_s = max(0.0, cpu_s - len(done) * request_cpu_s) / megabytes
    is_saturated = is_crowded and cpu_s < BUSY_SHARE * spent_s
    latency_s = max(0.0, latency_s - request_cpu_s)  # which the model adds by itself
    return Storage(1e3 * latency_s, megabytes / spent_s, is_saturated, 1e3 * request_cpu_s, 1e3 * megabyte_cpu_s)


def _request(clip: Clip, most_bytes: int) -> tuple[int, float]:
    """Give the bytes that came, from where the clip starts, and the seconds that they took."""
    source = clip.source
    start_s = time.perf_counter()
    with suppress(FileNotFoundError):  # the loader names a missing clip, or skips it
        if paths.is_remote(source.path) and most_bytes > 1 and not (source.in_shard or clip.is_segment):
            return len(source.read()), time.perf_counter() - start_s
        with paths.open_file(source.path, 0) as file:
            if paths.is_remote(source.path):  # it has asked for the size, which a loader does not for each clip
                start_s = time.perf_counter()
            file.seek(0 if source.is_sequential else getattr(source, "offset", 0))
            return len(file.read(most_bytes)), time.perf_counter() - start_s
    return 0, time.perf_counter() - start_s
