"""What `profile` saw of a script."""

from dataclasses import dataclass, field
from typing import Literal

# "answered", "saving" and "stopped": audiobench ended the script. The others are its own ends.
Ending = Literal["answered", "saving", "stopped", "finished", "failed", "interrupted"]
PickedBy = Literal["backward", "key", "first"]
# "call": on the line that makes the loader. "library": that line hands the arguments on from somewhere unknown.
Where = Literal["call", "command", "config", "environment", "library"]


@dataclass(frozen=True)
class Site:
    """Where the user would change one argument of their loader."""

    where: Where
    file: str  # the config; or else their code that leads to the loader
    line: int
    form: str  # what to paste, with {} for the value

    def text(self, value: object) -> str:
        """Write the argument with this value."""
        return self.form.replace("{}", str(value).lower() if self.where == "config" else str(value))


@dataclass(frozen=True)
class LoaderFacts:
    number: int  # from 1, in the order in which the script first iterated them
    kind: str  # its class, and its dataset's
    site: str  # the user's line that iterated it
    workers: int | None
    batches: int  # that the script took


@dataclass(frozen=True)
class OtherInput:
    """Another loader that the steps read. Its waits are part of theirs."""

    number: int
    wait_ms: float  # for each batch of the training loader


@dataclass(frozen=True)
class FileChanges:
    """The paths that a script changed, by what became of them."""

    restored: list[str] = field(default_factory=list)  # they are as they were
    moved: list[str] = field(default_factory=list)  # what the script wrote there is in the report's folder
    left: list[str] = field(default_factory=list)  # new from start-up, or changed by another program too

    def joined(self, later: "FileChanges") -> "FileChanges":
        """Add the changes of a later start. A file that the first one made is no original of the user's."""
        return FileChanges(
            restored=sorted({*self.restored, *set(later.restored).difference(self.left)}),
            moved=sorted({*self.moved, *set(later.moved).difference(self.left)}),
            left=sorted({*self.left, *later.left}),
        )


@dataclass(frozen=True)
class ScriptFacts:
    replay: bool
    ending: Ending
    cause: str = ""  # of that ending, in a sentence
    loaders: list[LoaderFacts] = field(default_factory=list)
    picked: int | None = None  # the training loader's number
    picked_by: PickedBy | None = None
    uses_trainer: bool = False  # Hugging Face's, which has its own names for a DataLoader's arguments
    batches_per_update: float | None = None  # of the optimizer
    other_wait_ms: float = 0.0  # that each step spent in other loaders
    unmeasured: list[int] = field(default_factory=list)  # other loaders whose cost a stored result did not know
    inputs: list[OtherInput] = field(default_factory=list)  # the costliest first
    loads_for_ranks: int = 1  # more than 1: only this rank iterates the loader
    audio_read_from: str = ""  # how throughput and padding were read from a batch
    between_epochs_ms: float = 0.0  # of the script's own work on its data
    between_epochs_at: str = ""
    is_prefetched: bool = False  # a thread of the script takes the loader's batches ahead of its steps
    is_thread_saturated: bool = False  # that thread spent all its time in the loader
    world_size: int = 1
    switches: list[str] = field(default_factory=list)  # costly global settings that were on in every step
    has_found_model: bool = True  # in its step
    opens_files: bool = False  # its loader was seen to
    repeats_files: bool = False  # and they were the same few, again and again
    sites: dict[str, Site] = field(default_factory=dict)  # by the DataLoader's keyword
