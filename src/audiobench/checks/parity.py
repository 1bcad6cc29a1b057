"""The parity gate: a backend's real loader against the reference pipeline, stage by stage, on the user's clips.

The loader is run on ever longer beginnings of the pipeline. Each stage is judged on the backend's own output of the
stage before, so that a resampler's legitimate differences do not count against the later ones.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy  # it loads scipy.signal, which takes a second, only when that is used
import soundfile
import torch

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Clip, Clips
from audiobench.corpus.storage.sources import Source
from audiobench.loader.loader import Loader
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline
from audiobench.pipeline.stage import Stage, Values
from audiobench.pipeline.stages.audio import Resample
from audiobench.pipeline.stages.levels import Log, Normalise
from audiobench.pipeline.stored import Stored
from audiobench.result.checks import MIN_RESAMPLE_DB, Parity, StageError

SAMPLE_CLIPS = 12
SAMPLE_SECONDS = 90
# These are NeMo's own bar for DALI against torch.
MEAN_LIMIT = 1e-4
MAX_LIMIT = 1e-2
ROUNDING = 1e-6  # a few float32 roundings
# Filters differ in their transition band. Below this share of the lower Nyquist frequency, they must agree.
PASSBAND = 0.6
MIN_JUDGED_SAMPLES = 1024
ALIASING_TONE = 10_500 / 8000  # of the new Nyquist frequency, which is past any sound filter's transition band
TONE_POWER = 0.125

Outputs = dict[str, Values]  # by clip id


class _Diverged(Exception):
    """Its arguments are the stage, and how it diverges."""


def check_parity(loader: Loader) -> Parity:
    """Check the loader's backend against the reference, on a sample that goes through the same kind of reader."""
    gate = _Gate(loader)
    stage = None
    detail = ""
    try:
        gate.judge()
    except _Diverged as diverged:
        stage, how = diverged.args
        detail = f"backend={loader.job.backend.label} diverges from the reference at {stage}: {how}."
    return Parity(stage is None, stage, detail, len(gate.clips), gate.errors, gate.resample_db)


