"""What a format is, what is asked of a corpus, and what recognising it gives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from audiobench.corpus.catalog import Clip, Layout, StoredFeatures
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import BadEntry
from audiobench.errors import InputError, StorageError, redact
from audiobench.result.answer import LeftOut, Reading


@dataclass(frozen=True)
class Wanted:
    layout: str = "auto"  # only chooses among layouts, where a path holds several
    skip_bad: bool = False  # a listed file that is not there is left for the probe to find
    most_shards: int | None = None  # scan only this many, chosen at random
    seed: int = 0
    manifest: str | Sequence[str] | None = None
    audio_column: str | None = None
    text_column: str | None = None
    ignore_columns: Sequence[str] = ()
    durations: bool = False  # they will be needed, so a column of them is worth reading
    features: StoredFeatures | None = None  # such ones are read in place of the audio, where a cut has both


@dataclass
class Listing:
    """What is asked of a corpus, and the account of how it was read, which every reader adds to."""

    wanted: Wanted
    features: StoredFeatures | None = None  # that the clips so far are
    _lists: dict[str, None] = field(default_factory=dict)
    _left_out: dict[tuple[str, str], LeftOut] = field(default_factory=dict)
    _notes: dict[str, None] = field(default_factory=dict)
    _counted: set[str] = field(default_factory=set)  # the files among those that were left out

    def use(self, *lists: str) -> None:
        self._lists |= dict.fromkeys(lists)

    def pass_copies(self, lists: Iterable[str]) -> None:
        """These say again what is read, so nothing is lost with them."""
        self._counted.update(lists)

    def knows(self, file: str) -> bool:
        """Tell whether it has been used as a list, or counted as left out."""
        return file in self._lists or file in self._counted

    def found_features(self, features: StoredFeatures) -> None:
        if self.features not in (None, features):
            raise InputError("these features are of another kind than those before them.")
        self.features = features

    def note(self, sentence: str) -> None:
        self._notes[_shown(sentence)] = None

    def leave_out(self, what: str, why: str, examples: Iterable[str]) -> None:
        """`examples` names each thing that is left out."""
        if names := list(examples):
            self._counted.update(names if what != "row" else ())
            so_far = self._left_out.get((what, why)) or LeftOut(what, 0, _shown(why), _shown(names[0]))
            self._left_out[what, why] = replace(so_far, count=so_far.count + len(names))

    def bad_entry(self, file: str, name: str, error: InputError) -> Clip:
        """Give a clip that will be skipped, in place of one that a list describes wrongly; or else raise."""
        if isinstance(error, StorageError):
            raise error
        if not self.wanted.skip_bad:
            raise InputError(f"{error} To leave such rows out, set data.on_error=skip.") from None
        return Clip(name, BadEntry(file, 0, str(error).rstrip(".")))

    def account(self) -> Reading:
        return Reading(list(map(_shown, self._lists)), list(self._left_out.values()), list(self._notes))


def _shown(text: str) -> str:
    return redact(paths.readable(text))


@dataclass(frozen=True)
class Format:
    """A kind of file that lists or holds clips. It is known by its extension, or else by a key of its first row."""

    name: str
    read: Callable[[str, Listing], Iterator[Clip]]
    extension: str | None = None
    key: str | None = None
    # A glob for the name of such a file that says what its folder's clips are. Any other is read only if it is named,
    # or if its folder holds no audio.
    describes_folder: str | None = None
    has_columns: bool = False  # so that it obeys data.audio_column and data.text_column


@dataclass(frozen=True)
class Found:
    source: str
    clips: Iterable[Clip]
    layout: Layout = "local"
    unread_shards: int = 0
    has_columns: bool = True  # so that data.audio_column and data.text_column were obeyed
