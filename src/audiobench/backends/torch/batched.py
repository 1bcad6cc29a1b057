"""Stages on a padded batch, on any device. No clip's values may depend on the padding, which can hold anything."""

from collections.abc import Callable
from functools import singledispatch

import torch
import torchaudio
from torch import Tensor

from audiobench.pipeline import random_stages, stages
from audiobench.pipeline.pipeline import Pipeline
from audiobench.pipeline.stage import Stage

# Values [B, F, T] and each clip's length, on one device, to new values.
Transform = Callable[[Tensor, Tensor, torch.Generator], Tensor]


def zero_padding(values: Tensor, lengths: Tensor) -> Tensor:
    return values.masked_fill(_is_padding(values, lengths), 0)


def reflected(places: Tensor, lengths: Tensor) -> Tensor:
    """Give the samples that stand at `places` when a clip is mirrored about its ends, as often as it takes."""
    period = (2 * lengths - 2).clamp(min=1)
    return torch.minimum(places % period, -places % period)


def _is_padding(values: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(values.shape[2], device=values.device) >= lengths[:, None, None]


@singledispatch
def translate(stage: Stage, pipeline: Pipeline, device: torch.device) -> Transform:
    raise NotImplementedError(f"The torch backends have no batched form of the stage {stage.name}.")


def has_form(stage: Stage) -> bool:
    return translate.dispatch(type(stage)) is not translate.dispatch(object)


@translate.register
def _fix_length(stage: stages.FixLength, pipeline: Pipeline, device: torch.device) -> Transform:
    return lambda values, lengths, _: torch.nn.functional.pad(
        zero_padding(values, lengths), (0, stage.samples - values.shape[2])
    )


@translate.register
def _preemphasis(stage: stages.Preemphasis, pipeline: Pipeline, device: torch.device) -> Transform:
    transform = torchaudio.transforms.Preemphasis(stage.coefficient)
    return lambda values, *_: transform(values)


@translate.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline, device: torch.device) -> Transform:
    window = torch.from_numpy(stage.window_values()).to(device)
    edge = stage.n_fft // 2

    def spectrogram(values: Tensor, lengths: Tensor, _: torch.Generator) -> Tensor:
        if stage.padding == "reflect":  # about each clip's own end
            places = torch.arange(-edge, values.shape[2] + edge, device=device)
            padded = values[:, 0].gather(1, reflected(places, lengths[:, None]))
        else:
            padded = torch.nn.functional.pad(zero_padding(values, lengths)[:, 0], (edge, edge))
        sizes = (stage.n_fft, stage.hop_length, stage.win_length)
        spectrum = torch.stft(padded, *sizes, window, center=False, return_complex=True)
        return spectrum[:, :, : stage.length(values.shape[2])].abs().square()

    return spectrogram


@translate.register
def _kaldi_spectrogram(stage: stages.KaldiSpectrogram, pipeline: Pipeline, device: torch.device) -> Transform:
    window = torch.from_numpy(stage.window_values()).to(device)
    width = stage.win_length

    def spectrogram(values: Tensor, lengths: Tensor, _: torch.Generator) -> Tensor:
        end = (stage.length(values.shape[2]) - 1) * stage.hop_length + width - stage.edge
        padded = torch.nn.functional.pad(values[:, 0], (stage.edge, width))
        # Only the samples just outside each clip are looked up.
        before = torch.arange(-stage.edge, 0, device=device)
        after = torch.arange(width, device=device)
        places = torch.cat([before.expand(len(values), -1), lengths[:, None] + after], 1)
        padded.scatter_(1, places + stage.edge, mirrored(values[:, 0], places, lengths[:, None]))
        frames = padded[:, : stage.edge + end].unfold(1, width, stage.hop_length)
        frames = frames - frames.mean(2, keepdim=True)
        frames = frames - stage.preemphasis * frames.roll(1, 2)  # the window is zero at the first sample
        return torch.view_as_real(torch.fft.rfft(frames * window, stage.n_fft)).square().sum(3).transpose(1, 2)

    return spectrogram


