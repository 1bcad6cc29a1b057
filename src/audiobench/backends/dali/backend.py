"""`backend=dali` and `backend=dali_cpu`."""

import io
import math
import re
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
import torch
from torch.utils.dlpack import from_dlpack

from audiobench.backends.base import Backend, Charge, uncharged
from audiobench.backends.batch import Batch
from audiobench.backends.dali.decodable import Vetting, dali_decodes
from audiobench.backends.dali.external import Feeder, Inputs
from audiobench.backends.dali.graph import Graph, Outputs, define, features_device
from audiobench.backends.dali.readers import EXTERNAL, NEMO, reader_name, reader_notes
from audiobench.backends.dali.requirements import require_gpu_support
from audiobench.backends.dali.stage_times import stage_costs, time_beginnings
from audiobench.backends.dali.watch import ReaderWatch
from audiobench.backends.job import Job
from audiobench.backends.threads import in_threads
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip, Clips
from audiobench.corpus.decoding import spans
from audiobench.corpus.storage import paths
from audiobench.debug import log
from audiobench.errors import InputError, SetupWarning, WorkerError, redact
from audiobench.host.compatibility import dali_warnings
from audiobench.pipeline.pipeline import AUDIO_STAGES
from audiobench.pipeline.stages.acoustic import MixNoise
from audiobench.pipeline.stages.audio import Speed
from audiobench.result.answer import Traits
from audiobench.result.timings import ReadAhead

MAX_GRAPH_CLIPS = 2**16  # a reader takes its whole list before it starts, so a long epoch is several graphs in turn
MAX_REMOTE_GRAPH_CLIPS = 2**12  # for a native reader, since vetting each takes a request
SAMPLE_CLIPS = 2048  # that are vetted before the reader is chosen
REMOTE_SAMPLE_CLIPS = 64
TIMED_BATCHES = 12  # on which stages are timed
TIMED_CLIPS = 3  # in each of those, on the CPU
STATED_SLACK_SECONDS = 0.02  # by which a manifest may round a duration
READER_QUEUE_BATCHES = 2  # each reader keeps a queue of its own, ahead of the pipeline's


