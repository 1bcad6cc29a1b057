"""An ordinary script that trains a small CTC model. It knows nothing of audiobench, and its loader is needlessly slow.

docs/tutorial.md finds out why:

    audiobench profile examples/train.py
"""

import argparse
import io

import numpy as np
import soundfile
import torch
import torchaudio
from torch import nn
from torch.utils.data import DataLoader, Dataset

RATE = 16_000
TOKENS = 32


def recording(seconds: float, seed: int) -> bytes:
    """Stand in for a FLAC file on disk, so that there is nothing to download."""
    file = io.BytesIO()
    samples = np.random.default_rng(seed).normal(0, 0.05, round(seconds * RATE))
    soundfile.write(file, samples, RATE, format="FLAC")
    return file.getvalue()


class Speech(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Utterances of 3 to 8 seconds, each mixed with a piece of a long recording of noise."""

    def __init__(self) -> None:
        self.utterances = [recording(3 + number / 8, number) for number in range(40)]
        self.noise = recording(90, 40)
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, n_fft=400, hop_length=160, n_mels=64)

    def __len__(self) -> int:
        return 100_000

    def add_noise(self, speech: np.ndarray, start: int) -> np.ndarray:
        noise = soundfile.read(io.BytesIO(self.noise), dtype="float32")[0][start : start + len(speech)]
        return np.asarray(speech + 0.1 * noise)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        random = np.random.default_rng(index)
        speech, _ = soundfile.read(io.BytesIO(self.utterances[index % 40]), dtype="float32")
        speech = self.add_noise(speech, int(random.integers(80 * RATE)))
        return self.mel(torch.from_numpy(speech)).log1p().T, torch.from_numpy(random.integers(1, TOKENS, 20))


def collate(clips: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, torch.Tensor]:
    features = [clip for clip, _ in clips]
    return {
        "features": nn.utils.rnn.pad_sequence(features, batch_first=True).transpose(1, 2),
        "feature_lengths": torch.tensor([len(clip) for clip in features]),
        "tokens": torch.stack([tokens for _, tokens in clips]),
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [nn.Conv1d(64, 160, 4, stride=4), nn.ReLU(), nn.Conv1d(160, 160, 9, padding=4), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv1d(160, TOKENS, 1), nn.LogSoftmax(1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
    loader = DataLoader(Speech(), batch_size=8, shuffle=True, num_workers=arguments.workers, collate_fn=collate)
    for batch in loader:
        scores = model(batch["features"].to(device)).permute(2, 0, 1)
        tokens = batch["tokens"].to(device)
        loss = nn.functional.ctc_loss(scores, tokens, batch["feature_lengths"] // 4, torch.full([len(tokens)], 20))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
