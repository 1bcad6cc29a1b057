"""Lists of whole files: Common Voice's TSV, and the metadata of a Hugging Face audiofolder."""

from collections.abc import Iterator

from audiobench.corpus import storage
from audiobench.corpus.catalog import Clip, format_of
from audiobench.corpus.layouts.locate import Locator
from audiobench.corpus.text import Row, each, rows_of, transcript_in
from audiobench.errors import redact, unspaced


def read_common_voice(table: str, may_be_missing: bool) -> Iterator[Clip]:
    folder = storage.folder_of(table)
    locator = Locator(storage.join(folder, "clips"), folder, may_be_missing=may_be_missing)

    def clip_of(row: Row) -> Clip:
        written = row.get("path")
        is_bare = isinstance(written, str) and written and not format_of(written)  # as in the first release
        return _clip(f"{written}.mp3" if is_bare else written, "path", row, locator)

    return each(table, rows_of(table), clip_of)


def read_audiofolder(table: str, may_be_missing: bool) -> Iterator[Clip]:
    locator = Locator(storage.folder_of(table), may_be_missing=may_be_missing)
    return each(table, rows_of(table), lambda row: _clip(row.get("file_name"), "file_name", row, locator))


def _clip(written: object, key: str, row: Row, locator: Locator) -> Clip:
    path, size_bytes = locator.find(written, key)
    return Clip(redact(unspaced(str(written))), path, size_bytes, text=transcript_in(row))