def mirrored(samples: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
    """Give the samples at `places` of clips that are mirrored once about each end, and are zero beyond that."""
    inside = torch.where(places < 0, -1 - places, 2 * lengths - 1 - places)
    return samples.gather(1, inside.clamp(0, samples.shape[1] - 1)) * ((inside >= 0) & (inside < lengths))


@translate.register(stages.PadTo)
@translate.register(stages.Stored)
def _nothing(stage: Stage, pipeline: Pipeline, device: torch.device) -> Transform:
    return lambda values, *_: values  # collating pads, and decoding gives what was stored


@translate.register
def _mel(stage: stages.Mel, pipeline: Pipeline, device: torch.device) -> Transform:
    if stage.scale == "kaldi":
        filters = torch.from_numpy(stage.kaldi_filters(pipeline.before(stage).bins, pipeline.rate_hz)).to(device)
        return lambda values, *_: filters @ values
    transform = torchaudio.transforms.MelScale(
        stage.n_mels, pipeline.rate_hz, stage.min_hz, stage.max_hz, pipeline.before(stage).bins, "slaney", stage.scale
    ).to(device)
    return lambda values, *_: transform(values)


@translate.register
def _log(stage: stages.Log, pipeline: Pipeline, device: torch.device) -> Transform:
    log = torch.log10 if stage.base == 10 else torch.log
    return lambda values, *_: log((values.clamp(min=stage.floor) if stage.floor else values) + stage.offset)


@translate.register
def _dynamic_range(stage: stages.DynamicRange, pipeline: Pipeline, device: torch.device) -> Transform:
    def limit(values: Tensor, lengths: Tensor, _: torch.Generator) -> Tensor:
        peaks = values.amax(1, keepdim=True).masked_fill(_is_padding(values, lengths), -torch.inf).amax(2, keepdim=True)
        return (torch.maximum(values, peaks - stage.below_peak) + stage.shift) * stage.scale

    return limit


@translate.register
def _dct(stage: stages.Dct, pipeline: Pipeline, device: torch.device) -> Transform:
    matrix = torchaudio.functional.create_dct(stage.n_mfcc, pipeline.before(stage).bins, "ortho").T.to(device)
    return lambda values, *_: matrix @ values


@translate.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline, device: torch.device) -> Transform:
    def normalise(values: Tensor, lengths: Tensor, _: torch.Generator) -> Tensor:
        frames = lengths[:, None, None]
        centred = zero_padding(values - zero_padding(values, lengths).sum(2, keepdim=True) / frames, lengths)
        variance = centred.square().sum(2, keepdim=True) / (frames - 1).clamp(min=1)
        return centred / (variance.sqrt() + stage.epsilon)

    return normalise


@translate.register
def _gain(stage: random_stages.Gain, pipeline: Pipeline, device: torch.device) -> Transform:
    def scale(values: Tensor, lengths: Tensor, rng: torch.Generator) -> Tensor:
        return values * _amplitudes(stage.min_db, stage.max_db, values, rng) ** _chosen(stage.probability, values, rng)

    return scale


@translate.register
def _noise(stage: random_stages.Noise, pipeline: Pipeline, device: torch.device) -> Transform:
    def add(values: Tensor, lengths: Tensor, rng: torch.Generator) -> Tensor:
        level = (zero_padding(values, lengths).square().sum(2, keepdim=True) / lengths[:, None, None]).sqrt()
        level = level * _chosen(stage.probability, values, rng)
        return values + _white(values, rng) * (level / _amplitudes(stage.min_db, stage.max_db, values, rng))

    return add


@translate.register
def _dither(stage: random_stages.Dither, pipeline: Pipeline, device: torch.device) -> Transform:
    return lambda values, _, rng: values + _white(values, rng) * stage.amplitude


