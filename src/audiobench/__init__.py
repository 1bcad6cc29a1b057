"""Is data loading the bottleneck of your speech training, why, and what should change?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from audiobench.errors import InputError, PlacementError

if TYPE_CHECKING:
    from audiobench.loading import build_loader
    from audiobench.ranks.placement import check_placement
    from audiobench.result.saved import load_result
    from audiobench.timing.measure import measure
    from audiobench.timing.watching import watch
    from audiobench.tuning.suggest import suggest_batch_size, suggest_num_workers

__all__ = [
    "InputError",
    "PlacementError",
    "build_loader",
    "check_placement",
    "load_result",
    "measure",
    "suggest_batch_size",
    "suggest_num_workers",
    "watch",
]

# Imported on first use, so that `import audiobench` does not pay for torch.
_HOMES = {
    "build_loader": "audiobench.loading",
    "check_placement": "audiobench.ranks.placement",
    "load_result": "audiobench.result.saved",
    "measure": "audiobench.timing.measure",
    "suggest_batch_size": "audiobench.tuning.suggest",
    "suggest_num_workers": "audiobench.tuning.suggest",
    "watch": "audiobench.timing.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'audiobench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
