"""Power spectra of a waveform's frames, as torch takes them and as Kaldi does."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import Field, model_validator

from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, ClipTransform, Device, Generator, Padded, Tensor
from audiobench.pipeline.stage import (
    Signal,
    Stage,
    Surroundings,
    Values,
)

FrameSamples = Annotated[int, Field(ge=1, le=2**16)]
POVEY_POWER = 0.85  # of the Hann window


class Spectrogram(Stage):
    """Power of centred frames: `samples // hop_length` of them, and at least one."""

    name = "spectrogram"
    takes = ("waveform",)
    n_fft: FrameSamples
    win_length: FrameSamples
    hop_length: FrameSamples
    window: Literal["hann_symmetric", "hann_periodic", "hamming", "blackman", "bartlett"]
    padding: Literal["zero", "reflect"] = "zero"

    @model_validator(mode="after")
    def _window_fits(self) -> "Spectrogram":
        if self.n_fft % 2 or self.win_length > self.n_fft:
            raise ValueError(f"n_fft ({self.n_fft}) must be even, and at least win_length ({self.win_length})")
        return self

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="power", bins=self.n_fft // 2 + 1, rate_hz=signal.rate_hz / self.hop_length)

    def length(self, before: int) -> int:
        return max(1, before // self.hop_length)

    def window_values(self) -> NDArray[np.float32]:
        if self.window == "hann_periodic":
            return np.hanning(self.win_length + 1)[:-1].astype(np.float32)
        shape = {"hann_symmetric": np.hanning, "hamming": np.hamming, "blackman": np.blackman, "bartlett": np.bartlett}
        return shape[self.window](self.win_length).astype(np.float32)

    @property
    def _pad_mode(self) -> Literal["reflect", "constant"]:
        return "reflect" if self.padding == "reflect" else "constant"

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        shape = getattr(scipy.signal.windows, self.window.partition("_")[0])
        window = shape(self.win_length, sym=self.window != "hann_periodic")
        spare = self.n_fft - self.win_length
        padded = np.pad(values[0], self.n_fft // 2, self._pad_mode)
        frames = sliding_window_view(padded, self.n_fft)[:: self.hop_length][: self.length(values.shape[1])]
        spectra = scipy.fft.rfft(frames * np.pad(window, (spare // 2, spare - spare // 2)))
        return np.asarray(np.abs(spectra).T ** 2)

    def torch_form(self, pipeline: Surroundings, rng: Generator) -> ClipTransform:
        """Use torchaudio's transform, as most loaders do. It reflects only once, which a tiny clip cannot take."""
        import torch
        from torchaudio import transforms

        transform = transforms.Spectrogram(
            self.n_fft,
            self.win_length,
            self.hop_length,
            window_fn=lambda _: torch.from_numpy(self.window_values()),
            pad_mode=self._pad_mode,
        )
        of_tiny_clip = super().torch_form(pipeline, rng)

        def spectrogram(signal: Tensor) -> Tensor:
            if signal.shape[1] <= self.n_fft:
                return of_tiny_clip(signal)
            frames: Tensor = transform(signal[0])
            return frames[:, : self.length(signal.shape[1])]

        return spectrogram

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        import torch

        window = torch.from_numpy(self.window_values()).to(device)
        edge = self.n_fft // 2

        def spectrogram(batch: Padded) -> Tensor:
            samples = batch.values.shape[2]
            if self.padding == "reflect":  # about each clip's own end
                places = torch.arange(-edge, samples + edge, device=device)
                padded = batch.values[:, 0].gather(1, reflected(places, batch.lengths[:, None]))
            else:
                padded = torch.nn.functional.pad(batch.zeroed(batch.values)[:, 0], (edge, edge))
            sizes = (self.n_fft, self.hop_length, self.win_length)
            spectrum = torch.stft(padded, *sizes, window, center=False, return_complex=True)
            return spectrum[:, :, : self.length(samples)].abs().square()

        return spectrogram

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        window = self.window_values()
        if len(window) % 2:  # torch puts an odd window's spare sample before the centre, and DALI after it
            window = np.append(window, 0)
        power = dali.fn.spectrogram(
            signal.values,
            nfft=self.n_fft,
            window_length=len(window),
            window_step=self.hop_length,
            window_fn=window.tolist(),
            center_windows=True,
            reflect_padding=self.padding == "reflect",
            layout=_dali_layout(pipeline),
        )
        frames = dali.math.max(signal.length // self.hop_length, 1)
        if not pipeline.fused_mel:  # which cuts the frame that is too many, and has less to copy by then
            power = power[:, :frames]
        return Nodes(dali, power, frames)


class KaldiSpectrogram(Spectrogram):
    """Power of Kaldi's frames, with `snip_edges` off: `samples / hop_length` of them, rounded, and at least one.

    The clip is mirrored once about its ends. Each frame loses its mean, is pre-emphasised, and takes Povey's window.
    """

    name = "kaldi_spectrogram"
    window: Literal["povey"] = "povey"  # type: ignore[assignment]
    padding: Literal["mirror"] = "mirror"  # type: ignore[assignment]
    preemphasis: float = Field(default=0.97, ge=0, le=1)

    @model_validator(mode="after")
    def _frames_overlap(self) -> "KaldiSpectrogram":
        if self.hop_length > self.win_length:
            raise ValueError("hop_length cannot exceed win_length")
        return self

    @property
    def edge(self) -> int:
        """The samples before the clip's start that its first frame has."""
        return (self.win_length - self.hop_length) // 2

    def length(self, before: int) -> int:
        return max(1, (before + self.hop_length // 2) // self.hop_length)

    def window_values(self) -> NDArray[np.float32]:
        return (np.hanning(self.win_length) ** POVEY_POWER).astype(np.float32)

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        samples = values[0]
        width = self.win_length
        padded = np.pad(np.concatenate([samples[::-1], samples, samples[::-1]]), width)
        from_edge = padded[len(samples) + width - self.edge :]
        frames = sliding_window_view(from_edge, width)[:: self.hop_length][: self.length(len(samples))]
        frames = frames - frames.mean(axis=1, keepdims=True)
        frames = frames - self.preemphasis * np.hstack([frames[:, :1], frames[:, :-1]])
        spectra = scipy.fft.rfft(frames * scipy.signal.windows.hann(width) ** POVEY_POWER, self.n_fft)
        return np.asarray(np.abs(spectra).T ** 2)

    def torch_form(self, pipeline: Surroundings, rng: Generator) -> ClipTransform:
        """Use the batched form, since torchaudio's transform does not take such frames."""
        return Stage.torch_form(self, pipeline, rng)

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        import torch

        window = torch.from_numpy(self.window_values()).to(device)
        width = self.win_length

        def spectrogram(batch: Padded) -> Tensor:
            samples = batch.values[:, 0]
            lengths = batch.lengths[:, None]
            padded = torch.nn.functional.pad(samples, (self.edge, width))
            # Only the samples just outside each clip are looked up.
            before = torch.arange(-self.edge, 0, device=device)
            after = torch.arange(width, device=device)
            places = torch.cat([before.expand(len(samples), -1), lengths + after], 1)
            padded.scatter_(1, places + self.edge, mirrored(samples, places, lengths))
            end = (self.length(samples.shape[1]) - 1) * self.hop_length + width
            frames = padded[:, :end].unfold(1, width, self.hop_length)
            frames = frames - frames.mean(2, keepdim=True)
            frames = frames - self.preemphasis * frames.roll(1, 2)  # the window is zero at the first sample
            spectra = torch.fft.rfft(frames * window, self.n_fft)
            return torch.view_as_real(spectra).square().sum(3).transpose(1, 2)

        return spectrogram

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        """Lay the frames end to end for DALI's spectrogram, which cannot take each one's mean out."""
        fn = dali.fn
        width = self.win_length
        hop = self.hop_length
        values = signal.values
        frames = dali.math.max((signal.length + hop // 2) // hop, 1)
        hops = -(-width // hop)
        with_ends = fn.cat(values[:width][::-1], values, values[-width:][::-1])
        start = fn.cast(dali.math.min(signal.length, width) - self.edge, dtype=dali.types.INT32)
        size = fn.cast((frames + hops) * hop, dtype=dali.types.INT32)
        padded = fn.slice(with_ends, start=fn.stack(start), shape=fn.stack(size), axes=[0], out_of_bounds_policy="pad")
        rows = fn.reshape(padded, shape=[-1, hop])
        framed = fn.cat(*(rows[at : at - hops, : min(hop, width - at * hop)] for at in range(hops)), axis=1)
        framed = fn.reshape(framed - fn.reductions.mean(framed, axes=[1], keep_dims=True), shape=[-1])
        power = fn.spectrogram(
            fn.preemphasis_filter(framed, preemph_coeff=self.preemphasis),  # the window is zero where frames meet
            nfft=self.n_fft,
            window_length=width,
            window_step=width,
            window_fn=self.window_values().tolist(),
            center_windows=False,
            layout=_dali_layout(pipeline),
        )
        return Nodes(dali, power, frames)


def reflected(places: Tensor, lengths: Tensor) -> Tensor:
    """Give the samples that stand at `places` when a clip is mirrored about its ends, as often as it takes."""
    period = (2 * lengths - 2).clamp(min=1)
    return (places % period).minimum(-places % period)


def mirrored(samples: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
    """Give the samples at `places` of clips that are mirrored once about each end, and are zero beyond that."""
    inside = (-1 - places).where(places < 0, 2 * lengths - 1 - places)
    return samples.gather(1, inside.clamp(0, samples.shape[1] - 1)) * ((inside >= 0) & (inside < lengths))


def _dali_layout(pipeline: Surroundings) -> str:
    """Put time first where mel bands follow. That saves more than it costs to transpose those."""
    return "tf" if pipeline.fused_mel else "ft"
