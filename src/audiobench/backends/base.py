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
    """The `Charge` of all batches but those whose stages are being timed."""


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
        """One clip through the stages of `self.job.pipeline`: its float32 `[F, T]` features, and its seconds of audio.

        Call `done` with each stage's name as that stage ends.
        """
        raise NotImplementedError(f"{type(self).__name__} must define preprocess(clip, encoded, done).")

    def decode(self, clip: Clip, encoded: bytes | None) -> tuple[NDArray[Any], int]:
        """The clip's float32 samples, as [frames, channels], and their rate. A segment is cut out of its recording."""
        return audio.decode(clip, encoded)

    def preprocessor(self, rng: torch.Generator) -> Callable[..., Batch]:
        """One worker's function from a batch's encoded clips, and perhaps a `Charge`, to the batch."""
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
        """The planned batches once, or round and round. Closing the generator stops its workers."""
        has_threads = self.job.backend.pool == "thread" and self.job.workers
        dataset = Batches(plans, self.preprocessor, seed, endless)
        return (from_threads if has_threads else from_data_loader)(dataset, self.job)

    def resume(self, plans: Sequence[WorkerPlan], seed: int, delivered: int) -> Generator[Batch, None, None]:
        """What `batches` gives once after its first `delivered`. Other workers than ours must make those again."""
        is_ours = type(self).batches is Backend.batches
        with closing(
            self.batches(WorkerPlan.after(plans, delivered) if is_ours else plans, seed, endless=False)
        ) as rest:
            yield from islice(rest, 0 if is_ours else delivered, None)

    def stop_idle_workers(self) -> None:
        """Those that it keeps between epochs, if it keeps any."""

    def to_device(self, batch: Batch, done: Charge = uncharged) -> Batch:
        """What is left to do in the training thread: the copy, and any stages that run after it."""
        if self.job.device.type == "cuda":
            batch = batch.with_tensors(lambda tensor: tensor.to(self.job.device, non_blocking=True))
            done("copy")
        return batch

    def stage_ms(self, batches: Sequence[Sequence[Clip]]) -> tuple[dict[str, float], float]:
        """Each stage's mean time per batch, on one worker; and the part of their sum that a repeated clip is spared."""
        preprocess, threads = self.preprocessor(torch.Generator()), torch.get_num_threads()
        warming, batches = batches[:1], batches[1:] or batches
        torch.set_num_threads(1)  # as in a worker
        try:
            self._lap(preprocess, WorkerPlan.of(warming))
            first, *again = (self._lap(preprocess, WorkerPlan.of(batches)) for _ in range(STAGE_LAPS))
        finally:
            torch.set_num_threads(threads)
        # The fastest lap is the least disturbed. But training meets each clip for the first time, as the first lap did.
        fastest = {name: min(lap[name] for lap in (first, *again)) for name in first}
        fastest |= {} if self.reuses_memory else {"read": first["read"]}
        costly = {name: ms for name, ms in first.items() if ms > FIRST_SIGHT_RATIO * max(lap[name] for lap in again)}
        if self.reuses_memory:  # these are slow at first only for the fresh pages that a worker takes once
            costly = {
                name: ms for name, ms in costly.items() if name != "read" and (name != "collate" or self.job.collate)
            }
        spared_ms = sum(ms - fastest[name] for name, ms in costly.items())
        return {name: ms / len(batches) for name, ms in (fastest | costly).items()}, spared_ms / len(batches)

    def _lap(self, preprocess: Callable[..., Batch], plan: WorkerPlan) -> dict[str, float]:
        totals_ms: dict[str, float] = defaultdict(float)
        on_gpu, last = self.job.device.type == "cuda", time.perf_counter()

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
            self.to_device(
                batch.pin_memory() if on_gpu and self.job.pin_memory else batch, partial(charge, waiting_for_gpu=on_gpu)
            )
        return totals_ms
