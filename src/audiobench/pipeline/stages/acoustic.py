"""Stages that draw on recordings: of noise, and of rooms. Each draw is read from storage, as in training."""

import math
import random
from typing import Annotated, Any

import numpy as np
import scipy
from numpy.typing import NDArray
from pydantic import Field

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Catalog, Clip
from audiobench.corpus.decoding.spans import resample
from audiobench.corpus.discover import discover
from audiobench.corpus.packing.acoustics import builtin_acoustics
from audiobench.errors import InputError
from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import ClipTransform, Generator, Tensor
from audiobench.pipeline.stage import Decibels, Probability, Stage, Surroundings, Values
from audiobench.pipeline.stages.noise import DecibelRange

Floats = NDArray[np.float32]

SILENT_POWER = 1e-20


class _Recorded(Stage):
    takes = ("waveform",)
    is_random = True
    path: str | list[str] | None = None  # in any layout; None: a small synthetic set
    probability: Probability = 0.5
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # draw the same for every clip, and change them all

    def pinned(self) -> "_Recorded":
        return self.model_copy(update={"seed": 0})

    def draws(self, seed: int) -> random.Random | None:
        """Give this clip's generator, or None if this clip is to stay as it is."""
        is_pinned = self.seed is not None
        rng = random.Random(self.seed if is_pinned else seed)
        is_chosen = rng.random() < self.probability
        return rng if is_chosen or is_pinned else None

    def _read(self, clip: Clip, rate_hz: int) -> Floats:
        """Read a clip's first channel."""
        try:
            samples, own_hz = audio.decode(clip, audio.read(clip))
        except BadClipError as error:  # skipping is for the clips that are trained on
            raise InputError(f"pipeline.{self.name} cannot read {clip.source.location}: {error.cause}.") from None
        return resample(samples[:, :1], own_hz, rate_hz)[:, 0]


class MixNoise(_Recorded, DecibelRange):
    """Plus noise from random places in random recordings, one after another until the clip is covered.

    The clip's signal-to-noise ratio is drawn evenly in decibels, and each piece of noise is scaled to it.
    """

    name = "mix_noise"
    follows = ("resample", "speed", "reverb")
    min_db: Decibels = 10
    max_db: Decibels = 20

    def open_data(self, cache_dir: str | None) -> Catalog:
        return discover(self.path or str(builtin_acoustics("noise", cache_dir)))

    def noise(self, pipeline: Surroundings, length: int, seed: int) -> Floats | None:
        """Draw noise for a clip whose root mean square is 1."""
        if (rng := self.draws(seed)) is None:
            return None
        clips = pipeline.data[self.name].clips
        rate_hz = pipeline.rate_hz
        level = 10 ** (-rng.uniform(self.min_db, self.max_db) / 20)
        noise = np.empty(length, np.float32)
        at = 0
        while at < length:
            clip = clips[rng.randrange(len(clips))]
            wanted = (length - at + 2) / rate_hz
            seconds = self._seconds(clip)
            if seconds > wanted:
                offset = clip.offset_seconds + rng.uniform(0, seconds - wanted)
                clip = clip._replace(offset_seconds=offset, duration_seconds=max(wanted, 0.01))
            piece = self._read(clip, rate_hz)[: length - at]
            power = float(np.einsum("i,i", piece, piece)) / len(piece)
            np.multiply(piece, level / math.sqrt(max(power, SILENT_POWER)), out=noise[at : at + len(piece)])
            at += len(piece)
        return noise

    def _seconds(self, clip: Clip) -> float:
        if clip.seconds:
            return clip.seconds
        try:
            header = audio.header(clip, None)
        except BadClipError:
            return 0.0  # reading it will say why
        return header.frames / header.rate_hz

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        if (noise := self.noise(pipeline, values.shape[1], 0)) is None:
            return values
        return np.asarray(values + noise * np.sqrt(np.mean(values**2)))

    def torch_form(self, pipeline: Surroundings, rng: Generator) -> ClipTransform:
        import torch

        def mix(signal: Tensor) -> Tensor:
            if (noise := self.noise(pipeline, signal.shape[1], _seed(rng))) is None:
                return signal
            level = float(torch.linalg.vector_norm(signal)) / math.sqrt(signal.shape[1])
            return torch.add(signal, torch.from_numpy(noise), alpha=level)

        return mix

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        """Read the noise in Python, since DALI has no reader that fits a piece to a clip. DALI mixes it in."""

        def read(length: Any, draw: Any) -> Any:
            noise = self.noise(pipeline, int(length), int(draw * 2**31))
            return np.zeros(int(length), np.float32) if noise is None else noise

        noise = dali.fn.python_function(signal.length, signal.uniform(), function=read)
        if signal.values.device == "gpu":
            noise = noise.gpu()
        return signal.with_values(signal.values + noise * dali.fn.reductions.rms(signal.values))


class Reverb(_Recorded):
    """Convolved with a random impulse response, moved back by the delay of its peak, and scaled to the power it had."""

    name = "reverb"
    follows = ("resample", "speed")

    def open_data(self, cache_dir: str | None) -> Catalog:
        return discover(self.path or str(builtin_acoustics("responses", cache_dir)))

    def response(self, pipeline: Surroundings, seed: int) -> Floats | None:
        if (rng := self.draws(seed)) is None:
            return None
        clips = pipeline.data[self.name].clips
        return self._read(clips[rng.randrange(len(clips))], pipeline.rate_hz)

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        if (response := self.response(pipeline, 0)) is None:
            return values
        delay = response.argmax()
        wet = scipy.signal.oaconvolve(values[0], response.astype(float))[None, delay : delay + values.shape[1]]
        return np.asarray(wet * np.sqrt(np.mean(values**2) / max(np.mean(wet**2), 1e-40)))

    def torch_form(self, pipeline: Surroundings, rng: Generator) -> ClipTransform:
        import torch

        def convolve(signal: Tensor) -> Any:
            if (response := self.response(pipeline, _seed(rng))) is None:
                return signal
            length = signal.shape[1]
            delay = int(response.argmax())
            samples = signal[0].numpy()
            # SciPy's FFT keeps no plan for each new length, as torch's does at a cost of several transforms.
            size = scipy.fft.next_fast_len(length + len(response) - 1, real=True)
            spectrum = scipy.fft.rfft(samples, size) * scipy.fft.rfft(response, size)
            wet = torch.from_numpy(scipy.fft.irfft(spectrum, size, overwrite_x=True)[None, delay : delay + length])
            return wet * (torch.linalg.vector_norm(signal) / torch.linalg.vector_norm(wet).clamp(min=SILENT_POWER))

        return convolve

    def require_dali_form(self) -> None:
        raise InputError("DALI has no operator that convolves, as pipeline.reverb needs. Use a torch backend.")


def _seed(rng: Generator) -> int:
    import torch

    return int(torch.randint(2**31, (), generator=rng))