@translate.register
def _spec_augment(stage: random_stages.SpecAugment, pipeline: Pipeline, device: torch.device) -> Transform:
    def bands(most: int, count: Tensor, widest: Tensor, valid: Tensor, size: int, rng: torch.Generator) -> Tensor:
        """Tell, as [B, size], whether each place lies in one of its clip's `count` bands."""
        draws = torch.rand(2, len(valid), most, 1, device=device, generator=rng)
        is_used = torch.arange(most, device=device)[:, None] < count[:, None, None]
        widths = (draws[0] * (widest[:, None, None] + 1)).floor() * is_used
        starts = (draws[1] * (valid[:, None, None] - widths + 1)).floor()
        places = torch.arange(size, device=device)
        return ((places >= starts) & (places < starts + widths)).any(1)

    def mask(values: Tensor, lengths: Tensor, rng: torch.Generator) -> Tensor:
        if stage.time_warp:
            values = _warped(values, lengths, stage, rng)
        bins = torch.full((len(values),), float(values.shape[1]), device=device)
        chosen = _chosen(stage.probability, values, rng).view(-1)
        count, widest = stage.time_bands(lengths, torch.floor, lambda widths, most: widths.clamp(max=most))
        high = (chosen * stage.frequency_masks, bins.clamp(max=stage.frequency_bins))
        rows = bands(stage.frequency_masks, *high, bins, values.shape[1], rng)
        columns = bands(stage.time_masks, chosen * count, widest, lengths, values.shape[2], rng)
        if stage.fill == "zero":
            return values.masked_fill(rows[:, :, None] | columns[:, None], 0)
        mean = zero_padding(values, lengths).sum((1, 2)) / (bins * lengths)
        return torch.where(rows[:, :, None] | columns[:, None], mean[:, None, None], values)

    return mask


def _warped(values: Tensor, lengths: Tensor, stage: random_stages.SpecAugment, rng: torch.Generator) -> Tensor:
    """Each side of the moved frame is resized by itself, as torch's bicubic interpolation would."""
    reach = stage.time_warp
    frames = lengths[:, None]
    draws = torch.rand(2, len(values), 1, device=values.device, generator=rng)
    is_warped = (frames > 2 * reach + 1) * _chosen(stage.probability, values, rng)[:, 0]
    old = ((reach + 1 + draws[0] * (frames - 2 * reach - 1)).floor() * is_warped).clamp(min=1)
    new = old + ((draws[1] * (2 * reach + 1)).floor() - reach) * is_warped
    places = torch.arange(values.shape[2], device=values.device) + 0.5
    is_left = places < new
    right_pace = (frames - old) / (frames - new).clamp(min=1)
    source = torch.where(is_left, places * old / new, old + (places - new) * right_pace) - 0.5
    first = torch.where(is_left, 0, old).minimum(frames - 1)
    last = torch.where(is_left, old, frames) - 1
    result = torch.zeros_like(values)
    for step in (-1, 0, 1, 2):
        taps = (source.floor() + step).maximum(first).minimum(last).long()[:, None].expand_as(values)
        result.addcmul_(values.gather(2, taps), cubic_weight((source.frac().remainder(1) - step).abs())[:, None])
    return result


def cubic_weight(distance: Tensor) -> Tensor:
    """Give Keys's kernel, with torch's constant of -3/4."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return torch.where(distance <= 1, near, ((-0.75 * distance + 3.75) * distance - 6) * distance + 3)


def _chosen(probability: float, values: Tensor, rng: torch.Generator) -> Tensor:
    """Give [B, 1, 1], with 1 for each clip that is to be changed, and 0 for the others."""
    if probability == 1:
        return torch.ones(len(values), 1, 1, device=values.device)
    return (torch.rand(len(values), 1, 1, device=values.device, generator=rng) < probability).float()


def _amplitudes(min_db: float, max_db: float, values: Tensor, rng: torch.Generator) -> Tensor:
    decibels = torch.empty(len(values), 1, 1, device=values.device).uniform_(min_db, max_db, generator=rng)
    return torch.pow(10, decibels / 20)


def _white(values: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randn(values.shape, device=values.device, generator=rng)
