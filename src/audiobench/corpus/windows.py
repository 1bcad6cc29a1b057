"""`data.window_seconds` and `data.truncate_seconds`: long recordings, cut into segments."""

import math
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Catalog, Clip, Clips, segment_id
from audiobench.corpus.probe import ProbedClip, headers, with_durations
from audiobench.errors import InputError

MAX_WINDOWS = 2 * 10**7
LEAST_REST_SECONDS = 0.05  # a shorter one holds a few frames at most


def in_windows(catalog: Catalog, seconds: float) -> Catalog:
    """A clip whose length cannot be read stays as it is, to be reported or skipped as any bad one."""
    lengths = catalog.clips.seconds.copy()
    unknown = np.flatnonzero((lengths == 0) | (lengths > seconds))  # a stated length may lie past the end
    for at, header in zip(unknown.tolist(), headers(catalog.clips.take(unknown)), strict=True):
        lengths[at] = header.seconds if isinstance(header, ProbedClip) else _length_past_the_limit(header.clip)
    if (total := np.ceil(lengths / seconds).sum()) > MAX_WINDOWS:
        raise InputError(f"data.window_seconds={seconds:g} makes {total:,.0f} clips, and the limit is {MAX_WINDOWS:,}.")
    clips = Clips.of(window for clip in catalog.clips.with_seconds(lengths) for window in _windows(clip, seconds))
    if not (cut := int((lengths > seconds).sum())):
        return replace(catalog, clips=clips)
    note = f"Clips over {seconds:g} s ({cut:,} of them) were cut into windows of that length, which have no transcript."
    return replace(catalog, clips=clips, reading=replace(catalog.reading, notes=[*catalog.reading.notes, note]))


def truncated(catalog: Catalog, seconds: float, seed: int) -> Catalog:
    """Cut each longer clip to a stretch of so many seconds, from a random start. It keeps its id and its transcript."""
    dice = random.Random(seed)

    def cut(clip: Clip) -> Clip:
        if clip.seconds <= seconds:
            return clip
        offset = clip.offset_seconds + dice.uniform(0, clip.seconds - seconds) * clip.speed
        return clip._replace(offset_seconds=offset, duration_seconds=seconds * clip.speed, seconds=seconds)

    return replace(catalog, clips=Clips.of(map(cut, with_durations(catalog).clips)))


def _length_past_the_limit(clip: Clip) -> float:
    with suppress(BadClipError):
        header = None if clip.frame_rate_hz else audio.header(clip._replace(duration_seconds=1.0), None)
        if header and header.recording_frames:
            rest = (header.recording_frames - header.start) / header.rate_hz
            return min(rest, clip.duration_seconds or math.inf) / clip.speed
    return 0.0


def _windows(clip: Clip, seconds: float) -> Iterator[Clip]:
    if clip.seconds <= seconds:
        yield clip
        return
    for number in range(math.ceil((clip.seconds - LEAST_REST_SECONDS) / seconds)):
        start = number * seconds
        length = min(seconds, clip.seconds - start)
        offset = clip.offset_seconds + start * clip.speed
        duration = length * clip.speed
        yield clip._replace(
            id=segment_id(clip.id, start), offset_seconds=offset, duration_seconds=duration, seconds=length, text=""
        )
