"""Log-mel loaders as each library's own documentation writes them, with no code of audiobench's. All are endless.

They keep their workers from one epoch to the next, or else have no epochs.
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.fft
import scipy.signal
import soundfile
import soxr
import torch
import torchaudio
from threadpoolctl import threadpool_limits
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

RATE_HZ, HOP = 16_000, 160
Seconds = Iterator[float]  # the audio in each batch, as it comes


class _Features:
    def __init__(self, rate_hz: int) -> None:
        self._resample = torchaudio.transforms.Resample(rate_hz, RATE_HZ)
        self._mel = torchaudio.transforms.MelSpectrogram(
            RATE_HZ, 512, 400, HOP, n_mels=80, pad_mode="constant", norm="slaney", mel_scale="slaney"
        )

    def __call__(self, waveform: torch.Tensor) -> torch.Tensor:
        waveform = torchaudio.functional.preemphasis(self._resample(waveform))
        features = torch.log(self._mel(waveform[0]) + 2**-24)
        return ((features - features.mean(1, keepdim=True)) / (features.std(1, keepdim=True) + 1e-5)).T


class _Clips(Dataset[Any]):
    def __init__(self, files: list[Path], prepare: Callable[[Path], Any]) -> None:
        self._files, self._prepare = files, prepare

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        return self._prepare(self._files[index])


def _read(file: Path | io.BytesIO) -> tuple[torch.Tensor, int]:
    samples, rate_hz = soundfile.read(file, dtype="float32", always_2d=True)
    return torch.from_numpy(samples).T, rate_hz


def _pad(clips: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence(clips, batch_first=True), torch.tensor([len(clip) for clip in clips])


def plain_torchaudio(files: list[Path], batch_size: int, workers: int, *, own_load: bool = False) -> Seconds:
    features, load = _Features(soundfile.info(files[0]).samplerate), torchaudio.load if own_load else _read
    return _epochs(_Clips(files, lambda file: features(load(file)[0])), batch_size, workers)


def _epochs(dataset: Dataset[Any], batch_size: int, workers: int, collate: Callable[..., Any] = _pad) -> Seconds:
    loader = DataLoader(dataset, batch_size, True, num_workers=workers, collate_fn=collate, persistent_workers=True)
    while True:
        for _, lengths in loader:
            yield int(lengths.sum()) * HOP / RATE_HZ


def tuned_numpy(files: list[Path], batch_size: int, workers: int) -> Seconds:
    """Int16 reads, scipy.fft in blocks that stay in the cache, and a mel product."""
    filters = torchaudio.functional.melscale_fbanks(257, 0, RATE_HZ / 2, 80, RATE_HZ, "slaney", "slaney").numpy()
    window, block = np.hanning(400).astype(np.float32), np.zeros((128, 512), np.float32)

    def features(file: Path) -> torch.Tensor:
        is_pcm = file.suffix in (".wav", ".flac")
        samples, rate_hz = soundfile.read(file, dtype="int16" if is_pcm else "float32")
        samples = samples * np.float32(2**-15) if is_pcm else samples
        samples = samples if rate_hz == RATE_HZ else soxr.resample(samples, rate_hz, RATE_HZ)
        padded = np.pad(samples, 200)
        padded[201:-200] -= np.float32(0.97) * samples[:-1]
        frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::HOP][: len(samples) // HOP]
        bands = np.empty((len(frames), 80), np.float32)
        for start in range(0, len(frames), len(block)):
            count = len(part := frames[start : start + len(block)])
            np.multiply(part, window, out=block[:count, :400])
            parts = np.square(scipy.fft.rfft(block[:count]).view(np.float32))
            np.matmul(parts[:, ::2] + parts[:, 1::2], filters, out=bands[start : start + count])
        np.log(np.add(bands, np.float32(2**-24), out=bands), out=bands)
        bands -= bands.mean(0)
        bands /= np.sqrt(np.einsum("tf,tf->f", bands, bands) / (len(bands) - 1)) + np.float32(1e-5)
        return torch.from_numpy(bands)

    threadpool_limits(1)
    return _epochs(_Clips(files, features), batch_size, workers)


def whisper_extractor(files: list[Path], batch_size: int, workers: int, *, by_batch: bool) -> Seconds:
    """Hugging Face's WhisperFeatureExtractor, in the workers."""
    from transformers import WhisperFeatureExtractor

    extract = partial(WhisperFeatureExtractor(), sampling_rate=RATE_HZ, return_tensors="pt")

    def prepare(file: Path) -> Any:
        samples = soundfile.read(file, dtype="float32")[0]
        return samples if by_batch else extract(samples).input_features[0], len(samples) // HOP

    def collate(clips: list[Any]) -> Any:
        values, lengths = map(list, zip(*clips, strict=True))
        return extract(values).input_features if by_batch else default_collate(values), torch.tensor(lengths)

    return _epochs(_Clips(files, prepare), batch_size, workers, collate)


