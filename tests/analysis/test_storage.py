"""The loss to late blocks of shards, against readers that are simulated event by event."""

import heapq
import math
import random
from dataclasses import dataclass

import pytest

from audiobench.analysis.storage import Reads
from audiobench.defaults import BLOCK_JITTER, SHARD_BLOCK_BYTES

BLOCK_MB = SHARD_BLOCK_BYTES / 1e6
STEP_MS = 100
WORK_MS = 60
LATENCY_MS = 20
PREFETCH = 2


@dataclass
class Reader:
    needed_at: float  # the step that its next block begins with
    left_mb: float = 0.0  # of its shard
    block_mb: float = 0.0
    free_ms: float = 0.0


def simulated_pace_ms(workers, ranks, batch_mb, mb_per_ms, shard_mb, blocks=3000):
    """A reader asks for a block when the queue has room for its first batch. Training waits there until it is made."""
    rng = random.Random(0)
    depth = workers * PREFETCH
    readers = [Reader(depth + number % workers) for number in range(workers * ranks)]
    permits = sorted((reader.needed_at - depth, number) for number, reader in enumerate(readers))
    timers, on_link, awaited = [], [], set()
    now_ms = steps = served_mb = 0.0
    while blocks:
        held_at = min((readers[number].needed_at for number in awaited), default=math.inf)
        permit_ms = timer_ms = arrival_ms = math.inf
        if permits and permits[0][0] <= held_at:
            permit_ms = now_ms + max(0, permits[0][0] - steps) * STEP_MS
        if timers:
            timer_ms = timers[0][0]
        if on_link:
            arrival_ms = now_ms + (on_link[0][0] - served_mb) * len(on_link) / mb_per_ms
        then_ms, now_ms = now_ms, min(permit_ms, timer_ms, arrival_ms)
        steps = max(steps, min(held_at, steps + (now_ms - then_ms) / STEP_MS))
        served_mb += (now_ms - then_ms) * mb_per_ms / max(1, len(on_link))
        if now_ms == permit_ms:
            _, number = heapq.heappop(permits)
            reader = readers[number]
            requests, size = 1, rng.uniform(1 - BLOCK_JITTER, 1 + BLOCK_JITTER)
            if reader.left_mb <= 0:
                reader.left_mb, requests, size = shard_mb, 2, 1
            reader.block_mb = min(reader.left_mb, size * BLOCK_MB)
            reader.left_mb -= reader.block_mb
            awaited.add(number)
            heapq.heappush(timers, (max(now_ms, reader.free_ms) + requests * LATENCY_MS, "answered", number))
        elif now_ms == arrival_ms:
            _, number = heapq.heappop(on_link)
            readers[number].free_ms = now_ms + WORK_MS * readers[number].block_mb / batch_mb
            heapq.heappush(timers, (now_ms + WORK_MS, "made", number))
        else:
            _, event, number = heapq.heappop(timers)
            reader = readers[number]
            if event == "answered":
                heapq.heappush(on_link, (served_mb + reader.block_mb, number))
                continue
            awaited.remove(number)
            reader.needed_at += workers * reader.block_mb / batch_mb
            heapq.heappush(permits, (reader.needed_at - depth, number))
            blocks -= 1
    return now_ms / steps


def predicted_pace_ms(workers, ranks, batch_mb, mb_per_ms, shard_mb, bunching=0):
    transfer_ms = batch_mb / mb_per_ms
    reads = Reads(batch_mb / BLOCK_MB, LATENCY_MS, transfer_ms, ranks, False, 0, batch_mb / shard_mb, bunching)
    fed_ms = STEP_MS + reads.late_ms(workers, STEP_MS, workers * PREFETCH * STEP_MS - WORK_MS)
    return max(fed_ms, reads.pace_ms(workers, WORK_MS))


@pytest.mark.parametrize("seed", range(16))
def test_the_loss_to_late_blocks_agrees_with_simulated_readers(seed):
    rng = random.Random(seed)
    workers, ranks, batch_mb = rng.choice([2, 4, 8]), rng.choice([1, 1, 4]), rng.uniform(1, 4)
    case = workers, ranks, batch_mb, batch_mb * ranks / STEP_MS / rng.uniform(0.5, 1.1), rng.choice([30, 256])
    pace_ms = simulated_pace_ms(*case)
    assert predicted_pace_ms(*case) == pytest.approx(pace_ms, rel=0.1)
    assert predicted_pace_ms(*case, bunching=-1) <= 1.03 * pace_ms <= 1.1 * predicted_pace_ms(*case, bunching=1)


def test_small_shards_cost_more_since_all_readers_start_one_together():
    small, large = ((8, 1, 2.0, 0.025, shard_mb) for shard_mb in (28, 256))
    for pace_ms in (simulated_pace_ms, predicted_pace_ms):
        assert pace_ms(*small) > 1.07 * pace_ms(*large)
