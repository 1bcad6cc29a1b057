"""`backend=dali`."""

import math
import time
import weakref
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from audiobench.backends.backend import SHUFFLE_BUFFER_CLIPS, Job
from audiobench.backends.batch import Batch
from audiobench.backends.dali.graph import Graph, define
from audiobench.backends.dali.readers import reader_name
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.result import ReadAhead

READER_QUEUE_BATCHES = 2  # its readers keep a queue of their own, ahead of the pipeline's
STAGE_LAPS = 3


class DaliBackend:
    def __init__(self, job: Job) -> None:
        if job.workers < 1:
            raise InputError("backend=dali needs loader.workers of 1 or more: they are its CPU threads.")
        for clip in job.catalog.clips:
            if clip.format == "mp3":
                raise _mp3_error(clip)
        self._job = job
        self.reader = reader_name(job.catalog)
        self.pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
        self.features_on = job.device.type
        # Its threads share each batch, so batches come one at a time however many there are.
        self.read_ahead = ReadAhead(1, job.prefetch + READER_QUEUE_BATCHES)

    def batches(self, clips: Sequence[Clip], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        size = self._job.batch_size
        graph = self._build(self._job, clips, seed, endless=endless)
        self.pipelines.add(graph.pipeline)
        delivered = np.zeros(len(clips), bool)
        try:
            graph.pipeline.schedule_run()  # the first call fills the whole queue
            for start in count(0, size) if endless else range(0, len(clips), size):
                try:
                    outputs = graph.pipeline.share_outputs()
                except RuntimeError:
                    reach = start + SHUFFLE_BUFFER_CLIPS + (self.read_ahead.capacity + 1) * size
                    _name_bad_clip(clips[index] for index in np.flatnonzero(~delivered[:reach]).tolist())
                    raise
                graph.pipeline.release_outputs()
                # Scheduled now, as DALI's own iterator does: run() would leave a slot idle during the step.
                if endless or start + self._job.prefetch * size < len(clips):
                    graph.pipeline.schedule_run()
                valid = size if endless else min(size, len(clips) - start)
                positions = [graph.source.position_of(np.asarray(outputs[3][row])) for row in range(valid)]
                delivered[positions] = True
                yield self._to_batch(outputs, [clips[position] for position in positions])
        finally:
            del graph  # stops its threads, even if a traceback keeps this frame

    def stage_ms(self, clips: Sequence[Clip]) -> dict[str, float]:
        """A graph has no clock between its operators, so this times ever longer beginnings of it."""
        job = replace(self._job, workers=1, prefetch=1, shuffle=False)
        with TemporaryDirectory() as scratch:
            names = list(define(job, self.reader, clips, Path(scratch), 0, endless=True).nodes)
        try:
            totals_ms = [self._time_graph(self._build(job, clips, 0, endless=True, until=n), clips) for n in names]
        except RuntimeError:
            _name_bad_clip(clips)
            raise
        # More stages cannot take less time, and noise only adds: each total is at most the later ones.
        totals_ms = [min(totals_ms[index:]) for index in range(len(names))]
        return dict(zip(names, np.diff(totals_ms, prepend=0).tolist(), strict=True))

    def _time_graph(self, graph: Graph, clips: Sequence[Clip]) -> float:
        batches, fastest = len(clips) // self._job.batch_size, math.inf
        graph.pipeline.run()  # returns only when the GPU has finished
        for _ in range(STAGE_LAPS):
            start = time.perf_counter()
            for _ in range(batches):
                graph.pipeline.run()
            fastest = min(fastest, time.perf_counter() - start)
        return fastest * 1e3 / batches

    def _build(self, job: Job, clips: Sequence[Clip], seed: int, *, endless: bool, until: str = "collate") -> Graph:
        with TemporaryDirectory(prefix="audiobench-") as scratch:
            graph = define(job, self.reader, clips, Path(scratch), seed, endless=endless, until=until)
            graph.pipeline.build()
        return graph

    def _to_batch(self, outputs: Any, clips: list[Clip]) -> Batch:
        padded, frames, samples, _ = outputs
        sample_counts = samples.as_array()[: len(clips)]
        if not sample_counts.all():
            _name_bad_clip(clips)
        features = from_dlpack(padded.as_tensor())[: len(clips)]
        return Batch(
            ids=[clip.id for clip in clips],
            features=features if features.ndim == 3 else features[:, None],
            lengths=torch.tensor(frames.as_array()[: len(clips)], dtype=torch.int64),
            seconds=(sample_counts / self._job.pipeline.rate_hz).tolist(),
        )


def _name_bad_clip(suspects: Iterable[Clip]) -> None:
    """DALI seldom says which file it failed on. Raise InputError for the first suspect that is at fault."""
    for clip in suspects:
        encoded = audio.read(clip)
        audio.decode(clip, encoded)
        with audio.open_audio(clip, encoded) as file:
            if file.format == "MP3":
                raise _mp3_error(clip) from None


def _mp3_error(clip: Clip) -> InputError:
    return InputError(f"DALI cannot decode MP3, such as {clip.location}. Use backend=torch, or convert to FLAC.")
