"""What a file's own framing says: which kind of audio it is, and where each stream in it ends.

Decoders keep quiet about both faults that this finds: audio that ends too soon, and audio that follows the stated end.
"""

import io
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

HEAD_BYTES = 4096
CUT_SHORT = "it is cut short"
MAX_OGG_PAGE_BYTES = 27 + 255 + 255**2
# Of a larger file that is not in memory, the first and last pages tell whether it is one stream.
SEARCHED_OGG_BYTES = 2**22
MAX_TAG_BYTES = 512  # after an MP3's last frame. More may be audio
_HEADER_SLACK_BYTES = 9  # some writers count a chunk's own header in its size, or leave out its pad byte
_STREAMED_SIZE_SLACK = 2**24  # writers that cannot seek state a size near 2 or 4 GiB

# Each kind is named by its usual extension.
_MAGIC = re.compile(
    rb"(?P<wav>(RIFF|RIFX|RF64|BW64)....WAVE)|(?P<flac>fLaC)|(?P<ogg>OggS)|(?P<sph>NIST_1A)|(?P<aiff>FORM....AIF)"
    rb"|(?P<m4a>....ftyp(?!hei|mif1|avi[fs]))|(?P<webm>\x1a\x45\xdf\xa3)|(?P<w64>riff\x2e\x91)|(?P<caf>caff\0)"
    rb"|(?P<au>\.snd\0)|(?P<amr>#!AMR)|(?P<wma>\x30\x26\xb2\x75)|(?P<wv>wvpk)|(?P<ape>MAC [\0-\xff][\x0e\x0f])"
    rb"|(?P<tta>TTA1)|(?P<shn>ajkg)|(?P<flv>FLV\x01)|(?P<avi>RIFF....AVI )|(?P<mpg>\0\0\x01\xba)"
    rb"|(?P<ts>G.{187}G.{187}G.{187}G)|(?P<voc>Creative Voice)|(?P<rm>\.RMF|\.ra\xfd)|(?P<dts>\x7f\xfe\x80\x01)"
    rb"|(?P<ac3>\x0b\x77)|(?P<aac>\xff[\xf0\xf1\xf8\xf9])"
    rb"|(?P<mp3>\0*\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd][\x10-\xef])",
    re.DOTALL,
)
_REVERSED_BITS = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))


class DamageError(Exception):
    """Its message completes "Cannot read the clip: ..."."""


class FileBytes:
    """A file that can be sliced as bytes are, of which only the slices are read."""

    def __init__(self, file: BinaryIO, size: int | None = None) -> None:
        self.file = file
        self._size = file.seek(0, io.SEEK_END) if size is None else size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        if isinstance(self.file, io.FileIO) and stop - start < 2**30:  # which leaves its position to a decoder
            return os.pread(self.file.fileno(), max(0, stop - start), start)
        self.file.seek(start)
        return self.file.read(max(0, stop - start))


Data = bytes | FileBytes


class Stream(NamedTuple):
    start: int
    end: int
    is_sized: bool = True  # its header gives its true length


class OggPage(NamedTuple):
    flags: int
    position: int
    serial: int
    number: int
    sizes: bytes  # of its segments
    body: bytes


def ogg_pages(data: bytes) -> Iterator[OggPage]:
    """Give the pages of a file that holds nothing else."""
    at = 0
    while at < len(data):
        if not data.startswith(b"OggS\0", at) or at + 27 > len(data):
            raise DamageError("it is damaged or cut short")
        flags, position, serial, number = struct.unpack_from("<BqII", data, at + 5)
        body = at + 27 + data[at + 26]
        end = at + _page_size(data, at)
        yield OggPage(flags, position, serial, number, data[at + 27 : body], data[body:end])
        at = end


def kind_of(data: Data) -> str | None:
    """Name the kind of audio, or give None if it starts as no audio does."""
    return _kind_and_start(data)[0]


def streams_in(data: Data, *, verify: bool = False) -> list[Stream]:
    """List the streams, of which there is one unless files were joined. `verify` also checks the sums of Ogg pages."""
    kind, start = _kind_and_start(data)
    try:
        if kind == "ogg":
            return _ogg_streams(data[:], start) if verify else _ogg(data, start)
        if kind in _SPLITTERS:
            return _SPLITTERS[kind](data, start)
        end = start + _STATED_ENDS[kind](data) if kind in _STATED_ENDS else 0
        if end > len(data) + _HEADER_SLACK_BYTES:
            raise DamageError(CUT_SHORT)
        if start < end < len(data) and kind_of(data[end : end + HEAD_BYTES]) == kind:  # which may be several again
            return [Stream(0, end), Stream(end, len(data))]
    except (struct.error, IndexError):
        raise DamageError(CUT_SHORT) from None
    return [Stream(0, len(data))]


