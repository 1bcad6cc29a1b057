"""Steps by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from audiobench.backends.batch import Batch
from audiobench.config.settings import Settings
from audiobench.errors import InputError
from audiobench.models.custom import custom_step
from audiobench.models.emulated import EmulatedStep
from audiobench.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class Trainer:
    name: str
    step: Callable[[Batch], object]
    emulated: Literal["no", "sleep", "busy"] = "no"
    model: torch.nn.Module | None = None
    optimizer: torch.optim.Optimizer | None = None


def build_trainer(settings: Settings, pipeline: Pipeline, device: torch.device) -> Trainer:
    name = settings.model.name
    on_gpu = device.type == "cuda"
    if name == "emulated":
        is_busy = on_gpu or settings.model.host_share > 0
        return Trainer(name, EmulatedStep(settings.model, pipeline, device), "busy" if is_busy else "sleep")
    torch.manual_seed(settings.seed)
    if target := settings.model.target:
        own, owner = custom_step(target.build(), device)
        model = getattr(owner, "model", None)
        optimizer = getattr(owner, "optimizer", None)
        return Trainer(
            target.path,
            own,
            model=model if isinstance(model, torch.nn.Module) else None,
            optimizer=optimizer if isinstance(optimizer, torch.optim.Optimizer) else None,
        )
    if settings.loader.collate:
        raise InputError(f"model={name} cannot read your collate function's batches. Use model=custom or emulated.")
    try:
        from audiobench.models.conformer import ConformerStep
    except (ImportError, OSError) as error:
        raise InputError(
            f"model={name} cannot load: {error}.\nInstall a torchaudio that matches torch, or use model=emulated."
        ) from None
    if name == "auto":
        name = "conformer_large" if on_gpu else "conformer_tiny"
    step = ConformerStep(name, pipeline, device)
    return Trainer(name, step, model=step.model, optimizer=step.optimizer)
