"""What every backend provides."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from audiobench.backends.batch import Batch
from audiobench.corpus.catalog import Catalog, Clip
from audiobench.pipeline.pipeline import Pipeline
from audiobench.result import ReadAhead

SHUFFLE_BUFFER_CLIPS = 256  # shards are read in order, and mixed through a buffer of encoded clips


@dataclass(frozen=True)
class Job:
    """What a backend is asked to make."""

    catalog: Catalog
    pipeline: Pipeline
    device: torch.device
    workers: int
    batch_size: int
    prefetch: int
    shuffle: bool


class Backend(Protocol):
    reader: str  # for the report
    features_on: str  # "cpu" or "cuda"
    read_ahead: ReadAhead

    def batches(self, clips: Sequence[Clip], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        """`clips` once, with at most one short batch; or round and round. Closing the generator stops its workers."""

    def stage_ms(self, clips: Sequence[Clip]) -> dict[str, float]:
        """Each stage's time per batch on one worker, over `clips`, which are a whole number of batches."""
