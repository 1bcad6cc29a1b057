"""`backend=torch_fast backend.features=device`: workers only decode, and the training device does the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from audiobench.backends.base import Charge, uncharged
from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.torch.device import DeviceBackend
from audiobench.backends.torch.fast import FastPreprocessor, TorchFastBackend, decode_quickly
from audiobench.backends.torch.kernels import to_floats
from audiobench.backends.torch.resampling import Polyphase
from audiobench.backends.torch.spectra import INT16_SCALE
from audiobench.backends.torch.transforms import has_filter
from audiobench.backends.worker_plan import Encoded
from audiobench.corpus.decoding.spans import resample
from audiobench.pipeline.pipeline import AUDIO_STAGES


@dataclass
class PackedBatch(Batch):
    """Its `features` are mono clips, end to end and each at its own rate: int16 if all are, or else float32."""

    rates_hz: list[int] = field(default_factory=list)


class Packer(FastPreprocessor):
    def _batch(self, clips: Sequence[Encoded], done: Charge) -> Batch:
        waveforms = []
        rates_hz = []
        seconds = []
        to_hz = self._pipeline.rate_hz
        for clip, encoded in clips:
            samples, rate_hz = decode_quickly(clip, encoded)
            seconds.append(len(samples) / rate_hz)
            done("decode")
            if samples.shape[1] > 1 or not has_filter(rate_hz, to_hz):
                floats = np.empty(samples.T.shape, np.float32)
                to_floats(samples.T, floats)
                samples = floats.mean(0)[:, None]
            done("downmix")
            if not has_filter(rate_hz, to_hz):
                samples = resample(samples, rate_hz, to_hz)
                rate_hz = to_hz
                done("resample")
            waveforms.append(samples[:, 0])
            rates_hz.append(rate_hz)
        lengths = list(map(len, waveforms))
        is_int16 = all(waveform.dtype == np.int16 for waveform in waveforms)
        packed = self.empty((sum(lengths),), torch.int16 if is_int16 else torch.float32)
        for samples, out in zip(waveforms, packed.split(lengths), strict=True):
            if is_int16:
                np.copyto(out.numpy(), samples)
            else:
                to_floats(samples, out.numpy())
        ids = [clip.id for clip, _ in clips]
        texts = [clip.text for clip, _ in clips]
        return PackedBatch(ids, packed, torch.tensor(lengths), seconds, texts, rates_hz=rates_hz)


class PackedBackend(DeviceBackend, TorchFastBackend):
    """A stage with no batched form keeps those before it in the workers, which then pad their batches as usual."""

    traits = replace(
        TorchFastBackend.traits, features_on_gpu=None, features_in_workers="backend.features=host", stage_note=""
    )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._filters: dict[int, Polyphase] = {}

    def _new_preprocessor(self, rng: torch.Generator) -> FastPreprocessor:
        only_decodes = len(self._in_workers.stages) == len(AUDIO_STAGES)
        return Packer(self.job, self._in_workers, rng) if only_decodes else super()._new_preprocessor(rng)

    def to_device(self, batch: Batch, done: Charge = uncharged) -> Batch:
        batch = super().to_device(batch, done)
        if isinstance(batch, PackedBatch):
            with torch.autocast(self.job.device.type, enabled=False):
                batch = self._unpacked(batch, done)
        return self._on_device(batch, done)

    def _unpacked(self, packed: PackedBatch, done: Charge) -> Batch:
        """Pad the clips, and bring them to the pipeline's rate."""
        samples = packed.features
        to_hz = self.job.pipeline.rate_hz
        if samples.dtype == torch.int16:
            samples = samples.float().mul_(float(INT16_SCALE))
        clips = list(samples.split(packed.lengths.tolist()))
        done("collate")
        for rate_hz in set(packed.rates_hz) - {to_hz}:
            alike = [at for at, own_hz in enumerate(packed.rates_hz) if own_hz == rate_hz]
            for at, clip in zip(alike, self._resampled([clips[at] for at in alike], rate_hz), strict=True):
                clips[at] = clip
        done("resample")
        waveforms = pad_sequence(clips, batch_first=True)[:, None]
        lengths = torch.tensor(list(map(len, clips)))
        done("collate")
        return Batch(packed.ids, waveforms, lengths, packed.seconds, packed.texts)

    def _resampled(self, clips: list[Tensor], rate_hz: int) -> list[Tensor]:
        """Resample by a product, since cuDNN would round a convolution to TF32."""
        if (polyphase := self._filters.get(rate_hz)) is None:
            polyphase = self._filters[rate_hz] = Polyphase(rate_hz, self.job.pipeline.rate_hz)
            polyphase.matrix = polyphase.matrix.to(self.job.device, non_blocking=True)
        rows = (polyphase.rows(pad_sequence(clips, batch_first=True)) @ polyphase.matrix).flatten(1)
        return [row[: polyphase.length(len(clip))] for row, clip in zip(rows, clips, strict=True)]
