"""What lies under one entry of `data.path`, and which of it is the corpus. All that is passed over is counted."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse, islice, pairwise, takewhile

from audiobench.corpus.catalog import Clip, format_of, is_audio
from audiobench.corpus.formats import folder, hugging_face, lhotse, packs, tables, tarred
from audiobench.corpus.formats.base import Found, Listing
from audiobench.corpus.formats.lists import Lists
from audiobench.corpus.formats.text import lines_of
from audiobench.corpus.patterns import EXPECTED
from audiobench.corpus.storage import columnar, paths
from audiobench.corpus.storage.sources import Source
from audiobench.corpus.storage.tars import is_tar
from audiobench.errors import InputError, StorageError, passing_over

OPENED_LISTS = 64  # to see whether they are lists of audio
TRIED_ROWS = 64
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_REFUSED = {
    "zip": "a zip archive",
    "tfrecord": "TFRecord",
    "ark": "a Kaldi archive without its wav.scp",
    "pkl": "a pickle",
    "yaml": "YAML, and not JSON",
    "xlsx": "a spreadsheet",
} | {suffix: f"compressed as {suffix}" for suffix in ("xz", "bz2", "zst")}
_DOCUMENTS = ("", "md", "json", "yaml", "yml", "idx", "index", "lock", "py", "sh", "pdf", "html")  # go unsaid


class Entry:
    """Files that were named, and those under folders that were."""

    def __init__(self, matches: list[str], lists: Lists) -> None:
        self._lists = lists
        self._listing = lists.listing
        matches = list(map(_meant_by, matches))
        self.named = [match for match in matches if is_tar(match) or is_audio(match) or not paths.is_folder(match)]
        self.folders = sorted(set(matches) - set(self.named), key=matches.index)
        self.files = [*self.named, *(file for folder in self.folders for file in paths.files_under(folder))]
        self._others = [file for file in self.files if not is_audio(file)]
        self.columnar_root = ""  # that the ids of their rows start from, if other entries have such files too
        self.tars = list(filter(is_tar, self._others))
        self.columnar = [file for file in self._others if columnar.kind_of(file) and not self._is_metadata(file)]

    @cached_property
    def recordings(self) -> list[str]:
        return folder.audio_among(self.files)

    @cached_property
    def named_lists(self) -> list[str]:
        """A list that is named decides. In a folder, only those do that say what the folder is."""
        if self.tars or self.columnar or self.recordings:
            return []
        lists = [file for file in self.named if len(self.named) == 1 or self._may_be_list(file)]
        for file in lists:
            self._refuse(file)
        return lists

    def read(self, shown: str) -> Found:
        """Take the first that is there: features, Parquet or Arrow, a folder's own list, tars, audio, any list."""
        layout = self._listing.wanted.layout
        arrays = [file for file in self._others if file.endswith(".npy")]
        if arrays and (features := packs.require_whole(paths.folder_of(arrays[0]), None, arrays[0])):
            self._listing.found_features(features)
            clips = (
                Clip(paths.name_of(file), Source(file, paths.size_of(file) or 0), frame_rate_hz=features.frame_rate_hz)
                for file in arrays
            )
            return Found("stored features", clips, has_columns=False)
        lists = [] if self.tars and layout == "tarred" else self._describing_lists()
        if self.columnar and (found := self._read_columnar(has_lists=bool(lists))):
            return found
        if lists:
            if self.tars and not self.recordings and self._is_metadata(lists[0]):  # it names their members
                return tarred.read_sets([(lists, self.tars)], self._listing, whole=True)
            return self._read_lists(lists)
        if not self.recordings:
            for file in self._others:
                if ".tar." in paths.name_of(file):
                    self._refuse(file)
        if self.tars and self.recordings and layout not in ("local", "tarred"):
            raise InputError(f"{shown} holds both audio files and tars. Choose with data=local or data=tarred.")
        if self.tars and not (self.recordings and layout == "local"):
            found = tarred.read_tars(self.tars, self._listing, whole=not self.named)
            return self._counting_the_rest(found, "data=tarred chose the tars", self.tars)
        if not self.recordings:
            return self._read_lists(self._only_lists(shown))
        return self._counting_the_rest(Found("folder", self._loose(self.recordings), has_columns=False), "")

    def _prefers_columnar(self, *, has_lists: bool) -> bool:
        """Tell whether Parquet or Arrow files are the corpus, though audio files or tars lie beside them."""
        wanted = self._listing.wanted
        sure = (file for file in self.columnar[:OPENED_LISTS] if hugging_face.is_surely_speech(file, wanted))
        first = next(sure, None)
        if first is None or (self.tars and wanted.layout == "tarred"):
            return False
        if hugging_face.holds_audio(first, wanted):
            return wanted.layout != "local"
        return not (has_lists or self.tars)

    def _read_columnar(self, *, has_lists: bool) -> Found | None:
        if (self.recordings or self.tars) and not self._prefers_columnar(has_lists=has_lists):
            return None
        found = hugging_face.read_files(
            self.columnar, self.columnar_root or self.root, self._listing, are_named=not self.folders
        )
        return found and self._counting_the_rest(found, f"the {found.source} files do not name it", self.columnar)

    def _read_lists(self, lists: list[str]) -> Found:
        """Audio that lies outside the folders of audiofolder lists, such as an unlabelled split, is read as it is."""
        homes = tuple(paths.folder_of(file) + "/" for file in lists)
        outside = [file for file in self.recordings if not file.startswith(homes)]
        if self._is_metadata(lists[0]):
            parts = [self._lists.read([file]) for file in lists]
        else:
            parts = [self._lists.read(lists)]
        listed: dict[str, str] = {}

        def clips() -> Iterator[Clip]:
            for file, part in zip(lists, parts, strict=False):
                for clip in part.clips:
                    if (other := listed.setdefault(paths.normal(clip.source.path), file)) != file:
                        raise InputError(f"{other} and {file} both list {clip.id}. Point data.path at one of them.")
                    yield clip
            yield from self._loose([file for file in outside if paths.normal(file) not in listed])

        return self._counting_the_rest(replace(parts[0], clips=clips()), "no list that was used names it")

    def _loose(self, recordings: list[str]) -> Iterator[Clip]:
        return folder.read_files(recordings, self._others, self.root, self._listing)

    def _describing_lists(self) -> list[str]:
        names = {file: paths.name_of(file).lower() for file in self._others} if self.folders else {}
        if metadata := [file for file in names if self._is_metadata(file) and self._fits(file)]:
            for file, other in pairwise(metadata):
                if paths.folder_of(file) == paths.folder_of(other):
                    raise InputError(f"{file} and {other} both list this folder. Point data.path at one of them.")
            return metadata
        lists = list(filter(self._lists.describes_folder, names))
        tops = {paths.folder_of(file) + "/" for file in lists}  # each job of a recipe has a copy of its part, below
        parts = {file for file in lists if paths.folder_of(file).startswith(tuple(tops))}
        for part in sorted(parts):
            self._listing.leave_out("list", f"the {paths.name_of(part)} above it is used", [part])
        lists = [file for file in lists if file not in parts]
        if not lists:
            clips = (file for file in self.recordings if "/clips/" in file or "/audios/" in file)
            homes = {paths.folder_of(paths.folder_of(file)) for file in clips}
            beside = (file for file, name in names.items() if name.endswith(".tsv") and paths.folder_of(file) in homes)
            lists = list(filter(self._is_list, beside))
        below = tuple(paths.folder_of(file) + "/" for file in lists)
        if not all(file.startswith(below) for file in self.recordings):  # it is the folder of more than those
            return []
        return _at_most_one(lists)

    def _only_lists(self, shown: str) -> list[str]:
        """Read the lists of a folder that holds no audio."""
        opened = islice(filter(self._lists.may_be_one, self._others), OPENED_LISTS)
        # One that cannot be read is an error, since it may be the one that is meant.
        formats = {file: self._lists.format_of(file, self._lists.first_row(file)) for file in opened}
        names = {file: form.name for file, form in formats.items() if form}
        if sorted(names.values()) == [lhotse.RECORDINGS, lhotse.SUPERVISIONS]:
            return list(names)
        if names:
            return _at_most_one(list(names))
        if self.columnar:
            raise hugging_face.no_audio_column(self.columnar[0])
        for file in filterfalse(_is_document, self._others):
            self._refuse(file)
        other = next(filter(self._may_be_list, self._others), None)
        advice = f" If {other} lists it, point data.path at that." if other else f"\n{EXPECTED}"
        raise InputError(f"{shown} holds no audio clips.{advice}")

    def _counting_the_rest(self, found: Found, why: str, used: Iterable[str] = ()) -> Found:
        """Count what is left once its clips are listed. `why` is said of audio files that none of them is in."""

        def clips() -> Iterator[Clip]:
            read = set(used)
            for clip in found.clips:
                read.add(clip.source.path)
                yield clip
            read |= {paths.normal(path) for path in read.difference(self.files)}
            rest = [file for file in self.files if file not in read and not self._listing.knows(file)]
            self._count(rest, why)

        return replace(found, clips=clips())

    def _count(self, rest: list[str], why: str) -> None:
        listing = self._listing
        recordings = set(self.recordings)
        listing.leave_out("audio file", why, (file for file in rest if file in recordings))
        listing.leave_out("tar", "the other files are read in its place", filter(is_tar, rest))
        rest = [file for file in rest if not (file in recordings or is_tar(file))]
        if rest:
            names = (paths.name_of(file).lower() for file in recordings)
            stems = {stem for name in names for stem in (name, name.rpartition(".")[0])}
            rest = [file for file in rest if not folder.is_transcript(file, stems)]
        lists = set(filter(self._is_list, islice(filter(self._may_be_list, rest), OPENED_LISTS)))
        listing.leave_out("list", "to use one, point data.path at it", sorted(lists))
        others = (file for file in rest if file not in lists and not _is_document(file))
        listing.leave_out("other file", "not known as audio, a list or a clip's transcript", others)

    def _fits(self, metadata: str) -> bool:
        """An audiofolder's is always used. Any other file of that name is, if its first rows find their audio."""
        if columnar.kind_of(metadata):
            return self._is_list(metadata)
        if any("file_name" in line.lower() for _, line in islice(lines_of(metadata), 2)):
            return True
        try:
            self._lists.require_format(metadata, self._lists.first_row(metadata))
            strict = Listing(replace(self._listing.wanted, skip_bad=False))
            return bool(list(tables.read_table(metadata, strict, islice(self._lists.rows(metadata), TRIED_ROWS))))
        except StorageError:
            raise
        except InputError as error:
            cause = str(error).removeprefix(f"{metadata}, ").partition(". ")[0].rstrip(".")
            self._listing.leave_out("unreadable list", cause, [metadata])
            return False

    def _is_list(self, file: str) -> bool:
        with passing_over(InputError):
            first = self._lists.first_row(file)
            return bool(self._lists.format_of(file, first))
        return False

    def _may_be_list(self, file: str) -> bool:
        return self._lists.may_be_one(file) or bool(columnar.kind_of(file))

    def _is_metadata(self, file: str) -> bool:
        return paths.name_of(file).lower() in METADATA

    def _refuse(self, file: str) -> None:
        if (what := _REFUSED.get(format_of(file))) and not self._lists.may_be_one(file):
            raise InputError(f"{file} is {what}, which is not supported.\n{EXPECTED}")

    @cached_property
    def root(self) -> str:
        return shared_folder({*self.folders, *map(paths.folder_of, self.named)})


def shared_folder(folders: Iterable[str]) -> str:
    parents = [folder.rstrip("/").split("/") for folder in folders]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))
    return "/".join(parts[0] for parts in shared)


def _meant_by(match: str) -> str:
    """Take MLS's list for its folder. It names no files, and only gives the transcripts of those below it."""
    return paths.folder_of(match) if paths.name_of(match) == "transcripts.txt" else match


def _at_most_one(lists: list[str]) -> list[str]:
    if len(lists) > 1:
        named = ", ".join(lists[:12]) + (", ..." if lists[12:] else "")
        raise InputError(f"There are {len(lists)} lists here, which may overlap. Point data.path at one of: {named}")
    return lists


def _is_document(file: str) -> bool:
    return format_of(file) in _DOCUMENTS or paths.name_of(file).lower().startswith(("readme", "license", "licence"))
