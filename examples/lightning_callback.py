"""Log a Lightning trainer's wait for data, and save a report.

python examples/lightning_callback.py out/
"""

import sys

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from audiobench.lightning import WatchCallback


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16_000, 8)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.square(self.layer(batch[0])).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(folder: str) -> None:
    watching = WatchCallback(report_dir=folder)
    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        callbacks=[watching],
        logger=CSVLogger(folder),
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(320, 16_000)), batch_size=16))
    print(watching.summary())


if __name__ == "__main__":
    main(sys.argv[1])
