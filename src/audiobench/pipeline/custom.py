"""The user's own stage."""

from typing import Any

from pydantic import Field, InstanceOf, PositiveInt

from audiobench.pipeline.stages import Stage
from audiobench.target import Target


class Custom(Stage):
    """A callable from one clip's `[F, T]` tensor to another. It may stand anywhere after `resample`."""

    follows = ()
    key: str
    target: InstanceOf[Target]
    bins_after: PositiveInt | None = Field(None, alias="_bins_")  # if it changes F

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.key

    def bins(self, before: int) -> int:
        return self.bins_after or before

    def build(self) -> Any:
        return self.target.build()
