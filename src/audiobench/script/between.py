"""What a script does between two epochs, and how much of that is work on its data."""

import linecache
import re
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from audiobench.timing.frames import is_own
from audiobench.timing.sampler import frame_of

LOOK_SECONDS = 0.05
OVERDUE_MS = 50.0  # beyond the longest that the rest of a step has lately taken
RECENT_STEPS = 32
_OTHER_WORK = re.compile(
    r"valid|eval|(?<![a-z])test|infer|decod|metric|score|save|checkpoint|ckpt|(?<![a-z])log|plot|barrier|_call_impl"
)
_DATA_WORK = re.compile(r"shuffl|sampler|dataset|loader|batch|bucket|sort|set_epoch|cuts|manifest|shard")


@dataclass(frozen=True)
class Interlude:
    """The time between an epoch's last step and the next epoch's iterator, without validation loaders and saving."""

    total_ms: float = 0.0
    data_ms: float = 0.0
    data_site: str = ""  # the line that took most of that


class InterludeWatch:
    """A thread that looks at the training thread's stack, but only while its next batch is overdue.

    `training_ms` reads a clock that stands still for validation and saving.
    """

    def __init__(self, training_ms: Callable[[], float]) -> None:
        self._training_ms = training_ms
        self._thread = threading.get_ident()
        self._loop = {frame.f_code for frame in _frames_from(sys._getframe())}  # whose names say nothing of the work
        self._progress_ms: float | None = None  # None: it is inside its loader
        self._rests_ms: deque[float] = deque(maxlen=RECENT_STEPS)
        self._looks: list[tuple[str, str]] = []  # the words on the stack, and the user's line
        self._stop = threading.Event()
        threading.Thread(target=self._watch, name="audiobench-interludes", daemon=True).start()

    def on_progress(self) -> None:
        """Note a batch or a backward pass."""
        self._progress_ms = self._training_ms()
        self._looks = []

    def on_pull(self, *, is_first: bool) -> None:
        """Note that the script asks for a batch."""
        if self._progress_ms is not None and not is_first:
            self._rests_ms.append(self._training_ms() - self._progress_ms)
        self._progress_ms = None

    def take(self, *, has_new_loader: bool) -> Interlude:
        """At the start of an epoch, judge the time since the last step by what was seen in it."""
        looks = self._looks
        progress_ms = self._progress_ms
        self._looks = []
        self._progress_ms = None
        if not looks or progress_ms is None:
            return Interlude()
        total_ms = max(0.0, self._training_ms() - progress_ms - max(self._rests_ms))
        sites = Counter(
            site
            for words, site in looks
            if not _OTHER_WORK.search(words) and (has_new_loader or _DATA_WORK.search(words))
        )
        return Interlude(total_ms, total_ms * sites.total() / len(looks), max(sites, key=sites.__getitem__, default=""))

    def close(self) -> None:
        """End its thread."""
        self._stop.set()

    def _watch(self) -> None:
        seen_ms = 0.0
        while not self._stop.wait(LOOK_SECONDS):
            progress_ms = self._progress_ms
            rests_ms = list(self._rests_ms)
            now_ms = self._training_ms()
            is_running = now_ms != seen_ms
            seen_ms = now_ms
            is_overdue = rests_ms and progress_ms is not None and now_ms - progress_ms > max(rests_ms) + OVERDUE_MS
            if is_running and is_overdue:
                self._looks.append(self._look())

    def _look(self) -> tuple[str, str]:
        frames = _frames_from(frame_of(self._thread))
        words = [frame.f_code.co_name for frame in frames if frame.f_code not in self._loop]
        own = next((frame for frame in frames if is_own(frame.f_code.co_filename)), None)
        if own is None:
            return " ".join(words).lower(), frames[0].f_code.co_name if frames else ""
        file = own.f_code.co_filename
        line = own.f_lineno or 0
        words.append(linecache.getline(file, line))
        return " ".join(words).lower(), f"{own.f_code.co_name} ({Path(file).name}:{line})"


def _frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames
