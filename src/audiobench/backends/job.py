"""What a backend is asked to make."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch

from audiobench.config.settings import BackendSettings
from audiobench.config.target import Target
from audiobench.corpus.catalog import Catalog, Clips
from audiobench.pipeline.custom import Custom
from audiobench.pipeline.pipeline import Pipeline

MIN_WINDOW_CLIPS = 256  # as many as webdataset's users commonly shuffle


@dataclass(frozen=True)
class Batching:
    size: int
    shuffle: bool
    seconds: float | None = None  # the most padded audio in a batch; it takes the place of `size`
    buckets: int = 1
    mixed_clips: int = MIN_WINDOW_CLIPS  # of a shard, among which its clips are shuffled
    bins: tuple[float, ...] = ()  # each bucket's longest duration. Longer clips make one more bucket
    sizes: tuple[int, ...] = ()  # of each bucket's batches. `seconds` is then only the most that any holds
    quadratic_seconds: float | None = None
    most_clips: int | None = None

    def fitting(self, longest: float) -> int:
        """Count how many clips a batch holds, if that is the longest."""
        if self.sizes:
            return self.sizes[min(bisect_left(self.bins, longest), len(self.sizes) - 1)]
        if not self.seconds:
            return self.size
        counted = longest + (longest**2 / self.quadratic_seconds if self.quadratic_seconds else 0)
        return max(1, min(self.most_clips or 2**31, int(self.seconds / max(counted, 1e-6) + 1e-9)))

    @property
    def unit(self) -> int:
        """A slice of this many clips, or a multiple, leaves no short batch."""
        return 1 if self.seconds else self.size

    def window(self, clips: Clips) -> int:
        """Shards are read in order, and this many encoded clips at a time are held to be shuffled and bucketed."""
        typical = self.fitting(max(0.01, float(clips.seconds.mean())))
        return math.ceil(max(self.mixed_clips, self.buckets * typical) / self.unit) * self.unit


@dataclass(frozen=True)
class Job:
    backend: BackendSettings
    catalog: Catalog
    pipeline: Pipeline
    device: torch.device
    batching: Batching
    workers: int
    prefetch: int
    skip_bad: bool = False
    cache: str = "auto"
    collate: Target | None = None
    pin_memory: bool = True
    timeout_seconds: float = math.inf  # for which a worker may do nothing
    worker_stages: tuple[str, ...] = ()  # that stay in the workers, though a device could run them

    @property
    def has_own_code(self) -> bool:
        """A stage or a collate function of the user's."""
        return bool(self.collate or self.pipeline.find(Custom))
