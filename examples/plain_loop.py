"""Train a spoken-word classifier through build_loader, and watch the loop.

python examples/plain_loop.py data.path=digits/ backend=dali
torchrun --nproc-per-node 2 examples/plain_loop.py data.path=digits/

Each clip's transcript is its class. Under torchrun each rank gets its own share of the clips.
"""

import os
import sys
import zlib

import torch
import torch.distributed as dist
from torch import nn

import audiobench

EPOCHS, CLASSES = 15, 256


class Classifier(nn.Module):
    def __init__(self, bins: int = 80) -> None:
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(bins, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, 64, 5, padding=2))
        self.head = nn.Linear(64, CLASSES)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        is_padding = torch.arange(features.shape[2], device=features.device) >= lengths[:, None, None]
        logits: torch.Tensor = self.head(self.frames(features).masked_fill(is_padding, -torch.inf).amax(2))
        return logits


def main(overrides: list[str]) -> None:
    on_gpu = torch.cuda.is_available() and "device=cpu" not in overrides
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model: nn.Module = Classifier().to(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    with audiobench.watch(audiobench.build_loader(*overrides)) as loader:
        for epoch in range(EPOCHS):
            losses = []
            for batch in loader:
                words = [zlib.crc32((text or "").encode()) % CLASSES for text in batch.texts]
                logits = model(batch.features, batch.lengths.to(device))
                loss = nn.functional.cross_entropy(logits, torch.tensor(words, device=device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
        print(loader.summary())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
