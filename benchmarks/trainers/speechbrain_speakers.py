"""A small x-vector under SpeechBrain's Brain, which augments each batch in the step, as its recipes do."""

from functools import partial
from typing import Any

import soundfile
import torch
from speechbrain import Brain
from speechbrain.augment.augmenter import Augmenter
from speechbrain.augment.time_domain import DropChunk, DropFreq, SpeedPerturb
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.Xvector import Xvector


class Clips(torch.utils.data.Dataset[tuple[Any, int]]):
    def __len__(self) -> int:
        return 8000

    def __getitem__(self, number: int) -> tuple[Any, int]:
        return soundfile.read(f"{number % 32}.mp3", 48_000, dtype="float32")[0], number % 4


class Speakers(Brain):  # type: ignore[misc]
    def compute_forward(self, batch: Any, stage: object) -> Any:
        waves, lengths = self.hparams.augment(batch[0], torch.ones(len(batch[0])))
        features = self.modules.features(waves)
        return self.modules.encoder(features, lengths)

    def compute_objectives(self, predictions: Any, batch: Any, stage: object) -> Any:
        return torch.nn.functional.cross_entropy(predictions[:, 0], batch[1])


if __name__ == "__main__":
    augment = Augmenter(
        min_augmentations=3, max_augmentations=3, augmentations=[SpeedPerturb(16_000), DropFreq(), DropChunk()]
    )
    encoder = Xvector(in_channels=40, tdnn_channels=[64] * 5, lin_neurons=4)
    brain = Speakers(
        {"features": Fbank(), "encoder": encoder}, partial(torch.optim.Adam, lr=1e-4), {"augment": augment}
    )
    brain.fit(range(100), Clips(), train_loader_kwargs={"batch_size": 8, "num_workers": 1, "shuffle": True})
