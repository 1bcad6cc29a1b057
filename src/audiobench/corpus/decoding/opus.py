"""Ogg Opus through the system's libopus, which is about twice as fast as the one in soundfile's wheel.

It takes only a sound file of one stream, and gives libsndfile's samples to within rounding.
"""

import ctypes
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiobench.compiling import compiled
from audiobench.corpus.decoding.containers import DamageError, Stream, ogg_pages, streams_in
from audiobench.host.libraries import system_library

RATES_HZ = (8000, 12_000, 16_000, 24_000, 48_000)  # libsndfile takes the first that reaches the recording's own
CLOCK_HZ = 48_000  # of the pre-skip, and of each page's position
MAX_PACKET_SECONDS = 0.12
MAX_SECONDS_PER_BYTE = MAX_PACKET_SECONDS / 2  # so that a header cannot ask for more memory than its file could fill
LAST_PAGE = 4
FULL_SEGMENT = 255
_HEAD = struct.Struct("<8sBBHIhB")  # OpusHead, version, channels, pre-skip, rate, gain, mapping


class Opus(NamedTuple):
    rate_hz: int
    channels: int
    skipped: int  # frames, at the start
    frames: int
    packets: bytes  # end to end
    packet_ends: NDArray[np.int64]
    page_ends: NDArray[np.int64]  # as counts of packets
    positions: NDArray[np.int64]  # that the pages state


@cache
def library() -> Any:
    """Load libopus, or give None if the system has none."""
    if not (opus := system_library("opus")):
        return None
    address = ctypes.c_size_t
    number = ctypes.c_int32
    opus.opus_decoder_init.argtypes = [address, number, number]
    opus.opus_decode_float.argtypes = [address, address, number, address, number, number]
    opus.opus_decode_float.restype = number
    _decode_packets(opus.opus_decode_float, 0, 0, np.empty(0, np.int64), np.empty((0, 1), np.float32))  # to compile it
    return opus


def parse(data: bytes) -> Opus | None:
    """Find the packets. Give None for a file that is damaged, or in any way unusual."""
    try:
        if streams_in(data, verify=True) != [Stream(0, len(data))]:
            return None
        pages = list(ogg_pages(data))
    except DamageError:
        return None
    if len(pages) < 3 or len(pages[0].body) != _HEAD.size or not pages[-1].flags & LAST_PAGE:
        return None
    magic, version, channels, skipped, own_hz, gain, mapping = _HEAD.unpack(pages[0].body)
    rate_hz = next((usual_hz for usual_hz in RATES_HZ if usual_hz >= own_hz), CLOCK_HZ)
    ticks = CLOCK_HZ // rate_hz
    if (magic, version, gain, mapping, skipped % ticks) != (b"OpusHead", 1, 0, 0, 0) or channels not in (1, 2):
        return None
    is_in_order = all((page.serial, page.number) == (pages[0].serial, at) for at, page in enumerate(pages))
    if not (own_hz and is_in_order):
        return None
    if not pages[1].body.startswith(b"OpusTags") or pages[1].sizes[-1:] == b"\xff":
        return None
    pages = pages[2:]
    sizes = np.frombuffer(b"".join(page.sizes for page in pages), np.uint8)
    is_end = sizes != FULL_SEGMENT
    positions = np.array([page.position for page in pages], np.int64)
    frames = (int(positions[-1]) - skipped) // ticks
    if not (all(page.sizes for page in pages) and 0 < frames < MAX_SECONDS_PER_BYTE * len(data) * rate_hz):
        return None
    if not is_end[-1]:
        return None
    page_ends = is_end.cumsum()[np.cumsum([len(page.sizes) for page in pages]) - 1]
    packets = b"".join(page.body for page in pages)
    packet_ends = sizes.cumsum(dtype=np.int64)[is_end]
    return Opus(rate_hz, channels, skipped // ticks, frames, packets, packet_ends, page_ends, positions)


def decode(opus: Opus) -> NDArray[np.float32] | None:
    """Give [frames, channels]; or None unless every packet decodes, and each page ends where it says."""
    state = np.empty(library().opus_decoder_get_size(opus.channels), np.uint8)
    if library().opus_decoder_init(state.ctypes.data, opus.rate_hz, opus.channels):
        return None
    end = opus.skipped + opus.frames
    out = np.empty((end + int(MAX_PACKET_SECONDS * opus.rate_hz), opus.channels), np.float32)
    address = np.frombuffer(opus.packets, np.uint8).ctypes.data
    reached = _decode_packets(library().opus_decode_float, state.ctypes.data, address, opus.packet_ends, out)
    at_pages = reached[opus.page_ends]
    is_in_time = np.array_equal(at_pages[:-1] * (CLOCK_HZ // opus.rate_hz), opus.positions[:-1])
    return out[opus.skipped : end] if is_in_time and reached[-2] < end <= reached[-1] else None


@compiled
def _decode_packets(
    decode_float: Any, state: int, address: int, ends: NDArray[np.int64], out: NDArray[np.float32]
) -> NDArray[np.int64]:
    """Give the frames before each packet, and after the last. They are 0 from one that fails on."""
    reached = np.zeros(len(ends) + 1, np.int64)
    start = 0
    for at in range(len(ends)):
        rest = out[reached[at] :]
        size = ends[at] - start
        if not size:  # which libopus would take for a lost packet, and make up
            break
        count = decode_float(state, address + start, size, rest.ctypes.data, len(rest), 0)
        if count <= 0:
            break
        reached[at + 1] = reached[at] + count
        start = ends[at]
    return reached
