"""What clips' headers say, read side by side, without decoding the clips."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Catalog, Clip, Clips
from audiobench.corpus.storage import paths
from audiobench.errors import InputError, redact
from audiobench.result.answer import BadClip
from audiobench.result.checks import Contents, Encoding

CLIPS_PER_TASK = 64
SIZED_BYTES = 2**31

Progress = Callable[[float], object]


@dataclass(frozen=True)
class ProbedClip:
    seconds: float
    rate_hz: int
    channels: int
    codec: str
    has_text: bool


def headers(
    clips: Clips, progress: Progress = lambda share: None, *, decodes: bool = False
) -> Iterator[ProbedClip | BadClipError]:
    """Read each clip's header, and its last sample to find a file that was cut short. If it `decodes`, read all."""
    shards = (clip.source for clip in clips.take(clips.kinds()) if clip.source.in_shard)
    is_streamed = any(paths.is_remote(source.path) or source.is_sequential for source in shards)
    in_parts = (clips[at : at + CLIPS_PER_TASK] for at in range(0, len(clips), CLIPS_PER_TASK))
    tasks = clips.by_shard() if is_streamed else in_parts
    pending: deque[Future[list[ProbedClip | BadClipError]]] = deque()
    pool = ThreadPoolExecutor(paths.THREADS)
    done = 0
    try:
        while True:
            while len(pending) < 2 * paths.THREADS and (task := next(tasks, None)):
                pending.append(pool.submit(_headers, task, is_streamed, decodes))
            if not pending:
                return
            found = pending.popleft().result()
            yield from found
            done += len(found)
            progress(done / len(clips))
    finally:
        pool.shutdown(cancel_futures=True)


def without_bad_clips(catalog: Catalog, progress: Progress = lambda share: None, *, decodes: bool = False) -> Catalog:
    """It also notes what the headers said of the rest."""
    stated = catalog.clips.seconds
    actual = np.zeros(len(catalog.clips))
    bad = []
    transcripts = 0
    kinds = Counter[tuple[str, int, int]]()
    for at, header in enumerate(headers(catalog.clips, progress, decodes=decodes)):
        if isinstance(header, ProbedClip):
            actual[at] = header.seconds
            transcripts += header.has_text
            kinds[header.codec, header.rate_hz, header.channels] += 1
        else:
            bad.append(bad_clip(header))
    sound = np.flatnonzero(actual)
    if not len(sound):
        raise InputError(f"No clip can be read. The first is {bad[0].location}: {bad[0].cause}.")
    clips = catalog.clips.with_seconds(np.where(stated > 0, stated, actual)).take(sound)
    contents = Contents(
        seconds=float(actual.sum()),
        percentiles={str(share): float(np.percentile(actual[sound], share)) for share in (0, 5, 50, 95, 100)},
        encodings=[Encoding(*kind, clips=number) for kind, number in kinds.most_common()],
        transcripts=transcripts,
        overstated=int((stated[sound] > 1.05 * actual[sound] + 0.1).sum()),
    )
    return replace(catalog, clips=clips, bad=bad, contents=contents)


def with_true_sizes(catalog: Catalog) -> Clips:
    """A footer gives only the mean size of a row group's clips. So the first of them are read, up to a limit."""
    clips = catalog.clips
    if not catalog.has_row_groups:
        return clips
    sizes = clips.sizes.copy()
    sized = clips[: int(np.searchsorted(np.cumsum(sizes), SIZED_BYTES))]
    sizes[: len(sized)] = [len(encoded or b"") for _, encoded in audio.read_many(sized)]
    return clips.with_sizes(sizes)


def bad_clip(error: BadClipError) -> BadClip:
    return BadClip(error.clip.id, redact(paths.readable(error.clip.source.location)), error.cause)


def with_durations(catalog: Catalog) -> Catalog:
    """A manifest's stated duration is trusted, as trainers trust it. Other clips' headers are read."""
    seconds = catalog.clips.seconds.copy()
    unknown = np.flatnonzero(seconds == 0)
    for at, header in zip(unknown, headers(catalog.clips.take(unknown)), strict=True):
        if isinstance(header, BadClipError):
            raise header
        seconds[at] = header.seconds
    return replace(catalog, clips=catalog.clips.with_seconds(seconds))


def _headers(clips: Clips, is_streamed: bool, decodes: bool) -> list[ProbedClip | BadClipError]:
    if is_streamed:
        return [_header(clip, encoded, decodes) for clip, encoded in audio.read_many(clips)]
    return [_header(clip, None, decodes) for clip in clips]


def _header(clip: Clip, encoded: bytes | None, decodes: bool) -> ProbedClip | BadClipError:
    try:
        found = audio.header(clip, encoded)
        if decodes:
            audio.decode(clip, encoded, "quick")
    except BadClipError as error:
        return error
    if found.container.startswith(("FLAC", "MP3", "AAC")):
        codec = found.container
    elif found.container == "OGG" and found.codec != "FLAC":
        codec = found.codec.capitalize()
    else:
        codec = f"{found.container.replace('WAVEX', 'WAV')} {found.codec}"
    seconds = found.frames / found.rate_hz / clip.speed
    return ProbedClip(seconds, round(found.rate_hz), found.channels, codec, bool(clip.text))
