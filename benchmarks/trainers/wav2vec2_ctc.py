"""A small Wav2Vec2 under Hugging Face's Trainer, whose dataset decodes and resamples in the training process."""

from typing import Any

import soundfile
import soxr
import torch
from transformers import Trainer, TrainingArguments, Wav2Vec2Config, Wav2Vec2ForCTC


class Clips(torch.utils.data.Dataset[dict[str, Any]]):
    def __len__(self) -> int:
        return 8000

    def __getitem__(self, number: int) -> dict[str, Any]:
        wave, rate_hz = soundfile.read(f"{number % 32}.mp3", dtype="float32")
        return {"input_values": soxr.resample(wave, rate_hz, 16_000), "labels": torch.arange(1, 11)}


if __name__ == "__main__":
    sizes: dict[str, Any] = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "conv_dim": [8] * 7}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(num_hidden_layers=1, layerdrop=0.0, **sizes))
    arguments = TrainingArguments("run", num_train_epochs=100, save_strategy="no", report_to=[], use_cpu=True)
    Trainer(model, arguments, train_dataset=Clips()).train()
