"""A training step around any module."""

import torch
from torch import nn

from audiobench.backends.batch import Batch


class Training:
    """DDP under torchrun, bf16 autocast where it is fast, and AdamW. A subclass says what the loss is."""

    def __init__(self, model: nn.Module, device: torch.device, *, may_skip_parameters: bool = False) -> None:
        self.device = device
        self.model = model.to(device)
        self.forward: nn.Module = self.model
        on_gpu = device.type == "cuda"
        if torch.distributed.is_initialized():
            self.forward = nn.parallel.DistributedDataParallel(
                self.model, device_ids=[device] if on_gpu else None, find_unused_parameters=may_skip_parameters
            )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=on_gpu)
        # Before Ampere, bf16 is emulated and would make the step slower than anyone's training.
        self._bf16 = on_gpu and torch.cuda.get_device_capability(device)[0] >= 8

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16)

    def loss(self, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def __call__(self, batch: Batch) -> torch.Tensor:
        loss = self.loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()
