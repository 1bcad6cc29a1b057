"""Digests of batches, which are equal only if their contents are."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_64

from audiobench.nested import arrays_in, is_array, outer_arrays
from audiobench.script.turns.messages import Digest, Digests

COMPARED_STEPS = 3  # whose inputs to the model are compared


class _ContentPickler(pickle.Pickler):
    """Writes arrays by their values alone, and classes by their names. What it writes is never loaded."""

    ignores_padding = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            return NotImplemented if value is tuple else (tuple, ((value.__qualname__,),))
        if not is_array(value) or "object" in str(value.dtype):
            return NotImplemented
        content = _bytes_of(value)
        if self.ignores_padding:
            return tuple, ((xxh3_64(content.tobytes().rstrip(b"\0")).intdigest(),),)
        return tuple, ((str(value.dtype), tuple(value.shape), xxh3_64(content.data).intdigest()),)


def _bytes_of(array: Any) -> Any:
    if hasattr(array, "detach"):  # NumPy has no bfloat16
        flat = array.detach().cpu().resolve_conj().contiguous().reshape(-1)
        return flat.view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of(value: Any, *, ignores_padding: bool = False) -> Digest:
    """Digest any value. If it `ignores_padding`, arrays are read without their shapes and their last zeros."""
    hashed = xxh3_64()
    pickler = _ContentPickler(SimpleNamespace(write=hashed.update), protocol=4)
    pickler.fast = True  # otherwise equal values differ by which of their parts are one object
    pickler.ignores_padding = ignores_padding
    try:
        pickler.dump(value)
    except Exception:  # it is any object of the user's
        return None
    return int(hashed.intdigest())


def digests_of(batch: Any, *, ignores_padding: bool = False) -> Digests:
    """Digest each field of a batch or a clip."""
    return {name: digest_of(part, ignores_padding=ignores_padding) for name, part in _fields_of(batch).items()}


def clips_in(batch: Any) -> int:
    """Count a batch's clips."""
    rows = [array.shape[0] for array in outer_arrays(batch) if len(array.shape)]
    return int(min(rows, default=len(batch) if isinstance(batch, list) else 1))


def row_digests(batch: Any) -> list[Digests]:
    """Digest each clip of a batch that its dataset has collated; or the whole, if that is one clip."""
    columns = _fields_of(batch)
    sizes = set(map(_rows_in, columns.values()))
    is_one_waveform = all(len(array.shape) < 2 for array in outer_arrays(batch))
    if len(sizes) != 1 or 0 in sizes or is_one_waveform:
        return [digests_of(batch)]
    return [
        {name: digest_of(column[row], ignores_padding=True) for name, column in columns.items()}
        for row in range(sizes.pop())
    ]


def _rows_in(column: Any) -> int:
    has_rows = isinstance(column, list | tuple) or (is_array(column) and column.shape)
    return len(column) if has_rows else 0


def _fields_of(value: Any, name: str = "batch") -> dict[str, Any]:
    if isinstance(value, Mapping) and value:
        nested = (_fields_of(part, f"{name}[{key!r}]") for key, part in value.items())
        return {path: part for fields in nested for path, part in fields.items()}
    if isinstance(value, list | tuple) and value and name == "batch":
        return {f"{name}[{index}]": part for index, part in enumerate(value)}
    return {name: value}


class ModelInputs:
    """Digests what the model is given, since a script may change a batch after its loader has made it."""

    def __init__(self) -> None:
        self._steps: list[list[Digest]] = []
        self._has_new_batch = False
        self._is_finished = False

    @contextmanager
    def pulling(self) -> Iterator[None]:
        """Watch no call while the script takes a batch."""
        was_watching = sys.getprofile() == self._on_event
        if was_watching:
            sys.setprofile(None)
        yield
        self._has_new_batch = True
        if was_watching:
            sys.setprofile(self._on_event)

    def after_backward(self) -> None:
        """Watch this thread's calls until a trainable module gets the next batch."""
        self._has_new_batch = False
        if not self._is_finished:
            sys.setprofile(self._on_event)

    def finish(self) -> list[list[Digest]]:
        """Stop watching, and give the digests of the first steps."""
        self._is_finished = True
        return self._steps[:COMPARED_STEPS]

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if self._is_finished:
            sys.setprofile(None)
        if event != "call" or frame.f_code.co_name != "_call_impl" or not self._has_new_batch:
            return
        call = frame.f_locals
        if "args" in call and call["self"].training and any(part.requires_grad for part in call["self"].parameters()):
            sys.setprofile(None)
            arrays = (array for _, array in arrays_in([call["args"], call["kwargs"]]))
            self._steps.append([digest_of(array) for array in arrays if not getattr(array, "requires_grad", False)])
