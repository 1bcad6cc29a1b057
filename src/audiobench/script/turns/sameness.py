"""Whether two loaders give the same batches, and if not, how they differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from audiobench.result.races import Sameness
from audiobench.script.turns.messages import Contents, Digest, Digests

CHANCE_REPEATS = 0.1  # of the clips: where they are drawn at random, so many more may come twice by chance
IDENTIFYING_SHARE = 0.5  # of a field's values must be distinct, for it to tell clips apart


def is_equal(ours: Sequence[Digests], theirs: Sequence[Digests]) -> bool:
    """Tell whether batches are surely equal."""
    return list(ours) == list(theirs) and not any(None in digests.values() for digests in ours)


@dataclass(frozen=True)
class Evidence:
    """What each rank's loader gave under the script's own setting, and under a new one."""

    own: list[Contents]
    reseeded: list[Contents]  # the script's own setting again, from another seed
    new: list[Contents]
    is_stream: bool
    is_split_anew: bool  # it is a stream, and its workers' parts change
    changes_persistence: bool

    @property
    def has_draws(self) -> bool:
        """Whether random numbers go into the batches."""
        return any(rank.draws for rank in self.own + self.new) or not _has_same_start(self.own, self.reseeded)


def judge(evidence: Evidence) -> Sameness:
    """Say what the new setting does to the batches."""
    own = evidence.own
    new = evidence.new
    has_draws = evidence.has_draws
    if _repeated_share(new) > _repeated_share(own) + CHANCE_REPEATS * has_draws:
        return "repeats"
    is_whole = all(rank.is_whole_epoch for rank in own + new)
    if evidence.is_stream and not evidence.is_split_anew and is_whole and len(_clips(own)) != len(_clips(new)):
        return "other"
    if _has_same_start(own, new) and (is_whole or not evidence.is_split_anew):
        # A rare draw may have changed none of these batches. And kept workers draw no seeds for later epochs.
        draws_alike = all(_draws_alike(ours, theirs) for ours, theirs in zip(own, new, strict=True))
        is_random = has_draws or any(rank.is_shuffled for rank in own)
        return "same" if draws_alike and not (evidence.changes_persistence and is_random) else "draws"
    if not evidence.is_split_anew:
        return "draws" if has_draws else "other"
    return _judge_split(_clips(own), _clips(new), has_draws=has_draws) if is_whole else "unproven"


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
    return f"{place} differs in {', '.join(fields[:3])}"


def first_epoch(batches: Sequence[Digests]) -> list[Digests]:
    """Give the batches before the first end of an epoch."""
    return list(takewhile(bool, batches))
