"""`backend.decoder`: a clip to its samples, as [channels, frames], and their rate."""

from collections.abc import Callable
from importlib import import_module

import torch

from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError

Decoder = Callable[[Clip, bytes | None], tuple[torch.Tensor, int]]


def find_decoder(name: str) -> Decoder:
    if name == "soundfile":
        return _soundfile
    try:
        import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"backend.decoder=torchcodec cannot load: {str(error).strip().splitlines()[0]}\n"
            "It needs FFmpeg's shared libraries, and the torchcodec that matches torch: pip install torchcodec."
        ) from None
    return _torchcodec


def _soundfile(clip: Clip, encoded: bytes | None) -> tuple[torch.Tensor, int]:
    samples, rate_hz = audio.decode(clip, encoded)
    return torch.from_numpy(samples).T, rate_hz


def _torchcodec(clip: Clip, encoded: bytes | None) -> tuple[torch.Tensor, int]:
    from torchcodec.decoders import AudioDecoder

    if encoded is None and not clip.source.local_file:
        encoded = audio.read_recording(clip)
    # With a header that is not ordinary, it would not say that a file is cut short.
    if clip.perturbation or clip.frame_rate_hz or not audio.ordinary_header(clip, encoded):
        return _soundfile(clip, encoded)
    try:
        decoder = AudioDecoder(clip.source.path if encoded is None else encoded)
        # The span is whole samples, as for soundfile. A lossy stream may not start at time zero.
        rate_hz = decoder.metadata.sample_rate
        zero_s = decoder.metadata.begin_stream_seconds or 0.0
        start_s = zero_s + int(clip.offset_seconds * rate_hz) / rate_hz
        stop_s = start_s + int(clip.duration_seconds * rate_hz) / rate_hz if clip.duration_seconds else None
        samples = decoder.get_samples_played_in_range(start_s, stop_s) if clip.is_segment else decoder.get_all_samples()
    except (RuntimeError, ValueError) as error:
        audio.decode(clip, encoded)  # if the clip is at fault, this says how
        raise InputError(
            f"torchcodec cannot decode {clip.source.location}: {error}\nUse backend.decoder=soundfile."
        ) from None
    audio.require_stated_length(clip, samples.data.shape[1] / samples.sample_rate)
    return samples.data if clip.channel is None else samples.data[[clip.channel]], samples.sample_rate