def is_one_stream(data: Data) -> bool:
    """Tell whether it holds just the audio that its header says."""
    head = data[:44]
    if head[:4] == b"RIFF" and head[36:] == b"data" + (len(data) - 44).to_bytes(8, "little", signed=True)[:4]:
        return True  # the usual WAV, at a tenth of the cost
    try:
        return streams_in(data) == [Stream(0, len(data))]
    except DamageError:
        return False


def _kind_and_start(data: Data) -> tuple[str | None, int]:
    start = 0
    while (head := data[start : start + HEAD_BYTES]).startswith(b"ID3") and len(head) > 10:
        start += 10 + sum((byte & 0x7F) << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True))
    found = _MAGIC.match(head)
    if found:
        return found.lastgroup, start
    return ("mp3" if start else None), start


def _is_streamed(size: int) -> bool:
    return size > 2**32 - _STREAMED_SIZE_SLACK or abs(size - 2**31) < _STREAMED_SIZE_SLACK


def _wav(data: Data, start: int) -> list[Stream]:
    streams: list[Stream] = []
    while True:
        head = data[start : start + 36]
        at = start + 12
        chunk = struct.Struct(">4sI" if head.startswith(b"RIFX") else "<4sI")
        name, size = chunk.unpack(data[at : at + 8])
        while name != b"data":
            at += 8 + size + size % 2
            if at + 8 > len(data):  # its chunks are not laid out by the rules, which the decoders may know how to take
                return [*streams, Stream(start, len(data))]
            name, size = chunk.unpack(data[at : at + 8])
        riff_end = start + 8 + chunk.unpack_from(head)[1]
        if head[12:16] == b"ds64":
            (size,) = struct.unpack_from("<Q", head, 28)
            riff_end = len(data)
        end = at + 8 + size
        # Some writers put the size of the whole file there.
        if end > len(data) + 1 and not (_is_streamed(size) or len(data) - start - size in (0, 8)):
            raise DamageError(CUT_SHORT)
        if end >= len(data):
            return [*streams, Stream(start, len(data))]
        if joined := re.match(rb"\0?(RIFF....WAVE)", data[riff_end : riff_end + 13], re.DOTALL):
            streams.append(Stream(start, riff_end))
            start = riff_end + joined.start(1)
            continue
        # A writer that could not seek back states no audio, or only its first block.
        rest = data[end + size % 2 : end + HEAD_BYTES]
        is_tag = rest.startswith((b"ID3", b"TAG", b"APETAGEX")) or (
            re.match(rb"[\w ]{4}....", rest, re.DOTALL) and chunk.unpack_from(rest)[1] <= len(data) - end
        )
        is_padding = size and (riff_end > end + 1 or len(data) - end < HEAD_BYTES or not data[end:].strip(b"\0"))
        return [*streams, Stream(start, len(data), bool(is_tag or is_padding))]


