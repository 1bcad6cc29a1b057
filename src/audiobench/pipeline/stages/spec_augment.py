"""SpecAugment: a time warp, and masks over bins and frames."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from audiobench.pipeline.nodes import Dali, Node, Nodes
from audiobench.pipeline.padded import BatchTransform, Device, Padded, Tensor
from audiobench.pipeline.stage import (
    FRAMES,
    Probability,
    Signal,
    Stage,
    Surroundings,
)


class SpecAugment(Stage):
    """Bands of bins and of frames are masked. Each width is drawn evenly from 0 to the widest, and then its place.

    First, a time warp moves one frame by up to `time_warp` frames, and stretches both sides to fit.
    """

    name = "spec_augment"
    takes = FRAMES
    is_random = True
    frequency_masks: int = Field(ge=0, le=1000)
    frequency_bins: int = Field(ge=0, le=10**9)
    time_masks: int = Field(ge=0, le=1000)
    time_share: float = Field(default=1, ge=0, le=1)  # the widest, as a share of the clip
    time_frames: int = Field(default=10**9, ge=1, le=10**9)  # the widest
    # That all time masks may cover together. A short clip then gets fewer and narrower ones.
    masked_share: float | None = Field(default=None, gt=0, le=1)
    time_warp: int = Field(default=0, ge=0, le=10**9)
    fill: Literal["zero", "mean"] = "zero"  # the clip's own mean
    probability: Probability = 1  # of the warp, and apart from it of the masks

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="frames")

    def time_bands(self, frames: Any, floor: Any, minimum: Any) -> tuple[Any, Any]:
        """Give how many time masks a clip of `frames` gets, and the widest; in the arithmetic of any backend."""
        count = frames * 0 + self.time_masks
        widest = minimum(floor(frames * self.time_share), self.time_frames)
        if self.masked_share and self.time_masks:
            count = minimum(-floor(frames * -self.masked_share / self.time_frames), self.time_masks)
            widest = minimum(widest, floor(frames * self.masked_share / count))
        return count, widest

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        import torch

        def bands(batch: Padded, most: int, count: Tensor, widest: Tensor, valid: Tensor, size: int) -> Tensor:
            """Tell, as [B, size], whether each place lies in one of its clip's `count` bands."""
            draws = batch.uniform(2, len(valid), most, 1)
            is_used = torch.arange(most, device=device)[:, None] < count[:, None, None]
            widths = (draws[0] * (widest[:, None, None] + 1)).floor() * is_used
            starts = (draws[1] * (valid[:, None, None] - widths + 1)).floor()
            places = torch.arange(size, device=device)
            return ((places >= starts) & (places < starts + widths)).any(1)

        def mask(batch: Padded) -> Tensor:
            values = self.warped_batch(batch) if self.time_warp else batch.values
            clips, bin_count, frame_count = values.shape
            bins = torch.full((clips,), float(bin_count), device=device)
            chosen = batch.chosen(self.probability).view(-1)
            highest = bins.clamp(max=self.frequency_bins)
            rows = bands(batch, self.frequency_masks, chosen * self.frequency_masks, highest, bins, bin_count)
            count, widest = self.time_bands(batch.lengths, torch.floor, torch.clamp_max)
            columns = bands(batch, self.time_masks, chosen * count, widest, batch.lengths, frame_count)
            is_masked = rows[:, :, None] | columns[:, None]
            if self.fill == "zero":
                return values.masked_fill(is_masked, 0)
            mean = batch.zeroed(values).sum((1, 2)) / (bins * batch.lengths)
            return torch.where(is_masked, mean[:, None, None], values)

        return mask

    def warped_batch(self, batch: Padded) -> Tensor:
        """Resize each side of the moved frame by itself, as torch's bicubic interpolation would."""
        import torch

        values = batch.values
        reach = self.time_warp
        frames = batch.lengths[:, None]
        draws = batch.uniform(2, len(values), 1)
        is_warped = (frames > 2 * reach + 1) * batch.chosen(self.probability)[:, 0]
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
            distances = (source.frac().remainder(1) - step).abs()
            result.addcmul_(values.gather(2, taps), _cubic_weight(distances)[:, None])
        return result

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        bins = pipeline.before(self).bins
        chosen = signal.chosen(self.probability)
        values = self._warped_in_dali(dali, bins, signal) if self.time_warp else signal.values
        if self.fill == "mean":  # it is taken out and put back, since a fill value would have to be on the host
            mean = dali.fn.reductions.mean(values)
            values = values - mean
        masks = [
            (self.frequency_masks, self.frequency_masks, min(bins, self.frequency_bins), bins),
            (self.time_masks, *self.time_bands(signal.length, dali.math.floor, dali.math.min), signal.length),
        ]
        for axis, (most, count, widest, valid) in enumerate(masks):
            if most:
                draws = [dali.fn.stack(*(signal.uniform() for _ in range(most))) for _ in range(2)]
                is_used = dali.types.Constant(np.arange(most, dtype=np.float32), device="cpu") < count * chosen
                widths = dali.math.floor(draws[0] * (widest + 1)) * is_used
                starts = dali.math.floor(draws[1] * (valid - widths + 1))
                values = dali.fn.erase(values, anchor=starts, shape=widths, axes=[axis])
        if self.fill == "mean":
            values = values + mean
        return signal.with_values(values)

    def _warped_in_dali(self, dali: Dali, bins: int, signal: Nodes) -> Node:
        """Resize each side of the moved frame as an image. A clip that is not warped is split, and joined again."""
        fn = dali.fn
        math = dali.math
        reach = self.time_warp
        frames = signal.length
        is_warped = (frames > 2 * reach + 1) * signal.chosen(self.probability) * 1.0
        old = math.max(math.floor(reach + 1 + signal.uniform() * (frames - 2 * reach - 1)) * is_warped, 1)
        new = old + (math.floor(signal.uniform() * (2 * reach + 1)) - reach) * is_warped
        image = fn.expand_dims(fn.reshape(signal.values, layout="HW"), axes=[2], new_axis_names="C")
        cut = fn.cast(old, dtype=dali.types.INT64)
        cubic = {"resize_y": bins, "interp_type": dali.types.INTERP_CUBIC, "antialias": False}
        left = fn.resize(image[:, :cut], resize_x=new, **cubic)
        right = fn.resize(image[:, math.min(cut, frames - 1) :], resize_x=math.max(frames - new, 1), **cubic)
        return fn.reshape(fn.cat(left, right, axis=1)[:, :frames, 0], layout="ft")


def _cubic_weight(distance: Tensor) -> Tensor:
    """Give Keys's kernel, with torch's constant of -3/4."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
    return near.where(distance <= 1, far)
