"""Measure your own DataLoader and DDP step on every rank.

torchrun --nproc-per-node 2 examples/torchrun_job.py out/

The loader has a common fault, which the report names: no DistributedSampler, so all ranks read the same clips.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import audiobench


class Noise(Dataset[tuple[str, torch.Tensor]]):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        return f"clip-{index}", torch.randn(16_000)


def main(folder: str) -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16_000, 64).to(device))

    result = audiobench.measure(
        DataLoader(Noise(), batch_size=16, num_workers=1, pin_memory=on_gpu),
        lambda batch: model(batch[1]).square().mean().backward(),
        device=device,
        to_device=lambda batch: (batch[0], batch[1].to(device, non_blocking=True)),
        describe=lambda batch: (batch[0], [1.0] * len(batch[0])),
        seconds=3,
    )
    if dist.get_rank() == 0:
        result.save(folder)
        print(result.summary.verdict, *(finding.message for finding in result.findings), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
