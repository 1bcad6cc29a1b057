"""How a recipe was read. It is saved within a result's config."""

from dataclasses import dataclass, field
from typing import Literal

NEMO_ALIASES = (
    "NeMo's own DALI graph does not filter before it downsamples, so it aliases audio that is stored at a higher "
    "rate. audiobench's graph does filter"
)


NEMO_DALI_THREADS = 4


@dataclass(frozen=True)
class RecipeKey:
    key: str  # with its value
    outcome: Literal["mapped", "approximated", "left out"]
    how: str  # the overrides that it became, or why not


@dataclass(frozen=True)
class RecipeReading:
    keys: list[RecipeKey]
    loader: str  # the path of its train_ds, such as model.train_ds
    is_lhotse: bool
    is_tarred: bool
    on_gpu: list[str] = field(default_factory=list)  # the stages that NeMo runs there
    in_workers: list[str] = field(default_factory=list)  # and its augmentation, which it runs there
    deals_whole_tars: Literal["", "scatter", "replicate"] = ""  # to its workers; and whether ranks share them out
    doubts: list[str] = field(default_factory=list)  # why NeMo's own loader may cost more than was measured