def plain_dali(files: list[Path], batch_size: int, workers: int) -> Seconds:
    from nvidia.dali import fn, math, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    def graph() -> Any:
        encoded, _ = fn.readers.file(files=list(map(str, files)), random_shuffle=True, initial_fill=64)
        audio, _ = fn.decoders.audio(encoded, dtype=types.FLOAT, downmix=True)
        if (rate_hz := soundfile.info(files[0]).samplerate) != RATE_HZ:  # without the filter, it would alias
            kernel = scipy.signal.firwin(63, 0.475 * RATE_HZ, fs=rate_hz, window=("kaiser", 6))
            row = fn.filter(fn.reshape(audio, shape=[1, -1]), kernel[None].astype(np.float32), border="constant")
            audio = fn.audio_resample(fn.reshape(row, shape=[-1]), in_rate=rate_hz, out_rate=RATE_HZ)
        power = fn.spectrogram(
            fn.preemphasis_filter(audio),
            nfft=512,
            window_length=400,
            window_step=HOP,
            window_fn=np.hanning(400).tolist(),
        )
        bands = fn.mel_filter_bank(power, sample_rate=RATE_HZ, nfilter=80)
        return fn.pad(fn.normalize(math.log(bands + 2**-24), axes=[1], ddof=1)), audio.shape()

    pipeline = pipeline_def(graph)(batch_size=batch_size, num_threads=workers, device_id=None)
    for (batch,) in DALIGenericIterator(pipeline, ["features", "samples"]):
        yield int(batch["samples"].sum()) / RATE_HZ


def lhotse_on_the_fly(files: list[Path], batch_size: int, workers: int) -> Seconds:
    """Its Kaldi filter bank, with no normalisation, which only spares it work."""
    from lhotse import CutSet, Fbank, Recording
    from lhotse.dataset import DynamicCutSampler, OnTheFlyFeatures

    class Features(Dataset[Any]):
        extract = OnTheFlyFeatures(Fbank(), use_batch_extract=False)  # its default is several times slower

        def __getitem__(self, cuts: Any) -> Any:
            return self.extract(cuts)

    cuts = CutSet.from_cuts(Recording.from_file(file).to_cut() for file in dict.fromkeys(files))
    cuts = cuts if cuts[0].sampling_rate == RATE_HZ else cuts.resample(RATE_HZ)
    sampler = DynamicCutSampler(cuts.repeat(), max_cuts=batch_size)
    for _, lengths in DataLoader(Features(), sampler=sampler, batch_size=None, num_workers=workers):
        yield int(lengths.sum()) * HOP / RATE_HZ


def datasets_streaming(files: list[Path], batch_size: int, workers: int, *, decodes: bool) -> Seconds:
    """Parquet or Arrow files. The library `decodes` with torchcodec, or else hands soundfile the bytes."""
    import datasets

    stream = datasets.load_dataset(files[0].suffix[1:], data_files=list(map(str, files)), split="train", streaming=True)
    features = _Features(RATE_HZ)

    def prepare(row: dict[str, Any]) -> dict[str, torch.Tensor]:
        audio = row["audio"]
        return {"features": features(audio.get_all_samples().data if decodes else _read(io.BytesIO(audio["bytes"]))[0])}

    stream = stream.cast_column("audio", datasets.Audio(decode=decodes)).repeat(None)
    stream = stream.map(prepare, remove_columns=["audio"])
    loader = DataLoader(
        stream, batch_size, num_workers=workers, collate_fn=lambda rows: _pad([row["features"] for row in rows])
    )
    for _, lengths in loader:
        yield int(lengths.sum()) * HOP / RATE_HZ
