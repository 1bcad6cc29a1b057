"""An ordinary training script, which knows nothing of audiobench. One line of its dataset is needlessly slow.

audiobench profile examples/train.py --workers 1
"""

import argparse
import io

import numpy as np
import soundfile
import torch
import torchaudio
from torch import nn
from torch.utils.data import DataLoader, Dataset

RATE, WORDS = 16_000, 10


def remove_dc(samples: np.ndarray) -> np.ndarray:
    mean, filtered = 0.0, []
    for sample in samples.tolist():
        mean += 0.005 * (sample - mean)
        filtered.append(sample - mean)
    return np.array(filtered, np.float32)


class Tones(Dataset[tuple[torch.Tensor, int]]):
    """Four seconds of FLAC for each word: a tone of its own pitch."""

    def __init__(self) -> None:
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, n_fft=400, hop_length=160, n_mels=64)
        self.files = [io.BytesIO() for _ in range(WORDS)]
        for word, file in enumerate(self.files):
            soundfile.write(file, 0.1 * np.sin(0.1 * (word + 1) * np.arange(4 * RATE)), RATE, format="FLAC")

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        samples, _ = soundfile.read(io.BytesIO(self.files[index % WORDS].getvalue()), dtype="float32")
        waveform = torch.from_numpy(remove_dc(samples))
        return self.mel(waveform).log1p(), index % WORDS


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [nn.Conv1d(64, 128, 5), nn.ReLU(), nn.Conv1d(128, 128, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, WORDS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
    for features, words in DataLoader(Tones(), batch_size=8, shuffle=True, num_workers=arguments.workers):
        loss = nn.functional.cross_entropy(model(features.to(device)), words.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), "tones.pt")


if __name__ == "__main__":
    main()
