"""Lightning, with the loader's arguments in a YAML file."""

import sys
from pathlib import Path
from typing import Any

import lightning
import torch
import yaml
from costs import Clips, Model


class Task(lightning.LightningModule):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.model = Model(config["step_ms"])

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(
            Clips(self.config["work"]),
            batch_size=8,
            shuffle=True,
            num_workers=self.config["num_workers"],
        )

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 1e-3)


lightning.Trainer(accelerator="cpu", max_epochs=100).fit(Task(yaml.safe_load(Path(sys.argv[1]).read_text())))
