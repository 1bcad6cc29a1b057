"""Clips, and where their bytes are."""

import hashlib
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

Layout = Literal["local", "tarred"]

AUDIO_FORMATS = frozenset({"wav", "flac", "ogg", "opus", "mp3"})
# Known to be audio, so that a corpus of them is refused and not taken for empty or smaller than it is.
UNSUPPORTED_FORMATS = frozenset({"m4a", "aac", "wma", "sph", "aif", "aiff", "amr", "webm", "mp4"})


@dataclass(frozen=True, slots=True)
class Member:
    """A clip's place in its tar."""

    name: str
    position: int  # among the tar's clips
    header_offset: int
    data_offset: int


@dataclass(frozen=True, slots=True)
class Clip:
    id: str
    path: str  # absolute: the audio file, or the tar that holds it
    size_bytes: int  # of the whole encoded recording
    member: Member | None = None
    offset_seconds: float = 0.0
    duration_seconds: float | None = None  # None: to the end
    seconds: float = 0.0  # its length, once `probe.with_durations` has found it

    @property
    def format(self) -> str:
        return format_of(self.member.name if self.member else self.path)

    @property
    def is_segment(self) -> bool:
        return self.offset_seconds > 0 or self.duration_seconds is not None

    @property
    def location(self) -> str:
        """Where a user would look for it."""
        return f"{self.member.name} in {self.path}" if self.member else self.path


@dataclass(frozen=True)
class Catalog:
    """Every clip of a corpus. A tar's clips stand together, in their stored order."""

    layout: Layout
    clips: list[Clip]
    out_of_range: int = 0  # clips left out for their duration

    @property
    def shards(self) -> int:
        return len({clip.path for clip in self.clips if clip.member})

    @property
    def size_bytes(self) -> int:
        return sum({(clip.path, clip.member): clip.size_bytes for clip in self.clips}.values())

    def fingerprint(self) -> str:
        """Equal for the same clips in the same order, wherever they are mounted."""
        digest = hashlib.sha256()
        for clip in self.clips:
            digest.update(ascii((clip.id, clip.size_bytes, clip.member, clip.duration_seconds)).encode())
        return digest.hexdigest()


def format_of(name: str) -> str:
    return PurePosixPath(name).suffix[1:].lower()


def is_audio(name: str) -> bool:
    """Judged by name. macOS leaves a `._` file of metadata beside each real one."""
    return format_of(name) in AUDIO_FORMATS | UNSUPPORTED_FORMATS and not PurePosixPath(name).name.startswith("._")
