"""The base class of every backend."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray

from audiobench.backends.batch import Batch, Example, collate
from audiobench.backends.job import Job
from audiobench.backends.processes import from_data_loader
from audiobench.backends.threads import from_threads
from audiobench.backends.worker_plan import Encoded, WorkerPlan
from audiobench.backends.workers import Batches
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.result.answer import Traits
from audiobench.result.timings import ReadAhead

STAGE_LAPS = 3
FIRST_SIGHT_RATIO = 1.5  # of a stage's first lap over its later ones. A shared core's speed varies by up to a third

Charge = Callable[[str], None]  # books the time since the last call to the stage that it is given


def uncharged(stage: str) -> None:
    """Charge nothing. This serves all batches but those whose stages are being timed."""


class Backend:
    """A way to turn planned clips into batches.

    A subclass needs only `preprocess`, and then runs in a DataLoader's workers or in threads, as `backend.pool` says.
    One that has workers of its own, as DALI has, overrides `batches` and `stage_ms` instead.
    """

    reader = "soundfile"  # what it reads with, for the report
    features_on = "cpu"  # or "cuda"
    traits = Traits()
    notes: Sequence[str] = ()  # to be said beside the verdict
    takes_collate = True
    features_on_device = False  # it computes them on the GPU, where there is one
    has_cpu_form = True  # with no GPU, it is still a loader that one would use
    takes_features = False  # clips that are stored features, and not audio
    reuses_memory = False  # from one batch to the next, for the files that it reads too
    pipelines: Iterable[Any] = ()  # the DALI pipelines that are running, for the placement check

    def __init__(self, job: Job) -> None:
        if job.collate and not self.takes_collate:
            raise InputError(
                f"backend={job.backend.label} pads its own batches, and cannot take loader.collate. Use backend=torch."
            )
        if job.catalog.features and not self.takes_features:
            raise InputError(f"backend={job.backend.name} does not read stored features. Use a torch backend.")
        self.job = job
        self.read_ahead = ReadAhead(job.workers, job.workers * job.prefetch)
        self.plans = max(1, job.workers)  # how many it works through side by side

    def preprocess(self, clip: Clip, encoded: bytes | None, done: Charge) -> tuple[torch.Tensor, float]:
        """Put one clip through `self.job.pipeline`, and give its float32 `[F, T]` features, and its seconds of audio.

        Call `done` with each stage's name as that stage ends.
        """
        raise NotImplementedError(f"{type(self).__name__} must define preprocess(clip, encoded, done).")

    def decode(self, clip: Clip, encoded: bytes | None) -> tuple[NDArray[Any], int]:
        """Give the clip's float32 samples, as [frames, channels], and their rate.

        A segment is cut out of its recording.
        """
        return audio.decode(clip, encoded)

    def preprocessor(self, rng: torch.Generator) -> Callable[..., Batch]:
        """Give one worker's function from a batch's encoded clips, and perhaps a `Charge`, to the batch."""
        own = self.job.collate.build() if self.job.collate else None

        def make(clips: Sequence[Encoded], done: Charge = uncharged) -> Batch:
            examples = [Example(clip.id, *self.preprocess(clip, data, done), clip.text) for clip, data in clips]
            batch = collate(examples, own, multiple=self.job.pipeline.pad_multiple)
            done("collate")
            return batch

        return make

    def prepare(self, plans: Callable[[], Sequence[WorkerPlan]]) -> None:
        """Do now what `batches` would do only the first time that it met these clips, so that it is not timed."""

    def batches(self, plans: Sequence[WorkerPlan], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        """Give the planned batches once, or round and round. Closing the generator stops its workers."""
        has_threads = self.job.backend.pool == "thread" and self.job.workers
        dataset = Batches(plans, self.preprocessor, seed, endless)
        return from_threads(dataset, self.job) if has_threads else from_data_loader(dataset, self.job)

    def resume(self, plans: Sequence[WorkerPlan], seed: int, delivered: int) -> Generator[Batch, None, None]:
        """Give what `batches` gives after its first `delivered`. Other workers than ours must make those again."""
        if type(self).batches is Backend.batches:
            plans = WorkerPlan.after(plans, delivered)
            delivered = 0
        with closing(self.batches(plans, seed, endless=False)) as batches:
            yield from islice(batches, delivered, None)

    def stop_idle_workers(self) -> None:
        """Stop the workers that it keeps between epochs, if it keeps any."""

    def to_device(self, batch: Batch, done: Charge = uncharged) -> Batch:
        """Do what is left to do in the training thread: the copy, and any stages that run after it."""
        if self.job.device.type == "cuda":
            batch = batch.with_tensors(lambda tensor: tensor.to(self.job.device, non_blocking=True))
            done("copy")
        return batch

    def stage_ms(self, batches: Sequence[Sequence[Clip]]) -> tuple[dict[str, float], float]:
        """Time each stage for a batch, on one worker. Also give how much of that a repeated clip is spared."""
        preprocess = self.preprocessor(torch.Generator())
        threads = torch.get_num_threads()
        warming = batches[:1]
        batches = batches[1:] or batches
        torch.set_num_threads(1)  # as in a worker
        try:
            self._lap(preprocess, WorkerPlan.of(warming))
            first, *again = (self._lap(preprocess, WorkerPlan.of(batches)) for _ in range(STAGE_LAPS))
        finally:
            torch.set_num_threads(threads)
        # The fastest lap is the least disturbed. But training meets each clip for the first time, as the first lap did.
        fastest = {name: min(lap[name] for lap in (first, *again)) for name in first}
        costly = {name: ms for name, ms in first.items() if ms > FIRST_SIGHT_RATIO * max(lap[name] for lap in again)}
        if self.reuses_memory:  # these are slow at first only for the fresh pages that a worker takes once
            costly.pop("read", None)
            if not self.job.collate:
                costly.pop("collate", None)
        else:
            fastest["read"] = first["read"]
        spared_ms = sum(ms - fastest[name] for name, ms in costly.items())
        return {name: ms / len(batches) for name, ms in (fastest | costly).items()}, spared_ms / len(batches)

    def _lap(self, preprocess: Callable[..., Batch], plan: WorkerPlan) -> dict[str, float]:
        totals_ms: dict[str, float] = defaultdict(float)
        on_gpu = self.job.device.type == "cuda"
        last = time.perf_counter()

        def charge(name: str, *, waiting_for_gpu: bool = False) -> None:
            nonlocal last
            if waiting_for_gpu:
                torch.cuda.synchronize(self.job.device)
            now = time.perf_counter()
            totals_ms[name] += (now - last) * 1e3
            last = now

        for clips in plan.read(endless=False):
            charge("read")
            batch = preprocess(clips, charge)
            if on_gpu and self.job.pin_memory:
                batch = batch.pin_memory()
            self.to_device(batch, partial(charge, waiting_for_gpu=on_gpu))
        return totals_ms
