"""Stored features, as [frames, bins]: NumPy's files, and lilcom's, whole or in chunks."""

import io
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiobench.corpus.decoding.containers import CUT_SHORT, DamageError
from audiobench.corpus.decoding.spans import Span
from audiobench.errors import InputError


def encode(features: NDArray[Any]) -> bytes:
    """Store features as float16, in which a value under 32 moves by 0.008 at most."""
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(features, np.float16), allow_pickle=False)
    return file.getvalue()


def decode(encoded: bytes, chunks: Sequence[int], span: Span, rate_hz: float) -> NDArray[np.float32]:
    """`chunks` are the sizes of its parts, if it has several. Nothing is unpickled."""
    try:
        if encoded.startswith(b"\x93NUMPY"):
            values = np.load(io.BytesIO(encoded), allow_pickle=False)
        else:
            edges = pairwise(accumulate(chunks or [len(encoded)], initial=0))
            values = np.concatenate([_lilcom().decompress(encoded[start:end]) for start, end in edges])
    except InputError:
        raise
    except (ValueError, EOFError, RuntimeError) as error:
        raise DamageError(f"it is not whole NumPy or lilcom features ({error})") from None
    if values.ndim != 2 or values.dtype.kind != "f":
        raise DamageError(f"it holds {values.dtype} of shape {values.shape}, and not frames of features")
    start = round(span.offset_seconds * rate_hz)
    wanted = round(span.duration_seconds * rate_hz) if span.duration_seconds else len(values) - start
    if len(values) - start < max(1, wanted - 2):  # Lhotse's own counts may be a frame or two off
        raise DamageError(CUT_SHORT)
    return _as_float32(values[start : start + wanted])


def _as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    import torch  # NumPy converts float16 one value at a time

    return torch.from_numpy(values).float().numpy()


def _lilcom() -> Any:
    try:
        import lilcom
    except ImportError:
        raise InputError("These features are compressed with lilcom. Run: pip install lilcom") from None
    return lilcom
