"""The datasets that DataLoader workers run. Each item is a whole batch."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, repeat

from torch.utils.data import Dataset, IterableDataset, get_worker_info
from webdataset.filters import shuffle

from audiobench.backends.backend import SHUFFLE_BUFFER_CLIPS
from audiobench.backends.batch import Batch
from audiobench.backends.split import worker_parts
from audiobench.backends.torch.streaming import stream_clips
from audiobench.backends.torch.transforms import Preprocessor, collate
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.pipeline.pipeline import Pipeline

# An error is returned and not raised, since a DataLoader would bury its message in the worker's traceback.
Item = Batch | InputError


class _Batcher:
    def __init__(self, clips: Sequence[Clip], pipeline: Pipeline, batch_size: int, endless: bool) -> None:
        self._clips, self._pipeline, self._batch_size, self._endless = clips, pipeline, batch_size, endless

    @cached_property
    def _preprocess(self) -> Preprocessor:
        return Preprocessor(self._pipeline)  # built in the worker: its closures do not pickle

    def _batch(self, encoded_clips: Iterable[tuple[Clip, bytes | None]]) -> Item | None:
        try:
            examples = [self._preprocess(clip, encoded) for clip, encoded in encoded_clips]
        except InputError as error:
            return error
        return collate(examples) if examples else None


class FileBatches(_Batcher, Dataset[Item | None]):
    """Loose files, by batch number."""

    def __getitem__(self, number: int) -> Item | None:
        start, count = number * self._batch_size, len(self._clips)
        end = start + self._batch_size if self._endless else min(start + self._batch_size, count)
        clips = (self._clips[index % count] for index in range(start, end))
        return self._batch((clip, audio.read(clip)) for clip in clips)


class ShardBatches(_Batcher, IterableDataset[Item]):
    """Shards, of which each worker streams its own part."""

    shuffle_seed: int | None = None

    def __iter__(self) -> Iterator[Item]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        part = worker_parts(self._clips, workers, 1 if self._endless else self._batch_size)[number]
        if self._endless:
            part = part or self._clips  # with fewer clips than workers, all still have to work
        stream = chain.from_iterable(map(stream_clips, repeat(part))) if self._endless else stream_clips(part)
        if self.shuffle_seed is not None and part:
            size = min(SHUFFLE_BUFFER_CLIPS, len(part))
            stream = shuffle(size, initial=size, seed=self.shuffle_seed + number)(stream)
        while item := self._batch(islice(stream, self._batch_size)):
            yield item
