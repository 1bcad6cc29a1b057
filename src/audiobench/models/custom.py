"""`model=custom`: the user's own module or step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from audiobench.backends.batch import Batch
from audiobench.errors import InputError
from audiobench.models.training import Training
from audiobench.nested import arrays_in


class ModuleStep(Training):
    """Forward, backward and AdamW. The loss is a scalar that the module returns, or its output's mean square."""

    def loss(self, batch: Batch) -> torch.Tensor:
        given = (batch.features, batch.lengths.to(self.device, non_blocking=True))
        with self.autocast():
            output = self.forward(*(given if batch.collated is None else (batch.collated,)))
        tensors = [
            tensor for _, tensor in arrays_in(output) if isinstance(tensor, torch.Tensor) and tensor.requires_grad
        ]
        if not tensors:
            raise InputError(
                "model=custom: the module returned no tensor that has a gradient, so it cannot be trained."
            )
        return next((tensor for tensor in tensors if tensor.ndim == 0), tensors[0].float().square().mean())


def custom_step(built: Any, device: torch.device) -> tuple[Callable[[Batch], object], Any]:
    """Give the step, and the object that may have a `model` and an `optimizer` for the placement check."""
    if isinstance(built, nn.Module):
        if not any(parameter.requires_grad for parameter in built.parameters()):
            raise InputError("model=custom: the module has no parameters to train. Give a plain callable instead.")
        step = ModuleStep(built, device, may_skip_parameters=True)
        return step, step
    return lambda batch: built(batch if batch.collated is None else batch.collated), built
