"""`gated.py WORK WORKERS BATCH_SIZE MORE`: a loader that does a share `MORE` of its work twice."""

import io
import sys

import numpy as np
import soundfile
import soxr
import torch

RATE_HZ = 16_000
PARTS = 25  # of a clip, which take equally long
SAMPLES = 4000  # in each
NOISE = 0.1 * np.random.default_rng(0).standard_normal(12 * SAMPLES).astype(np.float32)
FLAC = io.BytesIO()
soundfile.write(FLAC, NOISE[:SAMPLES], RATE_HZ, format="FLAC")
FILTERS = torch.rand(80, 257, generator=torch.Generator().manual_seed(0))


def flac() -> float:
    return float(soundfile.read(io.BytesIO(FLAC.getvalue()), dtype="float32")[0][0])


def python() -> float:
    mean = 0.0
    for sample in NOISE[:SAMPLES].tolist():
        mean += 0.005 * (sample - mean)
    return mean


def mel() -> float:
    spectrum = torch.stft(
        torch.from_numpy(NOISE[:SAMPLES]), 512, 160, window=torch.hann_window(512), return_complex=True
    )
    return float((FILTERS @ spectrum.abs()).log1p().mean())


def resample() -> float:
    return float(soxr.resample(NOISE[: 3 * SAMPLES], 44_100, RATE_HZ)[0])


class Clips(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, work: str, more: float) -> None:
        self.work = globals()[work]
        self.repeated_parts = round(more * PARTS)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        parts = [self.work() for _ in range(PARTS + self.repeated_parts)]
        return torch.tensor([index, *parts[:PARTS]])


if __name__ == "__main__":
    work, workers, batch_size, more = sys.argv[1:]
    torch.set_num_threads(1)
    model = torch.nn.Linear(PARTS + 1, 1)
    for batch in torch.utils.data.DataLoader(Clips(work, float(more)), int(batch_size), True, num_workers=int(workers)):
        model(batch).sum().backward()
