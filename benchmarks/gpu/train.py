"""A training script with a slow dataset: `train.py FRAMEWORK DEVICE CLIP_MS [STEPS]`. No code is audiobench's.

Given STEPS, it prints the ms that a step takes once training has settled, and ends.
"""

import sys
import time
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

FRAMEWORK, DEVICE, CLIP_MS = sys.argv[1], sys.argv[2], float(sys.argv[3])
TIMED_STEPS = int(sys.argv[4]) if sys.argv[4:] else None
BATCH_SIZE, WORKERS, SETTLING_STEPS = 4, 1, 10
STEP_MS, CYCLES_PER_MS = 40, 1_500_000  # of a GPU at 1.5 GHz; the plain run finds the true step


class Clips(Dataset[dict[str, torch.Tensor]]):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        time.sleep(CLIP_MS / 1e3)
        return {"audio": torch.randn(16_000)}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frames = torch.nn.Conv1d(1, 8, 400, 160)
        self.steps = 0
        self.start_s = 0.0

    def forward(self, audio: torch.Tensor) -> dict[str, torch.Tensor]:
        if TIMED_STEPS:
            self._time_steps(TIMED_STEPS)
        if audio.is_cuda:
            torch.cuda._sleep(STEP_MS * CYCLES_PER_MS)  # occupies the GPU, while the host runs ahead
        else:
            time.sleep(STEP_MS / 1e3)
        return {"loss": self.frames(audio[:, None]).square().mean()}

    def _time_steps(self, steps: int) -> None:
        self.steps += 1
        if self.steps not in (SETTLING_STEPS, SETTLING_STEPS + steps):
            return
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        if self.steps == SETTLING_STEPS:
            self.start_s = time.perf_counter()
            return
        print(f"\nstep_ms={1e3 * (time.perf_counter() - self.start_s) / steps}", flush=True)
        sys.exit(0)


def new_loader() -> DataLoader[dict[str, torch.Tensor]]:
    return DataLoader(Clips(), BATCH_SIZE, shuffle=True, num_workers=WORKERS, pin_memory=DEVICE == "cuda")


def in_a_plain_loop() -> None:
    model = Model().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in new_loader():
        model(batch["audio"].to(DEVICE, non_blocking=True))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def with_lightning() -> None:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 1e-3)

    lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, barebones=True).fit(Task(), new_loader())


def with_trainer() -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "checkpoints",
        use_cpu=DEVICE == "cpu",
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=WORKERS,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(Model(), arguments, train_dataset=Clips()).train()


if __name__ == "__main__":
    {"torch": in_a_plain_loop, "lightning": with_lightning, "transformers": with_trainer}[FRAMEWORK]()