def _flac(data: Data, start: int) -> list[Stream]:
    def is_sized(at: int) -> bool:
        return bool(struct.unpack(">Q", data[at + 18 : at + 26])[0] % 2**36)

    block, largest, info = struct.unpack(">H3x3sQ", data[start + 10 : start + 26])
    blocks = -(-(info % 2**36) // max(1, block))
    largest = int.from_bytes(largest, "big")
    first_frame = start + 4
    flags = 0
    while flags < 0x80:
        flags, size = divmod(struct.unpack(">I", data[first_frame : first_frame + 4])[0], 2**24)
        first_frame += 4 + size
    if 0 < blocks <= 0x10FFFF and len(data) - first_frame <= blocks * largest:
        # A frame's header codes its number as UTF-8 does.
        number = chr(blocks - 1).encode(errors="surrogatepass")
        tail = data[-largest - MAX_TAG_BYTES :]
        at = len(tail)
        while (at := tail.rfind(b"\xff\xf8", 0, at)) >= 0:
            if tail.startswith(number, at + 4):
                return [Stream(0, len(data))]
    starts = [found.start() for found in re.finditer(rb"fLaC[\0\x80]\0\0\x22", data[:]) if found.start() >= first_frame]
    edges = pairwise([0, *starts, len(data)])
    return [Stream(at, end, is_sized(at or start)) for at, end in edges]


def _mp3(data: Data, start: int) -> list[Stream]:
    """Only a Xing or VBRI header, in the first frame, gives the length."""
    head = data[start : start + HEAD_BYTES]
    frame = head.lstrip(b"\0")
    xing = re.match(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\3\7\x0b\x0f]....(....)|\xff.{35}VBRI.{6}(....)", frame, re.S)
    stated = int.from_bytes(xing[1] or xing[2], "big") if xing else 0
    if stated > 1.01 * len(data):  # encoders differ in whether they count the tags
        raise DamageError(CUT_SHORT)
    rest = data[start + stated : start + stated + HEAD_BYTES].strip(b"\0")
    return [Stream(0, len(data), stated > 0 and (len(rest) < MAX_TAG_BYTES or rest.startswith(b"APETAGEX")))]


def _ogg(data: Data, start: int) -> list[Stream]:
    is_searched = isinstance(data, bytes) or len(data) <= SEARCHED_OGG_BYTES
    tail = data[:] if is_searched else data[-MAX_OGG_PAGE_BYTES:]
    last = tail[tail.rfind(b"OggS") :]
    is_own_page = len(last) > 27 and last[14:18] == data[start + 14 : start + 18] and _page_size(last, 0) == len(last)
    if is_own_page and tail.find(b"OggS\0\2", start + 1) < 0:
        return [Stream(0, len(data))]
    return _ogg_streams(data[:], start)


def _ogg_streams(data: bytes, at: int) -> list[Stream]:
    """A live stream has no end mark, so a last page that is whole is enough."""
    starts = [0]
    flags = 2
    while at < len(data):
        if not data.startswith(b"OggS", at):
            if flags & 4 and (at := data.find(b"OggS\0\2", at)) >= 0:  # a tag lay between two streams
                continue
            if flags & 4:
                break
            raise DamageError("it is damaged or cut short")
        page = data[at : at + _page_size(data, at)]
        if _ogg_sum(page) != page[22:26]:
            raise DamageError(CUT_SHORT if at + len(page) == len(data) else "it is damaged")
        if page[5] & 2 and not flags & 2:
            starts.append(at)
        at = at + len(page)
        flags = page[5]
    return [Stream(*edges) for edges in pairwise([*starts, len(data)])]


def _page_size(data: bytes, at: int) -> int:
    return 27 + data[at + 26] + sum(data[at + 27 : at + 27 + data[at + 26]])


def _ogg_sum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's, with the bits in the other order and no inversion."""
    value = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 2**32 - 1) ^ (2**32 - 1)
    return value.to_bytes(4, "big").translate(_REVERSED_BITS)


def _size_at(data: Data, at: int, layout: str) -> int:
    """Read a size. It is zero if the writer put it there because it did not know."""
    size: int = struct.unpack_from(layout, data[at : at + 8])[0]
    return 0 if _is_streamed(size) else size


def _sphere_end(data: Data) -> int:
    head = data[:HEAD_BYTES].partition(b"end_head")[0]
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -(?:i|s\d) (\d{1,18})\b", head)}
    size = head[8:16].strip()
    if b"embedded" in head or not size.isdigit():  # compressed: decoding counts its samples
        return 0
    one_channel = fields.get(b"sample_count", 0) * fields.get(b"sample_n_bytes", 1)
    counts_all_channels = int(size) + one_channel == len(data)  # as some of the LDC's do
    return int(size) + one_channel * (1 if counts_all_channels else fields.get(b"channel_count", 1))


def _mp4_end(data: Data) -> int:
    at = 0
    while box := re.match(rb"(....)[a-z]{4}(.{8})?", data[at : at + 16], re.DOTALL):
        size = int.from_bytes(box[2] or b"" if box[1] == b"\0\0\0\1" else box[1], "big")
        if size < 8 or (at and box[0][4:8] == b"ftyp"):  # it runs to the end of the file, or starts another
            break
        at += size
    return at


def _matroska_end(data: Data) -> int:
    head = data[:HEAD_BYTES]
    at = head.find(b"\x18\x53\x80\x67") + 4  # the size of its segment, in as many bytes as it has leading zeros
    width = 9 - head[at].bit_length()
    size = int.from_bytes(head[at : at + width], "big") % 2 ** (7 * width)
    return 0 if size == 2 ** (7 * width) - 1 else at + width + size


def _caf_end(data: Data) -> int:
    at = 8
    while at + 12 <= len(data) and (size := struct.unpack(">4xq", data[at : at + 12])[0]) >= 0:
        at += 12 + size
    return at


_SPLITTERS: dict[str, Callable[[Data, int], list[Stream]]] = {"wav": _wav, "flac": _flac, "mp3": _mp3}
_STATED_ENDS: dict[str, Callable[[Data], int]] = {
    "aiff": lambda data: 8 + _size_at(data, 4, ">I"),
    "au": lambda data: _size_at(data, 4, ">I") + _size_at(data, 8, ">I"),
    "w64": lambda data: _size_at(data, 16, "<Q"),
    "sph": _sphere_end,
    "m4a": _mp4_end,
    "webm": _matroska_end,
    "caf": _caf_end,
}
