"""What a stage states of itself: what it takes and gives, what data it owns, and its form in each backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from audiobench.corpus.catalog import Catalog
from audiobench.corpus.discover import discover
from audiobench.errors import InputError
from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, ClipTransform, Device, Generator, Padded
from audiobench.schema import Section

Kind = Literal["encoded", "channels", "mono", "waveform", "power", "mel", "log", "frames"]
FRAMES: tuple[Kind, ...] = ("power", "mel", "log", "frames")
Form = Literal["reference_form", "torch_form", "batched_form", "dali_form"]
Values = NDArray[np.float64]  # one clip, as [F, T]

# The ranges of options.
Bands = Annotated[int, Field(ge=1, le=4096)]
Factor = Annotated[float, Field(ge=-(10**6), le=10**6)]
Level = Annotated[float, Field(ge=0, le=10**6)]
PositiveLevel = Annotated[float, Field(gt=0, le=10**6)]
Decibels = Annotated[float, Field(ge=-200, le=200)]
Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Signal:
    """What lies between two stages: one clip, as [F, T]. A waveform is mono, at the pipeline's rate, with F = 1."""

    kind: Kind = "encoded"
    bins: int = 1  # F
    rate_hz: float = 0.0  # of T: samples or frames a second; 0 while it is each clip's own
    fixed_seconds: float | None = None  # the length that every clip has been given


class Surroundings(Protocol):
    """What a stage may ask of the pipeline that it is in."""

    @property
    def rate_hz(self) -> int:
        """The rate of its waveforms."""

    @property
    def data(self) -> Mapping[str, Catalog]:
        """The corpora that its stages own, by the stage's name."""

    @property
    def fused_mel(self) -> "Stage | None":
        """The mel stage, if nothing comes between it and the spectrogram."""

    def before(self, stage: "Stage") -> Signal:
        """Give what `stage` takes."""


class Stage(Section):
    """One step of preprocessing, whose fields are its config keys.

    It needs a `torch_form` or a `batched_form`, and either serves every torch backend. The other forms are optional.
    """

    name: ClassVar[str]
    takes: ClassVar[tuple[Kind, ...]]
    is_random: ClassVar[bool] = False  # it draws afresh for each clip, so parity is judged with it off, or `pinned`
    follows: ClassVar[tuple[str, ...]] = ()  # wherever it is written, it goes right after the last of these

    def gives(self, signal: Signal) -> Signal:
        """Give its output, given its input. It raises InputError if its options do not suit that input."""
        return signal

    def length(self, before: int) -> int:
        """Give t of its output, given T of its input, where that depends on nothing else."""
        return before

    @property
    def retimes(self) -> bool:
        """Whether it cuts or stretches the audio when it changes T, as opposed to changing the frame rate."""
        return False

    @property
    def data_path(self) -> str | None:
        """A corpus that it draws on, such as noise. It is opened once, and found as `pipeline.data[name]`."""
        return None

    def open_data(self, cache_dir: str | None) -> Catalog | None:
        return discover(self.data_path) if self.data_path else None

    def pinned(self) -> "Stage | None":
        """Give a form of the stage that does the same to every clip. A random one has none by default."""
        return None if self.is_random else self

    def has(self, form: Form) -> bool:
        return getattr(type(self), form) is not getattr(Stage, form)

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        """Do the stage in plain NumPy and double precision, as the parity gate's yardstick.

        It shares no arithmetic with the other forms, so that when two of them differ, it can say which is wrong.
        """
        raise NotImplementedError(f"The stage {self.name} has no reference form.")

    def torch_form(self, pipeline: Surroundings, rng: Generator) -> ClipTransform:
        """Give a function from one clip's tensor to another. By default it is the batched form, on a batch of one."""
        import torch

        transform = self.batched_form(pipeline, torch.device("cpu"))
        return lambda signal: transform(Padded(signal[None], torch.tensor(signal.shape[1:]), rng))[0]

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        """Give a function of a padded batch, which keeps no part of it. A stage that has one can run on the GPU."""
        raise NotImplementedError(f"The stage {self.name} needs a torch_form or a batched_form.")

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        """Add the stage's operators to DALI's graph."""
        raise NotImplementedError(f"The stage {self.name} has no DALI form.")

    def require_dali_form(self) -> None:
        if not self.has("dali_form"):
            raise InputError(f"pipeline.{self.name} has no DALI form. Use a torch backend.")
