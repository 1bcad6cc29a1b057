"""The user's own stage."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import Field, InstanceOf, PositiveInt

from audiobench.config.target import Target
from audiobench.errors import InputError
from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.stage import FRAMES, Signal, Stage


class Custom(Stage):
    """A callable from one clip's `[F, T]` tensor to another. It may stand anywhere after `resample`."""

    takes = ("waveform", *FRAMES)
    key: str
    target: InstanceOf[Target]
    bins_after: PositiveInt | None = Field(None, alias="_bins_")  # if it changes F

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.key

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, bins=self.bins_after or signal.bins)

    @property
    def retimes(self) -> bool:
        return not self.bins_after  # one that changes the bins too is taken to stack frames

    def torch_form(self, pipeline: object, rng: object) -> Callable[[Any], Any]:
        return self.target.build()

    def dali_form(self, dali: Dali, pipeline: object, signal: Nodes) -> Nodes:
        values = self.target.build().dali(signal.values)  # type: ignore[attr-defined]
        return Nodes(dali, values, values.shape()[-1])

    def require_dali_form(self) -> None:
        if not callable(getattr(self.target.build(), "dali", None)):
            raise InputError(
                f"pipeline.{self.name} ({self.target.path}) has no DALI form. Use a torch backend, or give it a method "
                "dali(node) that returns a node."
            )
