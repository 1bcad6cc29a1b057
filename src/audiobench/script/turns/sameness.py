"""Whether two loaders give the same batches, and if not, how they differ."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from audiobench.result.races import LoaderSetting, Sameness
from audiobench.script.turns.messages import Contents, Digest, Digests, Inspect, LoaderTraits

GLANCE_SHARE = 1 / 15  # of the time allowed, for reading the start of an epoch
GLANCED_BATCHES = 200
ALL_BATCHES = 10**9
SLOWER_RATIO = 2  # of that time is given to the script's own setting, for a whole epoch
CHANCE_REPEATS = 0.1  # of the clips: where they are drawn at random, so many more may come twice by chance
IDENTIFYING_SHARE = 0.5  # of a field's values must be distinct, for it to tell clips apart


def is_equal(ours: Sequence[Digests], theirs: Sequence[Digests]) -> bool:
    """Tell whether batches are surely equal."""
    return list(ours) == list(theirs) and not any(None in digests.values() for digests in ours)


@dataclass(frozen=True)
class Check:
    """What a setting does to the batches."""

    sameness: Sameness
    own_generators: list[str]  # that the dataset holds, and draws from
    is_on_trust: bool = False  # a library splits the stream, and its epoch was too long to read


def check_setting(
    inspect: Callable[[Inspect], list[Contents]],
    start: LoaderSetting,
    setting: LoaderSetting,
    traits: LoaderTraits,
    seconds: float,
) -> Check:
    """Compare a setting's batches with those of the `start`. `inspect` gives each rank's, and may take `seconds`."""
    is_split_anew = traits.is_stream and max(1, setting.num_workers) != max(1, start.num_workers)
    new = inspect(Inspect(setting, GLANCE_SHARE * seconds, GLANCED_BATCHES))
    glance = Inspect(setting, math.inf, min(len(rank.batches) + rank.is_whole_epoch for rank in new))
    if len(new) > 1:  # so that every rank reads as much under each setting
        new = inspect(glance)
    own = inspect(replace(glance, setting=start))
    reseeded = inspect(replace(glance, setting=start, has_other_seed=True))
    has_draws = any(rank.draws for rank in own + new) or not _has_same_start(own, reseeded)
    own_generators = [name for name in own[0].draws if name.startswith(("dataset", "collate_fn"))]

    sameness: Sameness
    if is_split_anew:
        sameness = _check_split(inspect, start, setting, new, own, seconds, has_draws=has_draws)
        if sameness == "unproven" and traits.is_split_by_library:
            return Check("draws" if has_draws else "order", own_generators, is_on_trust=True)
    elif _repeated_share(new) > _repeated_share(own) + CHANCE_REPEATS * has_draws:
        sameness = "repeats"
    elif _has_same_start(own, new):
        # A rare draw may have changed none of these batches. And kept workers draw no seeds for later epochs.
        is_random = has_draws or any(rank.is_shuffled for rank in own)
        shifts_draws = is_random and setting.persistent_workers != start.persistent_workers
        sameness = "same" if all(map(_draws_alike, own, new)) and not shifts_draws else "draws"
    elif has_draws:
        sameness = "draws"
    else:  # sums come out a little differently on one thread
        on_one_thread = inspect(replace(glance, setting=replace(start, worker_init_fn=True)))
        sameness = "rounding" if _has_same_start(on_one_thread, new) else "other"
    return Check(sameness, own_generators)


def _check_split(
    inspect: Callable[[Inspect], list[Contents]],
    start: LoaderSetting,
    setting: LoaderSetting,
    new: list[Contents],
    own: list[Contents],
    seconds: float,
    *,
    has_draws: bool,
) -> Sameness:
    """Only a whole epoch shows that a stream's workers drop nothing. Its start may show that they repeat."""
    if _repeated_share(new) > _repeated_share(own) + CHANCE_REPEATS:
        return "repeats"
    if not _is_whole(new):
        new = inspect(Inspect(setting, seconds, ALL_BATCHES))
    if _is_whole(new) and not _is_whole(own):
        own = inspect(Inspect(start, SLOWER_RATIO * seconds, ALL_BATCHES))
    if not _is_whole(own + new):
        return "unproven"
    return _judge_split(_clips(own), _clips(new), has_draws=has_draws)


