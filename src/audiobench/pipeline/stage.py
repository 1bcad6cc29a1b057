"""What a stage states of itself: what it takes and gives, whether it is random, and what data it owns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from audiobench.corpus.catalog import Catalog
from audiobench.corpus.discover import discover
from audiobench.errors import InputError
from audiobench.schema import Section

if TYPE_CHECKING:
    import torch


Kind = Literal["encoded", "channels", "mono", "waveform", "power", "mel", "log", "frames"]
FRAMES: tuple[Kind, ...] = ("power", "mel", "log", "frames")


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


class Stage(Section):
    """One step of preprocessing, whose fields are its config keys.

    A stage needs only a `torch_form`. A backend may register a faster form of its own, as all do for the built-in ones.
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
        """Give a form of a random stage that does the same to every clip, if it has one."""
        return None

    def torch_form(self, pipeline: Surroundings, rng: "torch.Generator") -> Callable[[Any], Any]:
        """Give a function from one clip's tensor to another. Each worker asks for its own."""
        raise NotImplementedError(f"The stage {self.name} has no torch form.")

    def dali_form(self) -> Callable[[Any], Any]:
        """Give a function from one DALI node to another."""
        raise InputError(f"pipeline.{self.name} has no DALI form. Use a torch backend.")
