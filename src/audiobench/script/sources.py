"""The loaders that a script iterates, and which of them it trains on."""

import linecache
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any

from audiobench.result.script import LoaderFacts, OtherInput, PickedBy
from audiobench.timing.frames import is_own
from audiobench.timing.watching import Tally

Opener = Callable[[Any], Iterator[Any]]  # a library's own `__iter__`

BATCHES_TO_PICK = 2  # where no backward pass is awaited
_TRAINERS = ("transformers.trainer", "lightning", "pytorch_lightning")


@dataclass(eq=False)
class ScriptLoader:
    """One loader, over all its epochs. It is not kept alive by this."""

    number: int
    loader: "weakref.ref[Any]"
    dataset: int  # its id
    stack: list[tuple[str, int]]  # that iterated it
    with_grad: bool
    kind: str
    workers: int | None
    tally: Tally = field(default_factory=Tally)
    batches: int = 0
    wait_s: float = 0.0  # without the first batch of each epoch
    first_batch_ms: float = 0.0  # with the making of its first iterator
    first_batch_at_s: float = 0.0  # on the wall clock
    is_new_epoch: bool = True  # its latest iterator has given no batch
    thread: int = 0  # that last took a batch
    latest: Callable[[], "ScriptBatches | None"] = lambda: None  # the iterator that it took that from, while that lives

    def on_batch(self, batches: "ScriptBatches", wait_s: float) -> None:
        """Note a batch that the script has taken."""
        if not self.batches:
            self.first_batch_ms = 1e3 * (batches.opening_s + wait_s)
            self.first_batch_at_s = time.time()
        if batches.taken:
            self.wait_s += wait_s
        self.batches += 1
        self.is_new_epoch = False
        self.latest = weakref.ref(batches)
        batches.taken += 1

    def facts(self) -> LoaderFacts:
        file, line = next((frame for frame in self.stack if is_own(frame[0])), self.stack[0])
        return LoaderFacts(self.number, self.kind, f"{Path(file).name}:{line}", self.workers, self.batches)

    @property
    def is_trainers(self) -> bool:
        return any(file.endswith("transformers/trainer.py") for file, _ in self.stack)


class ScriptBatches(Iterator[Any]):
    """What the script gets in place of its loader's iterator."""

    def __init__(
        self, next_batch: Callable[["ScriptBatches"], Any], source: ScriptLoader, loader: Any, opener: Opener
    ) -> None:
        self.source = source
        self.loader = loader
        self.open = opener
        self.inner: Iterator[Any] = iter(())
        self.opening_s = 0.0
        self.taken = 0
        self._next_batch = next_batch

    def take_over(self) -> Iterator[Any]:
        """Take the loader's own iterator from the script, so that its workers end when the taker lets go of it."""
        inner = self.inner
        self.inner = iter(())
        return inner

    def __next__(self) -> Any:
        return self._next_batch(self)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)


@dataclass(frozen=True)
class Beneath:
    """A loader without its subclass's `__iter__`, which is at work on the script's side already."""

    loader: Any
    opener: Opener

    def __iter__(self) -> Iterator[Any]:
        return self.opener(self.loader)