class _Gate:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._pipeline = loader.job.pipeline.without_random_stages()
        self.errors: list[StageError] = []
        self.resample_db: float | None = None
        self._decoded: dict[str, tuple[Values, int]] = {}  # as [channels, frames], with the rate
        self.clips = self._draw_sample(loader.job.catalog.clips)

    def judge(self) -> None:
        pipeline = self._pipeline
        head = len(AUDIO_STAGES)
        if pipeline.find(Stored):
            stored = {name: values for name, (values, _) in self._decoded.items()}
            self._compare("decode", [], stored, self._run(pipeline.first(head + 1), self.clips), relative=False)
            return
        mono = {name: samples.mean(0, keepdims=True) for name, (samples, _) in self._decoded.items()}
        unresampled: Outputs = {}
        for rate_hz in {rate_hz for _, rate_hz in self._decoded.values()}:
            at_own_rate = replace(pipeline, stages=(*pipeline.stages[: head - 1], Resample(rate_hz=rate_hz)))
            alike = [at for at, clip in enumerate(self.clips) if self._decoded[clip.id][1] == rate_hz]
            unresampled |= self._run(at_own_rate, self.clips.take(alike))
        for first, is_mixed in (("decode", False), ("downmix", True)):
            inputs = {name: samples for name, samples in mono.items() if (len(self._decoded[name][0]) > 1) == is_mixed}
            self._compare(first, [], inputs, unresampled, relative=True)

        waveforms = before = self._run(pipeline.first(head), self.clips)
        self._judge_aliasing()
        self._judge_resampling(mono, waveforms)
        relative = True
        steps = []
        judged = pipeline.first(head)
        for stage in pipeline.stages[head:]:
            if stage.has("reference_form"):
                step: Callable[[Values], Values] = partial(stage.reference_form, pipeline)
            else:
                step = _own_form(stage, pipeline)
                if not all(np.array_equal(step(samples), step(samples)) for samples in before.values()):
                    continue  # it is random
            if isinstance(stage, Log | Normalise):
                relative = False
            steps.append(step)
            judged = replace(judged, stages=(*judged.stages, stage))
            after = self._run(judged, self.clips)
            self._compare(stage.name, steps[-1:], before, after, relative)
            before = after
        # An error too small to see in a spectrum's loud bins can still be large after the logarithm.
        self._compare("the stages together", steps, waveforms, before, relative)

    def _draw_sample(self, clips: Clips) -> Clips:
        """Draw one clip of each format, then random ones; in the catalog's order, which a shard's reader needs."""
        one_of_each = clips.kinds()
        chosen = []
        seconds = 0.0
        # A gzipped tar or a row group is read up to each clip, for every stage. So the first clips serve.
        reach = SAMPLE_CLIPS if self._loader.job.catalog.is_sequential else len(clips)
        for at in one_of_each + random.Random(0).sample(range(min(reach, len(clips))), min(len(clips), SAMPLE_CLIPS)):
            if clips[at].id not in self._decoded and (seconds < SAMPLE_SECONDS or at in one_of_each):
                try:
                    samples, rate_hz = audio.decode(clips[at], audio.read(clips[at]))
                except BadClipError:
                    if self._loader.job.skip_bad:
                        continue
                    raise
                self._decoded[clips[at].id] = samples.T.astype(float), rate_hz
                seconds += len(samples) / rate_hz
                chosen.append(at)
        return clips.take(sorted(chosen))

    def _run(self, pipeline: Pipeline, clips: Clips) -> Outputs:
        with self._loader.of_clips(clips, pipeline=pipeline, collate=None) as loader:
            rows = [
                (name, features.cpu().double().numpy(), int(length))
                for batch in loader
                for name, features, length in zip(batch.ids, batch.features, batch.lengths, strict=True)
            ]
        asked = sorted(clip.id for clip in clips)
        came = sorted(name for name, _, _ in rows)
        if asked != came:
            odd = min(name for name in {*asked, *came} if asked.count(name) != came.count(name))
            raise _Diverged("ids", f"{odd} came {came.count(odd)} times")
        for name, features, length in rows:
            if features[:, length:].any():
                raise _Diverged("collate", f"{name} is not zero past its length of {length}")
        return {name: features[:, :length] for name, features, length in rows}

    def _compare(
        self, stage: str, steps: Sequence[Callable[[Values], Values]], inputs: Outputs, outputs: Outputs, relative: bool
    ) -> None:
        if not inputs:
            return
        errors = []
        for name, values in inputs.items():
            # What rounding alone does to a bin is no error. Normalising a constant bin, say, magnifies it hugely.
            expected = values
            nudged = values
            rng = np.random.default_rng(0)
            for step in steps:
                expected = step(expected)
                nudged = step(nudged * rng.uniform(1 - ROUNDING, 1 + ROUNDING, nudged.shape))
            _require_shape(stage, name, outputs[name], expected)
            slack = np.abs(nudged - expected).max(axis=1, keepdims=True)
            error = np.nan_to_num(np.maximum(np.abs(outputs[name] - expected) - slack, 0), nan=1e30, posinf=1e30)
            levels = np.abs(expected) + 1e-30 if relative else np.ones(1)
            errors.append((float(error.mean() / levels.mean()), float(error.max() / levels.max()), name))
        mean, most, name = max(errors, key=lambda error: max(error[0] / MEAN_LIMIT, error[1] / MAX_LIMIT))
        self.errors.append(StageError(stage, mean, most))
        if mean >= MEAN_LIMIT or most >= MAX_LIMIT:
            limits = f"the limits are {MEAN_LIMIT:g} and {MAX_LIMIT:g}"
            raise _Diverged(stage, f"on {name} the mean error is {mean:.1e} and the largest {most:.1e}; {limits}")

    def _judge_resampling(self, inputs: Outputs, outputs: Outputs) -> None:
        to_hz = self._pipeline.rate_hz
        for name, values in inputs.items():
            from_hz = self._decoded[name][1]
            expected = scipy.signal.resample_poly(values, to_hz, from_hz, axis=1, window=("kaiser", 9.0))
            _require_shape("resample", name, outputs[name], expected)
            if from_hz == to_hz or expected.shape[1] < MIN_JUDGED_SAMPLES:
                continue
            if not (signal := _power(values, 0, 1)):
                continue
            error = _power(outputs[name] - expected, 0, PASSBAND * min(1, from_hz / to_hz))
            below_db = 10 * math.log10(signal / max(error, 1e-20 * signal)) if math.isfinite(error) else 0.0
            self.resample_db = min(below_db, math.inf if self.resample_db is None else self.resample_db)
            if below_db < MIN_RESAMPLE_DB:
                how = f"on {name} the passband's error is {below_db:.0f} dB below the signal, not {MIN_RESAMPLE_DB}"
                raise _Diverged("resample", how)

    def _judge_aliasing(self) -> None:
        """Downsample a tone that the new rate cannot hold, from each rate of the sample that can.

        The sampled clips may happen to hold little up there, while others of the corpus hold much.
        """
        tone_hz = ALIASING_TONE * self._pipeline.rate_hz / 2
        rates_hz = sorted({rate_hz for _, rate_hz in self._decoded.values() if rate_hz > 2 * tone_hz})
        if not rates_hz:
            return
        with TemporaryDirectory(prefix="audiobench-") as scratch:
            tones = Clips.of(_write_tone(Path(scratch), tone_hz, rate_hz) for rate_hz in rates_hz)
            outputs = self._run(self._pipeline.first(len(AUDIO_STAGES)), tones)
        for name, samples in outputs.items():
            level = np.sqrt(np.mean(samples**2) / (TONE_POWER * np.mean(np.hanning(samples.shape[1]) ** 2)))
            below_db = -20 * math.log10(max(level, 1e-10))
            if below_db < MIN_RESAMPLE_DB:
                raise _Diverged(
                    "resample",
                    f"it aliases. From {name}, a tone of {tone_hz:g} Hz comes through {max(0, below_db):.0f} dB down, "
                    f"not {MIN_RESAMPLE_DB}. Filter before downsampling",
                )


