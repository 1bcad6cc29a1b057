"""What a command asks of a script, and what each of the script's ranks replies.

Requests give counts and not times, so that ranks take equally many steps.
"""

from dataclasses import dataclass, field
from typing import Any

from audiobench.result.races import LoaderSetting, Turn
from audiobench.result.script import ScriptFacts

Digest = int | None  # None: it could not be read, so it equals nothing
Digests = dict[str, Digest]  # of each field of a batch or a clip


@dataclass(frozen=True)
class LoaderTraits:
    """What limits the settings that a DataLoader can safely be given."""

    is_stream: bool
    is_split_by_library: bool  # a stream that gives each clip to one worker, however many there are
    sets_epoch: bool  # its dataset has `set_epoch`, which kept workers would not hear of
    needs_workers: bool  # it is given an argument that torch refuses with no workers


@dataclass(frozen=True)
class Greeting:
    """A rank has found its training loader, and has taken its first steps."""

    rank: int
    ranks: int  # that have a loader, and so will greet
    facts: ScriptFacts
    environment: dict[str, Any]
    setting: LoaderSetting | None  # None: it is no DataLoader
    epoch_batches: int | None
    model_inputs: list[list[Digest]]  # the arrays that the model got, in each of the first steps
    traits: LoaderTraits | None
    gpu_bytes: tuple[int, int] | None  # that it holds, and that are free


@dataclass(frozen=True)
class Load:
    """Time the loader alone. The reply is `Loaded`."""

    untimed: int  # batches that empty the queue
    timed: int
    rest_ms: float | None = 0.0  # afterwards, for the workers to fill the queue again; None: until they have


@dataclass(frozen=True)
class Loaded:
    pulls_ms: list[float]  # without those that waited for an epoch to start, unless there are no others
    making_ms: float  # that a DataLoader's workers spent meanwhile, the rest included
    made: int  # batches, in that time
    clips_per_batch: float
    batches: list[Digests]  # since the last reply, the script's own too. An empty one marks the end of an epoch


@dataclass(frozen=True)
class Train:
    """Time training. The reply is `Trained`."""

    setting: LoaderSetting | None  # for new workers; None: go on with the script's own
    untimed: int
    settling: int  # steps that are not timed
    steps: int
    rest_ms: float
    is_whole_epoch: bool = False  # otherwise a `setting` goes on in the epoch where the last one stopped
    times_restart: bool = False


@dataclass(frozen=True)
class Trained:
    turn: Turn | None
    epoch_batches: int | None = None  # if an epoch was seen whole
    batches_per_update: int = 1
    failure: str = ""


@dataclass(frozen=True)
class Sample:
    """Sample the loader alone. The reply is a list of hotspots."""

    setting: LoaderSetting | None
    seconds: float


@dataclass(frozen=True)
class Inspect:
    """Read the starts of two epochs, from a random state that is the same each time. The reply is `Contents`."""

    setting: LoaderSetting
    seconds: float  # for the first of them, unless `batches` come sooner
    batches: int
    has_other_seed: bool = False


@dataclass(frozen=True)
class Contents:
    batches: list[Digests]
    clips: list[Digests]
    later_batches: list[Digests]  # of the second epoch
    later_clips: list[Digests]
    is_whole_epoch: bool
    is_shuffled: bool  # its sampler's order changes from epoch to epoch by itself
    dataset_length: int | None
    draws: dict[str, list[Digest]] = field(default_factory=dict)  # each generator in use: its state after each batch


@dataclass(frozen=True)
class Glance:
    """Start the script's latest loader again, from a set seed. The reply is a list of its first batches' digests."""

    batches: int


@dataclass(frozen=True)
class EndEpoch:
    """Let the script's epoch end. The reply, once it starts another, is `EpochEnded`."""


@dataclass(frozen=True)
class EpochEnded:
    between_ms: float  # of the script's own work, without validation and saving
    has_new_loader: bool


Request = Load | Train | Sample | Inspect | Glance | EndEpoch