class DaliBackend(Backend):
    takes_collate = False
    features_on_device = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.workers < 1:
            raise InputError(f"backend={job.backend.name} needs loader.workers of 1 or more: they are its CPU threads.")
        for stage in job.pipeline.stages[len(AUDIO_STAGES) :]:
            if not isinstance(stage, Speed):
                stage.require_dali_form()
        if job.device.type == "cuda":
            require_gpu_support(job)
        for message in dali_warnings(on_gpu=job.device.type == "cuda"):
            warnings.warn(message, SetupWarning, stacklevel=1)
        self._vetting = Vetting(seeks=reader_name(job) == NEMO)
        self._feeder = Feeder()
        clips = job.catalog.clips
        most = REMOTE_SAMPLE_CLIPS if job.catalog.is_remote else SAMPLE_CLIPS
        sample = clips.take([*clips.kinds(), *range(0, len(clips), math.ceil(len(clips) / most))])
        self.reader = reader_name(self._job_for(sample))
        self.features_on = features_device(job)
        self.plans = 1
        where = "GPU" if self.features_on == "cuda" else "CPU"
        has_features = len(job.pipeline.stages) > len(AUDIO_STAGES)
        work = f"computed the features on the {where}" if has_features else "gave waveforms, and computed no features"
        log.debug("DALI reads with %s; going by the layout alone, it would with %s", self.reader, reader_name(job))
        self._notes = [f"DALI {work}.", *reader_notes(job, self.reader)]
        if job.pipeline.find(MixNoise):
            self._notes.append("DALI has no reader for mix_noise, so Python reads the noise, one clip at a time.")
        self.traits = Traits(
            native_threads=True,
            serial_reader=self.reader != EXTERNAL and job.catalog.is_remote,
            one_reader=self.reader != NEMO and (self.reader != EXTERNAL or job.catalog.layout != "local"),
            stage_note="DALI cannot time one stage, so a cost is the difference between graphs with and without it. "
            "Stages that noise does not let it tell apart have one cost in all.",
            features_on_gpu="backend=dali",
            tuned_stages="backend=torch_fast",
        )
        # Settled once, so that every graph of the job reads in the way that the report names.
        self.job = _with_feeder(job) if self.reader == EXTERNAL else job
        self.pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
        # Cutting a segment out means decoding it, which one thread could not do for them all.
        self._readers = job.workers if self.reader == EXTERNAL and job.catalog.layout == "local" else 1
        # DALI's threads share each batch, so only readers can make batches come together.
        self.read_ahead = ReadAhead(self._readers, job.prefetch + self._readers * READER_QUEUE_BATCHES)

    def batches(self, plans: Sequence[WorkerPlan], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        for start, part in self._parts(*plans):
            yield from self._run_graph(part, seed + start, endless)

    def resume(self, plans: Sequence[WorkerPlan], seed: int, delivered: int) -> Generator[Batch, None, None]:
        """A graph's operators draw in sequence, so the one that was running starts again."""
        for start, part in self._parts(*plans):
            if start + len(part.batches) > delivered:
                with closing(self._run_graph(part, seed + start, False)) as batches:
                    yield from islice(batches, max(0, delivered - start), None)

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        if not (clip := self._feeder.undecodable):
            return self._notes
        fed = "such clips" if self.reader == EXTERNAL else "such clips, in the parts of an epoch that hold any,"
        return [
            *self._notes,
            f"DALI's decoder cannot read {redact(paths.readable(clip.source.location))}, so audiobench decoded {fed} "
            "and fed their samples in. That counts as reading, and its speed is not DALI's.",
        ]

    def prepare(self, plans: Callable[[], Sequence[WorkerPlan]]) -> None:
        if self.reader != EXTERNAL:
            for _, part in islice(self._parts(*plans()), 1):
                self._job_for(part.clips)

    def _parts(self, plan: WorkerPlan) -> Iterator[tuple[int, WorkerPlan]]:
        """Give a plan for each graph, with the number of its first batch."""
        is_costly = self.job.catalog.is_remote and self.reader != EXTERNAL
        most_clips = MAX_REMOTE_GRAPH_CLIPS if is_costly else MAX_GRAPH_CLIPS
        step = math.ceil(len(plan.batches) * most_clips / len(plan.clips))
        return ((start, plan.part(plan.batches[start : start + step])) for start in range(0, len(plan.batches), step))

    def _job_for(self, clips: Clips) -> Job:
        """Give the job with the feeder in place of a native reader, if that would misread one of `clips`."""
        if reader_name(self.job) == EXTERNAL or not (unfit := self._vetting.first_unfit(clips)):
            return self.job
        if self.job.backend.reader == "native":
            audio.decode(unfit, audio.read(unfit))  # if it is a bad clip, this says so
            raise InputError(
                f"DALI's own decoder cannot read {unfit.source.location}. backend.reader=auto decodes it first."
            )
        self._feeder.undecodable = self._feeder.undecodable or unfit
        return _with_feeder(self.job)

    def _run_graph(self, plan: WorkerPlan, seed: int, endless: bool) -> Generator[Batch, None, None]:
        steps = math.inf if endless else len(plan.batches)
        job = replace(self._job_for(plan.clips), prefetch=int(min(self.job.prefetch, steps)))
        is_fed = reader_name(job) == EXTERNAL
        texts = dict[int, str | None]()
        threads = job.workers // self._readers
        parts = [self._feeder.inputs(part, texts, threads, endless=endless) for part in plan.dealt(self._readers)]
        # The threads start only if the graph asks.
        with closing(in_threads(parts, READER_QUEUE_BATCHES, job.timeout_seconds)) as inputs:
            sums = self._vetting.has_floats and not is_fed
            graph = _build(job, plan, inputs, seed, sums=sums)
            self.pipelines.add(graph.pipeline)
            clips = graph.source.clips
            delivered = np.zeros(len(clips), bool)
            watch = None if is_fed else ReaderWatch(graph.pipeline, job.timeout_seconds)
            try:
                graph.pipeline.schedule_run()  # the first call fills the whole queue
                for number, planned in enumerate(cycle(plan.batches) if endless else plan.batches):
                    try:
                        shared = watch.call(graph.pipeline.share_outputs) if watch else graph.pipeline.share_outputs()
                        outputs = Outputs.of(shared, has_sums=sums)
                    except WorkerError:
                        raise
                    except RuntimeError as error:
                        _raise_our_own(error)
                        _name_bad_clip(self._suspects(plan, number, clips, delivered, is_fed))
                        _name_lost_file(clips, error)
                        _blame_s3(job, error)
                        raise
                    graph.pipeline.release_outputs()
                    # Scheduled now, as DALI's own iterator does: run() would leave a slot idle during the step.
                    if number + job.prefetch < steps:
                        graph.pipeline.schedule_run()
                    valid = len(outputs.tags) if is_fed else len(planned)
                    positions = [graph.source.position_of(np.asarray(outputs.tags[row])) for row in range(valid)]
                    delivered[positions] = True
                    own = [clips[position] for position in positions]
                    if sums and not np.isfinite(outputs.sums.as_array()).all():
                        _name_bad_clip(own)
                    batch = self._to_batch(outputs, own)
                    if not is_fed:
                        _name_bad_clip(self._changed(own, outputs.sizes.as_array().tolist(), batch))
                    yield replace(batch, texts=[texts[position] for position in positions]) if texts else batch
            finally:
                if watch:
                    watch.close()
                del graph  # stops its threads, even if a traceback keeps this frame

    def to_device(self, batch: Batch, done: Charge = uncharged) -> Batch:
        return batch  # the graph has copied it

    def stage_ms(self, batches: Sequence[Sequence[Clip]]) -> tuple[dict[str, float], float]:
        # On the CPU it works clip by clip, and the smaller a batch, the less a core's speed changes during it.
        clips = [clip for batch in batches for clip in batch]
        whole = fmean(map(len, batches))
        size = round(whole) if self.features_on == "cuda" else min(round(whole), TIMED_CLIPS)
        drawn = cycle(clips)
        plan = WorkerPlan.of([list(islice(drawn, size)) for _ in range(TIMED_BATCHES)])
        job = replace(self._job_for(plan.clips), workers=1, prefetch=1)
        with TemporaryDirectory() as scratch:
            names = list(define(job, plan, iter(()), Path(scratch), 0).nodes)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The external source node")  # a beginning leaves inputs unused
                inputs = (Feeder().inputs(plan, {}, 1, endless=True) for _ in names)
                pipelines = [_build(job, plan, own, 0, name).pipeline for name, own in zip(names, inputs, strict=True)]
            decodes_ahead = reader_name(job) == NEMO and job.device.type == "cpu"
            times_ms = time_beginnings(pipelines, TIMED_BATCHES, decodes_ahead=decodes_ahead)
        except RuntimeError as error:
            _raise_our_own(error)
            _name_bad_clip(plan.clips)
            raise
        costs, groups = stage_costs(names, times_ms * whole / size)
        self.traits = replace(self.traits, merged_stages=tuple(groups))
        return costs, 0.0

    def _changed(self, clips: list[Clip], sizes: list[int], batch: Batch) -> Iterator[Clip]:
        """DALI decodes what is left of a WAV that was cut short, and says nothing. Its NeMo reader gives no size."""
        for clip, size, seconds in zip(clips, sizes, batch.seconds, strict=False):
            if self.reader == NEMO:
                is_short = seconds < self.job.pipeline.kept_seconds(clip.seconds) - STATED_SLACK_SECONDS
                if is_short and self._vetting.has_changed(clip, paths.size_of(clip.source.path)):
                    yield clip
            elif self._vetting.has_changed(clip, size):
                yield clip

    def _suspects(
        self, plan: WorkerPlan, number: int, clips: Sequence[Clip], delivered: Any, is_fed: bool
    ) -> Iterator[Clip]:
        """List the clips that the pipeline may have had in hand when batch `number` failed."""
        near = plan.batches[: number + self.read_ahead.capacity + 1]
        if is_fed:
            positions: Iterable[int] = (position for batch in near for position in batch)
        else:
            positions = range(min(len(clips), plan.window + sum(map(len, near))))
        return (clips[position] for position in positions if not delivered[position])

    def _to_batch(self, outputs: Outputs, clips: list[Clip]) -> Batch:
        pipeline = self.job.pipeline
        sample_counts = outputs.samples.as_array()[: len(clips)]
        if not sample_counts.all() or sample_counts.max() > spans.MAX_CLIP_SECONDS * pipeline.rate_hz:
            _name_bad_clip(clips)
        seconds = sample_counts / pipeline.rate_hz
        pairs = zip(clips, seconds.tolist(), strict=True)
        _name_bad_clip(clip for clip, length in pairs if audio.is_far_too_short(clip, length * clip.speed))
        for retiming in outputs.retimings:
            seconds = seconds * retiming.as_array()[: len(clips)]
        features = from_dlpack(outputs.features.as_tensor())[: len(clips)]
        return Batch(
            ids=[clip.id for clip in clips],
            features=features if features.ndim == 3 else features[:, None],
            lengths=torch.tensor(outputs.frames.as_array()[: len(clips)], dtype=torch.int64),
            seconds=list(map(pipeline.kept_seconds, seconds.tolist())),
            texts=[clip.text for clip in clips],
        )


def _build(
    job: Job, plan: WorkerPlan, inputs: Iterator[Inputs], seed: int, until: str | None = None, *, sums: bool = False
) -> Graph:
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        graph = define(job, plan, inputs, Path(scratch), seed, until, sums=sums)
        try:
            graph.pipeline.build()
        except RuntimeError as error:
            _name_lost_file(plan.clips, error)
            _blame_s3(job, error)
            raise
    return graph


def _name_lost_file(clips: Clips, error: RuntimeError) -> None:
    """Raise InputError for one that has been deleted or cut short since the corpus was listed."""
    if re.search("reader|decoder", str(error), re.IGNORECASE):
        for clip in clips.recordings():
            if not paths.is_remote(clip.source.path):
                audio.header(clip, None)


def _name_bad_clip(suspects: Iterable[Clip]) -> None:
    """DALI seldom says which file it failed on. Raise InputError for the first suspect that is at fault."""
    ordered = sorted(suspects, key=lambda clip: (clip.source.path, getattr(clip.source, "row", 0)))
    for clip, encoded in audio.read_many(ordered):
        audio.decode(clip, encoded)
        if audio.header(clip, encoded).container != "OGG":
            continue
        if encoded is None:
            encoded = audio.read_recording(clip)
        if dali_decodes(encoded) and _is_uneven(encoded):
            raise InputError(
                f"DALI cannot decode {clip.source.location}, whose time stamps are uneven. Use backend=torch, or "
                "rewrite the corpus with audiobench pack pack.format=flac."
            ) from None


def _raise_our_own(error: RuntimeError) -> None:
    """DALI keeps only the text of an error that a Python operator raised."""
    if found := re.search(r"PythonFunction error: InputError: (.*)", str(error)):
        raise InputError(found[1]) from None


def _is_uneven(ogg: bytes) -> bool:
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(io.BytesIO(ogg)) as sound:
        return bool(len(sound.read(dtype="int16")) != sound.frames)
    return True


def _blame_s3(job: Job, error: RuntimeError) -> None:
    if reader_name(job) != EXTERNAL and job.catalog.is_remote:
        cause = " ".join(str(error).rpartition("encountered:")[2].partition("Current pipeline object")[0].split())
        raise InputError(f"DALI's S3 client failed: {cause}\nbackend.reader=external reads through s3fs.") from None


def _with_feeder(job: Job) -> Job:
    return replace(job, backend=job.backend.model_copy(update={"reader": "external"}))
