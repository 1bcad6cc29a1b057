"""The placement check: is everything of this rank on this rank's device? It only looks, and moves nothing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from audiobench.checks import tensors
from audiobench.distributed.devices import rank_device
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError, PlacementError
from audiobench.host.gpus import GpuView, view_gpus
from audiobench.result.checks import Placement

NAMED_PER_GROUP = 3  # a model on the wrong device has hundreds of tensors there, for one reason

_FIXES = {
    "parameters": "Call model.to('{device}') before wrapping it in DDP or building the optimizer.",
    "buffers": "Call model.to('{device}') after the buffer is registered.",
    "tensor attributes": "model.to() skips plain attributes. Use register_buffer, or nn.ModuleList for modules.",
    "optimizer state": "Build the optimizer after moving the model, and load its state after that.",
    "batch": "Build the loader for {device}, or copy the batch there before the step.",
}


def inspect_placement(
    model: torch.nn.Module | None,
    batch: Any,
    device: str | torch.device | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loader: Any = None,
    on_host: Collection[str] = (),
) -> list[Placement]:
    """Say where each thing was found. `audiobench.check_placement` describes the arguments."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise InputError(f"The model must be a torch.nn.Module or None, and is a {type(model).__name__}.")
    place = find_place()
    inspector = _Inspector(place.rank, _expected(device))
    rows: list[Placement] = []
    if gpus := view_gpus(inspector.device):
        # One process may well drive cuda:1 without making it current. A rank may not: NCCL uses the current device.
        rows += inspector.gpu(gpus, must_be_current=device is None or place.local_rank is not None)
    rows += inspector.dali(loader)
    groups: dict[str, Iterator[tensors.NamedTensor]] = {}
    if model is not None:
        groups["parameters"] = tensors.parameters_of(model)
        groups["buffers"] = tensors.buffers_of(model)
        groups["tensor attributes"] = tensors.attributes_of(model)
    if optimizer is not None:
        groups["optimizer state"] = tensors.state_of(optimizer)
    groups["batch"] = tensors.tensors_of(batch)
    for group, found in groups.items():
        rows += inspector.group(group, list(found), on_host)
    return rows


def raise_on_fault(rows: list[Placement]) -> None:
    if faults := [row for row in rows if row.status == "fault"]:
        raise PlacementError("\n".join(map(str, faults)))


def _expected(device: str | torch.device | None) -> torch.device:
    try:
        given = torch.device(device) if device not in (None, "auto") else None
    except RuntimeError:
        raise InputError(f"{device!r} is not a device. Use cpu, cuda or cuda:N.") from None
    if given is None or (given.type == "cuda" and given.index is None):
        return rank_device(str(given or "auto"))
    return torch.device("cpu") if given.type == "cpu" else given


@dataclass(frozen=True)
class _Inspector:
    rank: int
    device: torch.device

    def group(self, group: str, found: list[tensors.NamedTensor], on_host: Collection[str]) -> Iterator[Placement]:
        def is_placed(tensor: tensors.NamedTensor) -> bool:
            return tensor.device == self.device or (
                tensor.device.type == "cpu" and (tensor.host_is_fine or tensor.name in on_host)
            )

        astray = [tensor for tensor in found if not is_placed(tensor)]
        fix = _FIXES[group].format(device=self.device)
        for tensor in astray[:NAMED_PER_GROUP]:
            yield self._row(tensor.name, str(tensor.device), "fault", fix)
        if rest := astray[NAMED_PER_GROUP:]:
            yield self._row(f"the rest of the {group} ({len(rest)} more)", _devices(rest), "fault", fix)
        if found and not astray:
            at_home = all(tensor.device == self.device for tensor in found)
            note = "" if at_home else "Lengths and scalars belong on the host."
            yield self._row(f"{group} ({len(found)})", _devices(found), "ok", note)

    def dali(self, loader: Any) -> Iterator[Placement]:
        """DALI's iterators keep their pipelines in `_pipes`, and so does our loader."""
        for pipeline in [loader] if hasattr(loader, "device_id") else getattr(loader, "_pipes", []):
            index = pipeline.device_id
            found = "cpu" if index is None or index < 0 else f"cuda:{index}"  # a CPU pipeline can feed any device
            if found in ("cpu", str(self.device)):
                yield self._row("DALI pipeline", found, "ok")
            else:
                fix = f"Build the pipeline once the rank is known, with device_id={self.device.index}."
                yield self._row("DALI pipeline", found, "fault", fix)

    def gpu(self, gpus: GpuView, must_be_current: bool) -> Iterator[Placement]:
        if gpus.current == self.device.index:
            yield self._row("current CUDA device", str(self.device), "ok")
        else:
            fix = f"Call torch.cuda.set_device({self.device.index}) before anything else uses CUDA."
            current = f"cuda:{gpus.current}"
            yield self._row("current CUDA device", current, "fault" if must_be_current else "warning", fix)

        if gpus.uuid is None:
            note = "Could not look: this torch gives no UUID, and NVML is not available."
            yield Placement(self.rank, "this process", "unknown", "a GPU of its own", "unchecked", note)
        elif sharers := _ranks_sharing(gpus.uuid, self.rank):
            found = f"{gpus.uuid} together with rank {', '.join(map(str, sharers))}"
            fix = "Give each rank cuda:LOCAL_RANK, or a CUDA_VISIBLE_DEVICES of its own; start no more ranks than GPUs."
            yield Placement(self.rank, "this process", found, "a GPU of its own", "fault", fix)
        else:
            yield Placement(self.rank, "this process", gpus.uuid, "a GPU of its own", "ok")

        item = "CUDA context"
        if gpus.visible == 1:
            yield self._row(item, str(self.device), "ok", "Only one GPU is visible.")
        elif gpus.contexts is None or gpus.uuid is None:
            yield self._row(item, "unknown", "unchecked", "Could not look: NVML is not available.")
        elif gpus.uuid not in gpus.contexts:
            note = "Could not look: NVML does not list this process, as is usual inside a container."
            yield self._row(item, "unknown", "unchecked", note)
        elif stray := gpus.contexts - {gpus.uuid}:
            fix = "It holds memory there. Call set_device first, and give torch.load a map_location."
            yield Placement(self.rank, "a stray CUDA context", ", ".join(sorted(stray)), gpus.uuid, "warning", fix)
        else:
            yield self._row(item, str(self.device), "ok")

    def _row(
        self, item: str, found: str, status: Literal["ok", "warning", "fault", "unchecked"], note: str = ""
    ) -> Placement:
        return Placement(self.rank, item, found, str(self.device), status, note)


def _devices(found: list[tensors.NamedTensor]) -> str:
    return ", ".join(dict.fromkeys(str(tensor.device) for tensor in found))


def _ranks_sharing(uuid: str, rank: int) -> list[int]:
    """Ranks leave their GPU's UUID in the job's store. Of two on one GPU, at least the later finds the other's."""
    if not dist.is_available() or not dist.is_initialized():
        return []
    store = dist.PrefixStore("audiobench/gpu", dist.distributed_c10d._get_default_store())
    store.set(str(rank), uuid)
    others = (other for other in range(dist.get_world_size()) if other != rank and store.check([str(other)]))
    return [other for other in others if store.get(str(other)).decode() == uuid]
