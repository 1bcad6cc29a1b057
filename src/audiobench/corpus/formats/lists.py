"""Which format each list is in, and which lists must be read together."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from audiobench.corpus.catalog import Clip, format_of
from audiobench.corpus.formats import columns, headless, hugging_face, lhotse, nemo, tables, tarred
from audiobench.corpus.formats.base import Format, Found, Listing
from audiobench.corpus.formats.locate import Locator
from audiobench.corpus.formats.text import Numbered, Row, each, line_error
from audiobench.corpus.storage import columnar, paths
from audiobench.corpus.storage.tars import is_tar
from audiobench.errors import InputError

EXTENSIONS = ("json", "jsonl", "ndjson", "manifest", "tsv", "csv", "list", "lst")
_SUPERVISIONS = Format(lhotse.SUPERVISIONS, lhotse.read_supervisions)


class Lists:
    """Reads a list by the first of `formats` that fits, or else as a table."""

    def __init__(self, formats: Sequence[Format], listing: Listing) -> None:
        self._formats = formats
        self.listing = listing
        self._by_extension = {form.extension: form for form in formats if form.extension}

    def may_be_one(self, file: str) -> bool:
        """Tell by its name whether a file may be a list."""
        return _extension(file) in (*EXTENSIONS, *self._by_extension)

    def describes_folder(self, file: str) -> bool:
        """Tell by its name whether a file says what the clips of its folder are."""
        name = paths.name_of(file).lower()
        return any(fnmatchcase(name, form.describes_folder) for form in self._formats if form.describes_folder)

    def rows(self, file: str, listing: Listing | None = None) -> Numbered:
        """With no `listing`, it is only looked at."""
        reader = hugging_face.rows_of if columnar.kind_of(file) else tables.rows_in
        return reader(file, listing or Listing(self.listing.wanted))

    def first_row(self, file: str) -> Row:
        return {} if _extension(file) in self._by_extension else tables.first_row(self.rows(file))

    def format_of(self, file: str, first: Row) -> Format | None:
        if known := self._by_extension.get(_extension(file)):
            return known
        if known := next((form for form in self._formats if not isinstance(first.get(form.key or "", ""), str)), None):
            return known
        if name := first and tables.name_of(first, self.listing):
            return Format(name, self._read_table, has_columns=True)
        return _SUPERVISIONS if "recording_id" in first and "start" in first else None

    def read(self, files: Sequence[str]) -> Found:
        known: dict[str, Format] = {}
        for file in files:
            first = self.first_row(file)
            if not first and _extension(file) not in self._by_extension:
                self.listing.leave_out("list", "it has no rows", [file])
                continue
            if found := self._of_tars(file, first, files):
                return found
            known[file] = self.require_format(file, first)
        self.listing.use(*known)
        recordings, supervisions = (
            [file for file, form in known.items() if form.name == name]
            for name in (lhotse.RECORDINGS, _SUPERVISIONS.name)
        )
        if (cuts := [file for file, form in known.items() if form.name == "Lhotse cuts"]) and supervisions:
            raise InputError(
                f"{cuts[0]} and {supervisions[0]} may list the same clips. Point data.path at one of them."
            )
        parts: list[Iterator[Clip]] = []
        if recordings and supervisions:
            parts.append(lhotse.read_supervised(recordings, supervisions, self.listing))
        else:
            self._mention_supervisions(recordings)
        rest = (file for file in known if not (parts and file in recordings + supervisions))
        clips = chain(*parts, chain.from_iterable(known[file].read(file, self.listing) for file in list(rest)))
        source = " and ".join(dict.fromkeys(form.name for form in known.values()))
        return Found(source, clips, has_columns=all(form.has_columns for form in known.values()))

    def _read_table(self, table: str, listing: Listing) -> Iterator[Clip]:
        return tables.read_table(table, listing, self.rows(table, listing))

    def require_format(self, file: str, first: Row) -> Format:
        try:
            if known := self.format_of(file, first):
                return known
            raise InputError(
                "the first row has no key or column that names audio, such as audio_filepath, file_name, path or wav. "
                f"Name it with data.audio_column. Found: {columns.listed(first)}."
            )
        except InputError as error:
            raise line_error(file, next((place for place, _ in self.rows(file)), 1), error) from None

    def _of_tars(self, file: str, first: Row, files: Sequence[str]) -> Found | None:
        """If `file` lists tars, or their clips, then `files` are taken to be alike."""
        if is_tar(str(first.get(headless.PATH))):
            self.listing.use(*files)
            return tarred.read_tars([tar for file in files for tar in self._tars_in(file)], self.listing, whole=False)
        if lhotse.is_shar(first):
            return tarred.read_tars(list(map(lhotse.shar_tar_of, files)), self.listing, whole=False)
        says_so = nemo.is_tarred_manifest(file, first)
        has_no_files = nemo.belongs_to_tars(file, first)
        if (says_so or has_no_files) and (sets := tarred.sets_of(list(files))):
            return tarred.read_sets(sets, self.listing, whole=True)
        if says_so and has_no_files:
            raise InputError(
                f"{file} is the manifest of a tarred set, and no tars lie beside it. Give both: "
                f"data.path=<the tars> data.manifest={file}"
            )
        return None

    def _tars_in(self, file: str) -> Iterator[str]:
        locator = Locator(paths.folder_of(file), may_be_missing=True)
        return each(file, self.rows(file), lambda row: locator.find(row[headless.PATH]).path)

    def _mention_supervisions(self, recordings: list[str]) -> None:
        for file in recordings:
            other = paths.join(paths.folder_of(file), paths.name_of(file).replace("recordings", "supervisions"))
            if other != file and paths.is_there(other):
                self.listing.leave_out("list", "only the recordings were given, so each is one clip", [other])


def _extension(file: str) -> str:
    """Give a list's extension, whether or not it is gzipped."""
    return format_of(paths.name_of(file).removesuffix(".gz"))
