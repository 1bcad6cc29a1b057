"""Lists with no header, as rows with the usual names: plain lists of files, LJ Speech's and fairseq's."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from audiobench.corpus.catalog import is_audio
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.text import Numbered, line_error, lines_of
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.tars import is_tar

JUDGED_LINES = 100
PATH = "file"

Lines = Iterator[tuple[int, list[str]]]  # each line's number and fields


def rows_of(file: str, listing: Listing) -> Numbered | None:
    """Give the rows; or None if the file is JSON, or starts with a header."""
    lines = (line for line in lines_of(file) if not line[1].lower().startswith("sep="))
    first = list(islice(lines, 1))
    if not first or first[0][1].lstrip().startswith(("{", "[")):
        return None
    known = {*columns.PATHS, (listing.wanted.audio_column or PATH).lower()}
    names = {name.strip('" ') for name in re.split(r"[\t,;|]", first[0][1].lower())}
    if names & known or any(name.endswith("_file_name") for name in names):
        return None
    first += islice(lines, JUDGED_LINES)
    # A name is followed by the separator. The last line is looked at, since fairseq's first is only a folder.
    last = first[-1][1].strip()
    separator = next((mark for mark in "|\t" if mark in last), None) or next(iter(re.findall("[,;]", last)), "\t")
    if separator in ",;" and _is_file(last) and not _is_file(last.partition(separator)[0]):
        separator = "\t"
    split = _split(file, chain(first, lines), separator)
    judged = list(islice(split, JUDGED_LINES))
    top, second = ([fields for _, fields in judged] + [[], []])[:2]
    if top and not any(top[1:]) and not _is_file(top[0]) and len(second) == 2 and _is_file(second[0]):
        return _fairseq(file, top[0], chain(judged[1:], split), listing)
    if not top:
        return None
    is_keyed = top[1:] and (separator == "|" or re.search(r"\d", top[0]))  # by a name with no extension
    if not (_is_file(top[0]) or is_keyed):
        return None
    return _separated(file, [fields for _, fields in judged], chain(judged, split), listing)


def _is_file(field: str) -> bool:
    return is_audio(field) or is_tar(field)


def _split(file: str, lines: Iterator[tuple[int, str]], separator: str) -> Lines:
    """Between bars and tabs a quote is part of the text, as in LJ Speech, unless the line's name is quoted too."""
    for number, line in lines:
        is_quoted = separator in ",;" or line.lstrip().startswith('"')
        try:
            fields = next(csv.reader([line], delimiter=separator, strict=True)) if is_quoted else line.split(separator)
        except csv.Error as error:
            raise line_error(file, number, f"its quotes do not pair up ({error}).") from None
        fields = [field.strip() for field in fields]
        if any(fields):
            yield number, fields[: max(at for at, field in enumerate(fields, 1) if field)]


def _separated(file: str, judged: list[list[str]], lines: Lines, listing: Listing) -> Numbered:
    """The transcript is the first column with a space or a letter beyond ASCII; else the last that is no number."""
    width = len(judged[0]) if judged[0][1:] else max(map(len, judged))  # the first may have no transcript
    whole = [row for row in judged if len(row) == width]
    fields_at = {at: [row[at] for row in whole if row[at]] for at in range(1, width)}
    others = {at: values for at, values in fields_at.items() if values}
    numbers = [at for at, values in others.items() if all(re.fullmatch(r"-?\d[\d.:]*", value) for value in values)]
    if len(numbers) > 1 or any(not value.isdigit() for at in numbers for value in others[at]):
        raise line_error(file, 1, "it has numbers that may bound a segment, and no header that names them. Add one.")
    words = [at for at in others if at not in numbers]
    sentences = [at for at in words if re.search(r"[ \x80-\U0010ffff]", "".join(others[at]))]
    text = min(sentences) if sentences else max(words, default=None)
    if width > 2 and text:
        listing.note(f"The list has no header, and its field {text + 1} of {width} is taken for the transcript.")
    for number, fields in lines:
        if any(fields[width:]):
            raise line_error(file, number, f"it has {len(fields)} fields, and the first line {width}.")
        yield number, {PATH: fields[0], "text": fields[text] if text and text < len(fields) else None}


def _fairseq(file: str, root: str, lines: Lines, listing: Listing) -> Numbered:
    """Read a folder, and then a file and its count of samples on each line. `.wrd` has their words, line for line."""
    words = f"{file.removesuffix('.gz').rpartition('.')[0]}.wrd"
    has_words = paths.size_of(words) is not None
    said = dict(lines_of(words)) if has_words else {}  # a blank line counts
    if has_words:
        listing.use(words)
    count = 0
    for count, (number, (name, *rest)) in enumerate(lines, 1):
        if len(rest) != 1:
            raise line_error(file, number, "expected a file, a tab and a count of samples.")
        text = said.get(count, "").strip() if has_words else None
        yield number, {PATH: paths.join(root.replace("\\", "/"), name), "text": text}
    if has_words and not max(said, default=0) <= count <= paths.read_file(words).count(b"\n") + (count in said):
        raise line_error(words, "at its end", f"it has not as many lines as {file} has files.")