class Sources:
    """The training loader is the one that gave a batch before each of two successive backward passes."""

    def __init__(self, wanted: int | None) -> None:
        self.all: list[ScriptLoader] = []
        self.picked: ScriptLoader | None = None
        self.picked_by: PickedBy | None = None
        self._inputs: set[ScriptLoader] = set()  # others that the steps read
        self._asked: set[ScriptLoader] = set()
        self.has_seen_backward = False
        self._inside_steps: set[ScriptLoader] = set()  # that a model reads, as SpeechBrain's AddNoise does its noise
        self._wanted = wanted
        self._round = set[ScriptLoader]()
        self._last_round = set[ScriptLoader]()

    def find(self, loader: Any) -> ScriptLoader:
        """A loader that the same code builds anew for each epoch counts as one."""
        torch = sys.modules.get("torch")
        inner = data_loader_in(loader)
        with_grad = bool(torch and torch.is_grad_enabled())
        stack = _stack(sys._getframe())
        dataset = getattr(inner, "dataset", None)
        alike = [known for known in self.all if known.with_grad == with_grad]
        same = (known for known in alike if known.loader() is loader)
        rebuilt = (known for known in alike if known.stack == stack and self._is_replaced(known, dataset))
        if known := next(chain(same, rebuilt), None):
            known.loader = weakref.ref(loader)
            known.dataset = _id(dataset)
            known.is_new_epoch = True
            return known
        kind = type(loader).__name__ + ("" if dataset is None else f" of {type(dataset).__name__}")
        workers = getattr(inner, "num_workers", None)
        self.all.append(
            ScriptLoader(len(self.all) + 1, weakref.ref(loader), _id(dataset), stack, with_grad, kind, workers)
        )
        return self.all[-1]

    def _is_replaced(self, known: ScriptLoader, dataset: object) -> bool:
        """An earlier epoch's loader may live on, but one that has just been iterated stands beside the new one."""
        if known is self.picked and not known.is_new_epoch:
            return True
        return known.loader() is None or 0 != known.dataset == _id(dataset)

    def on_batch(self, source: ScriptLoader) -> None:
        self._round.add(source)
        if not self.picked and _is_inside_a_module():
            self._inside_steps.add(source)
        if self.picked or source.batches != BATCHES_TO_PICK:
            return
        if source.number == self._wanted and not _may_train(("backward",)):
            self.picked = source
            self.picked_by = "key"
        elif not (self._wanted or self._last_round) and source.with_grad and not _may_train(("backward", "optim")):
            self.picked = source
            self.picked_by = "first"

    def on_step(self, *, is_backward: bool) -> bool:
        """Note a backward pass, or an update with none. Tell whether it was on other loaders' batches alone."""
        self.has_seen_backward |= is_backward
        if not self._round:
            return False
        steady = self._round & self._last_round
        self._last_round = self._round
        self._round = set()
        if steady - self._inside_steps and not (self.picked or self._wanted):
            self.picked = _likeliest(steady - self._inside_steps)
            self.picked_by = "backward"
        elif not self.picked and (wanted := [source for source in steady if source.number == self._wanted]):
            self.picked = wanted[0]
            self.picked_by = "key"
        if self.picked in self._last_round:
            self._inputs |= steady - {self.picked}
            return False
        if self.picked:
            self._inputs |= {source for source in self._last_round if source.with_grad}
        return True

    def is_trained_on(self, source: ScriptLoader) -> bool:
        """Tell whether the steps read another loader: beside the picked one, in turn with it, or inside a model."""
        if source not in self._inputs and source not in self._asked:
            self._asked.add(source)
            if source.with_grad and _is_inside_a_module():
                self._inputs.add(source)
        return source in self._inputs

    def other_inputs(self) -> list[OtherInput]:
        """List what each of those others costs a step."""
        steps = max(1, self.picked.batches if self.picked else 1)
        inputs = sorted(self._inputs, key=lambda source: -source.wait_s)
        return [OtherInput(source.number, 1e3 * source.wait_s / steps) for source in inputs]

    def costlier_than_picked(self) -> ScriptBatches | None:
        """Find the iterator of the other loader that the steps wait for most, if they wait more for that."""
        costliest = max(self._inputs, key=lambda source: source.wait_s, default=None)
        return costliest.latest() if costliest and self.picked and costliest.wait_s > self.picked.wait_s else None

    def best_guess(self) -> ScriptLoader | None:
        """Guess the loader for a script that ended before a second backward pass."""
        if self.picked or self._wanted or not self._last_round:
            return self.picked
        return _likeliest(self._last_round)


def data_loader_in(loader: Any) -> Any:
    """A WebLoader is a pipeline that starts with a DataLoader."""
    stages = getattr(loader, "pipeline", None)
    return stages[0] if isinstance(stages, list) and stages else loader


def _is_inside_a_module() -> bool:
    return any(file.endswith("torch/nn/modules/module.py") for file, _ in _stack(sys._getframe()))


def _id(dataset: object) -> int:
    return 0 if dataset is None else id(dataset)


def _likeliest(sources: set[ScriptLoader]) -> ScriptLoader:
    return max(sources, key=lambda source: (source.with_grad, source.wait_s))


def _stack(frame: FrameType | None) -> list[tuple[str, int]]:
    stack = []
    while frame:
        if Path(frame.f_code.co_filename).parent != Path(__file__).parent:
            stack.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return stack


def _may_train(words: tuple[str, ...]) -> bool:
    """A script that could call backward may first go through its data for another reason, such as statistics."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)}
    own = ("".join(linecache.getlines(file)) for file in files if file and file.endswith(".py") and is_own(file))
    return any(name in sys.modules for name in _TRAINERS) or any(word in text for text in own for word in words)