def _write_tone(folder: Path, tone_hz: float, rate_hz: int) -> Clip:
    """Write a second of it, which fades in and out so that its edges hold no other frequency."""
    path = folder / f"{rate_hz}.wav"
    tone = np.sqrt(2 * TONE_POWER) * np.sin(2 * np.pi * tone_hz * np.arange(rate_hz) / rate_hz)
    soundfile.write(path, tone * np.hanning(rate_hz), rate_hz)
    return Clip(f"{rate_hz} Hz", Source(str(path), path.stat().st_size), seconds=1.0)


def _own_form(stage: Stage, pipeline: Pipeline) -> Callable[[Values], Values]:
    """The reference for a stage that has no NumPy form is its own torch form."""
    from audiobench.backends.torch.transforms import checked_form

    transform = checked_form(stage, pipeline, torch.Generator())
    return lambda values: transform(torch.tensor(values, dtype=torch.float32)).double().numpy()


def _power(waveform: Values, low: float, high: float) -> float:
    """Give the power between two shares of its Nyquist frequency. The window keeps the clip's edges out of it."""
    frames = waveform.shape[1]
    spectrum = np.abs(np.fft.rfft(waveform[0] * np.hanning(frames)) / frames) ** 2
    return float(spectrum[int(low * len(spectrum)) : int(high * len(spectrum))].sum())


def _require_shape(stage: str, name: str, found: Values, expected: Values) -> None:
    if found.shape != expected.shape:
        sizes = [" x ".join(map(str, values.shape)) for values in (found, expected)]
        raise _Diverged(stage, f"{name} has bins and length {sizes[0]}, not {sizes[1]}")
