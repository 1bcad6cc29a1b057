"""`backend=torch`: torchaudio's transforms, clip by clip, in the workers."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import torch

from audiobench.backends.base import Backend
from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.torch.decoders import find_decoder
from audiobench.backends.torch.transforms import Preprocessor
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.result.answer import Traits

ON_DEVICE = "backend=torch_fast backend.features=device"
_SHARD_READERS = {"tarred": "webdataset and ", "parquet": "pyarrow and ", "arrow": "pyarrow and "}


class TorchBackend(Backend):
    traits = Traits(features_on_gpu=ON_DEVICE, tuned_stages="backend=torch_fast")

    takes_features = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        find_decoder(job.backend.decoder)  # so that a missing one is refused here, and not in a worker
        decoder = "NumPy" if job.catalog.features else job.backend.decoder
        self.reader = _SHARD_READERS.get(job.catalog.layout, "") + decoder
        if job.backend.decoder == "torchcodec":
            self.traits = replace(self.traits, quicker_decoder="backend.decoder=soundfile")

    def preprocessor(self, rng: torch.Generator) -> Preprocessor:
        return Preprocessor(self.job, self.job.pipeline, rng)

    def resume(self, plans: Sequence[WorkerPlan], seed: int, delivered: int) -> Generator[Batch, None, None]:
        return self.batches(WorkerPlan.after(plans, delivered), seed, endless=False)
