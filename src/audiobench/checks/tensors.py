"""Every tensor of a model, an optimizer and a batch, and whether it may stay on the host."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from audiobench.nested import arrays_in

_LENGTHS = re.compile(r"len(gth)?s?(?![a-z])|durations?|seconds", re.IGNORECASE)
_LABELS = re.compile(r"label|target|token|class|speaker|(input|decoder)_ids", re.IGNORECASE)


@dataclass(frozen=True)
class NamedTensor:
    name: str
    device: torch.device
    host_is_fine: bool


def parameters_of(model: torch.nn.Module) -> Iterator[NamedTensor]:
    return (NamedTensor(f"model.{name}", tensor.device, False) for name, tensor in model.named_parameters())


def buffers_of(model: torch.nn.Module) -> Iterator[NamedTensor]:
    return (_found(f"model.{name}", tensor) for name, tensor in model.named_buffers())


def attributes_of(model: torch.nn.Module) -> Iterator[NamedTensor]:
    """Find tensors that `model.to()` leaves behind: plain attributes, and modules kept in a plain list or dict."""
    seen = {id(known) for known in (*model.parameters(), *model.buffers(), *model.modules())}

    def search(name: str, value: Any) -> Iterator[NamedTensor]:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield _found(name, value)
        elif isinstance(value, torch.nn.Module):
            yield from inside(name, value)
        elif isinstance(value, Mapping | list | tuple):  # and no other object: a trainer leads on to the dataset
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from search(f"{name}[{key!r}]", child)

    def inside(name: str, module: torch.nn.Module) -> Iterator[NamedTensor]:
        members = {**vars(module), **module._parameters, **module._buffers, **module._modules}
        for key, child in members.items():
            if key not in ("_parameters", "_buffers", "_modules"):
                yield from search(f"{name}.{key}", child)

    for path, module in model.named_modules(prefix="model"):
        yield from inside(path, module)


def state_of(optimizer: torch.optim.Optimizer) -> Iterator[NamedTensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in enumerate(parameters):
        for name, tensor in _tensors_in(optimizer.state.get(parameter, {}), f"optimizer.state[{number}]"):
            yield _found(name, tensor)


def tensors_of(batch: Any) -> Iterator[NamedTensor]:
    for name, tensor in _tensors_in(batch, "batch"):
        yield NamedTensor(name, tensor.device, tensor.ndim == 0 or (tensor.ndim == 1 and _is_bookkeeping(name, tensor)))


def _is_bookkeeping(name: str, vector: torch.Tensor) -> bool:
    """Lengths, offsets and ids belong on the host, as do int32 CTC targets for cuDNN. Class labels do not."""
    key = re.split(r"[.\[]", name)[-1]
    if _LENGTHS.search(key):
        return True
    return vector.dtype == torch.int32 or (vector.dtype == torch.int64 and not _LABELS.search(key))


def _found(name: str, tensor: torch.Tensor) -> NamedTensor:
    return NamedTensor(
        name, tensor.device, tensor.ndim == 0
    )  # torch mixes host scalars, such as Adam's step, with anything


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    return ((path, array) for path, array in arrays_in(value, name) if isinstance(array, torch.Tensor))