def _is_whole(ranks: list[Contents]) -> bool:
    return all(rank.is_whole_epoch for rank in ranks)


def _has_same_start(ours: list[Contents], theirs: list[Contents]) -> bool:
    for our, their in zip(ours, theirs, strict=True):
        ends_alike = len(our.batches) == len(their.batches) or not (our.is_whole_epoch and their.is_whole_epoch)
        common = min(len(our.batches), len(their.batches))
        if not (ends_alike and is_equal(our.batches[:common], their.batches[:common])):
            return False
        if not is_equal(our.later_batches, their.later_batches):
            return False
    return True


def _draws_alike(ours: Contents, theirs: Contents) -> bool:
    common = min(len(ours.batches), len(theirs.batches))
    names = ours.draws.keys() | theirs.draws.keys()
    return all(ours.draws.get(name, [])[:common] == theirs.draws.get(name, [])[:common] for name in names)


def _judge_split(own: list[Digests], new: list[Digests], *, has_draws: bool) -> Sameness:
    if len(own) != len(new):
        return "repeats" if len(new) > len(own) else "drops"
    matching = [name for name in own[0] if None not in _values(own, name) and _values(own, name) == _values(new, name)]
    if len(matching) == len(own[0]) and Counter(map(_key, own)) == Counter(map(_key, new)):
        return "order"
    if not has_draws:
        return "other"
    is_identified = any(len(_values(own, name)) >= IDENTIFYING_SHARE * len(own) for name in matching)
    return "draws" if is_identified else "unproven"


def _repeated_share(ranks: list[Contents]) -> float:

    clips = [[*rank.clips, *rank.later_clips] for rank in ranks]
    distinct = sum(len(set(map(_key, of_rank))) for of_rank in clips)
    return 1 - distinct / max(1, sum(map(len, clips)))


def _clips(ranks: list[Contents]) -> list[Digests]:
    return [clip for rank in ranks for clip in rank.clips]


def _values(clips: list[Digests], name: str) -> Counter[Digest]:
    return Counter(clip.get(name) for clip in clips)


def _key(digests: Digests) -> tuple[Digest, ...]:
    return tuple(digests.values())


def first_difference(ours: Sequence[Digests], theirs: Sequence[Digests]) -> str:
    """Say where two runs of batches part, or nothing if they agree as far as both go. An empty one ends an epoch."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((at for at, (our, their) in pairs if not is_equal([our], [their])), None)
    if at is None:
        return ""
    epoch = 1 + ours[:at].count({})
    number = 1 + len(first_epoch(ours[:at][::-1]))
    place = f"batch {number:,}" if epoch == 1 else f"batch {number:,} of epoch {epoch}"
    if not (ours[at] and theirs[at]):
        return f"its epoch is {'longer' if ours[at] else 'shorter'}, from {place}"
    if unread := [name for name, digest in ours[at].items() if digest is None]:
        return f"{unread[0]} cannot be compared, since it cannot be pickled"
    if ours[at] in first_epoch(theirs[at:]) and theirs[at] in first_epoch(ours[at:]):
        return f"they come in another order, from {place}"
    fields = [name for name in ours[at] | theirs[at] if ours[at].get(name) != theirs[at].get(name)]
    return f"{place} differs" if fields == ["batch"] else f"{place} differs in {', '.join(fields[:3])}"


def first_epoch(batches: Sequence[Digests]) -> list[Digests]:
    """Give the batches before the first end of an epoch."""
    return list(takewhile(bool, batches))
