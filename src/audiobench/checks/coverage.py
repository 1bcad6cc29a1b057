"""Which clips one epoch really delivers, across all ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from audiobench.distributed.group import RankGroup
from audiobench.result.checks import Coverage, RankCoverage

NAMED_CLIPS = 5
BATCHES_BETWEEN_MEETINGS = 8

# A batch, as its ids and each clip's seconds.
Delivery = tuple[Sequence[str], Sequence[float]]


def audit_epoch(
    epoch: Iterable[Delivery],
    corpus_clips: int,
    expected_ids: Callable[[], Counter[str]],
    workers: int,
    group: RankGroup,
    progress: Callable[[float], object],
) -> Coverage:
    """`workers` are those that each make whole batches; 0 if the loader has none of that kind.

    `expected_ids` is called on every rank after the epoch, which may have found bad clips.
    """
    batches = iter(epoch)
    seen = Counter[str]()
    count = 0
    seconds = 0.0
    while True:
        some = list(islice(batches, BATCHES_BETWEEN_MEETINGS))
        for ids, durations in some:
            seen.update(ids)
            count += 1
            seconds = seconds + sum(durations)
        # Ranks keep in step, as in training. One that finished long before would take the others for frozen.
        states = group.gather((bool(some), seen.total()))
        progress(min(1.0, sum(clips for _, clips in states) / corpus_clips))
        if not any(going for going, _ in states):
            break
    own = RankCoverage(group.rank, seen.total(), count, seconds, idle_workers=max(0, workers - count))
    ranks, counters = zip(*group.gather((own, seen)), strict=True)
    delivered = sum(counters, Counter[str]())
    expected = expected_ids()
    repeated = delivered - expected
    missing = expected - delivered
    return Coverage(
        unique=(delivered & expected).total(),
        repeated=repeated.total(),
        missing=missing.total(),
        repeated_ids=list(islice(repeated, NAMED_CLIPS)),
        missing_ids=list(islice(missing, NAMED_CLIPS)),
        shared_ids=expected.total() - len(expected),
        ranks=list(ranks),
    )
