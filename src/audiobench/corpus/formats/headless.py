"""Lists with no header, as rows with the usual names: plain lists of files, LJ Speech's and fairseq's."""

import csv
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import chain, islice

from audiobench.corpus.catalog import is_audio
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.text import Numbered, line_error, lines_of, with_quoted_tabs
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.tars import is_tar

JUDGED_LINES = 100
PATH = "file"
ALIKE_SHARE = 0.5  # of their letters, that two spellings of one transcript have in common
_NAME = re.compile(r"([A-ZÀ-Þ][a-zß-ÿ'-]*\.? ){0,2}([A-ZÀ-Þ][a-zß-ÿ'-]*|\d+)")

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
        if separator == "\t" and not is_quoted:
            fields = with_quoted_tabs(fields) or fields
        fields = [field.strip() for field in fields]
        if any(fields):
            yield number, fields[: max(at for at, field in enumerate(fields, 1) if field)]


def _separated(file: str, judged: list[list[str]], lines: Lines, listing: Listing) -> Numbered:
    """`data.text_column` may give the number of the transcript's field."""
    width = len(judged[0]) if judged[0][1:] else max(map(len, judged))  # the first may have no transcript
    whole = [row for row in judged if len(row) == width]
    fields_at = {at: [row[at] for row in whole if row[at]] for at in range(1, width)}
    others = {at: values for at, values in fields_at.items() if values}
    numbers = [at for at, values in others.items() if all(re.fullmatch(r"-?\d[\d.:]*", value) for value in values)]
    if len(numbers) > 1 or any(not value.isdigit() for at in numbers for value in others[at]):
        raise line_error(file, 1, "it has numbers that may bound a segment, and no header that names them. Add one.")
    chosen = listing.wanted.text_column
    if chosen and not (chosen.isdecimal() and 2 <= int(chosen) <= width):
        raise line_error(file, 1, f"it has no header, so data.text_column must be a field's number, from 2 to {width}.")
    text = (
        int(chosen) - 1 if chosen else _transcript_among({at: others[at] for at in others if at not in numbers}, file)
    )
    if width > 2 and text:
        listing.note(f"The list has no header, and its field {text + 1} of {width} is taken for the transcript.")
    for number, fields in lines:
        if any(fields[width:]):
            raise line_error(file, number, f"it has {len(fields)} fields, and the first line {width}.")
        yield number, {PATH: fields[0], chosen or "text": fields[text] if text and text < len(fields) else None}


def _transcript_among(words: dict[int, list[str]], file: str) -> int | None:
    """Take the field with sentences, as opposed to a speaker's name; or with none, the last."""
    sentences = [at for at in words if re.search(r"[ \x80-\U0010ffff]", "".join(words[at]))]
    if not sentences or len(words) == 1:
        return max(words, default=None)
    spoken = [at for at in sentences if not _may_be_speakers(words[at])]
    if not spoken and len(sentences) == 1 and all(len(set(words[at])) == 1 for at in words.keys() - sentences):
        spoken = [at for at in sentences if len(set(words[at])) > 1 or not _NAME.fullmatch(words[at][0])]
    doubted = spoken or list(words)
    # LJ Speech has each transcript twice, the second time with its numbers spelt out.
    if not all(_are_alike(words[doubted[0]], words[at]) for at in doubted[1:]):
        fields = " and ".join(str(at + 1) for at in doubted)
        raise line_error(file, 1, f"fields {fields} could each be the transcript. Give its number as data.text_column.")
    return doubted[0]


def _may_be_speakers(values: list[str]) -> bool:
    return 2 * len(set(values)) <= len(values) or all(map(_NAME.fullmatch, values))


def _are_alike(ours: list[str], theirs: list[str]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return any(
        SequenceMatcher(None, our.lower()[:200], their.lower()[:200]).ratio() > ALIKE_SHARE for our, their in pairs
    )


def _fairseq(file: str, root: str, lines: Lines, listing: Listing) -> Numbered:
    """Read a folder, and then a file and its count of samples on each line. `.wrd` has their words, line for line."""
    words = f"{file.removesuffix('.gz').rpartition('.')[0]}.wrd"
    has_words = paths.is_there(words)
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
