"""Libraries that open files from C or Rust, where no audit event sees them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from audiobench.script.files.journal import MOST_OVERWRITTEN_BYTES, Change
from audiobench.script.files.keeper import Changes, Keeper, content_of

_READING_ACTIONS = ("SQLITE_READ", "SQLITE_SELECT", "SQLITE_FUNCTION", "SQLITE_TRANSACTION")
_DATABASE_ENDINGS = ("", "-wal", "-shm", "-journal")


class Argument(NamedTuple):
    """One of a function's arguments, by its place and its keyword."""

    at: int
    keyword: str
    default: Any = None

    def among(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Find its value in a call."""
        return arguments[self.at] if self.at < len(arguments) else keywords.get(self.keyword, self.default)


class Writer(NamedTuple):
    """A function that overwrites the file at `path`, or opens it in `mode`."""

    module: str
    name: str
    path: Argument
    mode: Argument | None = None

    def changes(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Changes:
        """List what a call is about to change."""
        path = self.path.among(arguments, keywords)
        mode = self.mode.among(arguments, keywords) if self.mode else "w"
        if isinstance(path, str | bytes | os.PathLike) and "://" not in str(path) and mode not in ("r", None):
            yield content_of(path), "overwrite" if mode in ("w", "w+") else "edit"


WRITERS = (
    Writer("torch.serialization", "save", Argument(1, "f")),
    Writer("torch.jit._script", "RecursiveScriptModule.save", Argument(1, "f")),
    Writer("torch.jit._serialization", "save", Argument(1, "f")),
    Writer("torch.export", "save", Argument(1, "f")),
    Writer("torch.onnx", "export", Argument(2, "f")),
    Writer("torch.profiler.profiler", "profile.export_chrome_trace", Argument(1, "path")),
    Writer("safetensors", "serialize_file", Argument(1, "filename")),
    Writer("tokenizers", "Tokenizer.save", Argument(1, "path")),
    Writer("h5py._hl.files", "File.__init__", Argument(1, "name"), Argument(2, "mode", "r")),
    Writer("soundfile", "SoundFile.__init__", Argument(1, "file"), Argument(2, "mode", "r")),
    Writer("torchaudio", "save", Argument(0, "uri")),
    Writer("cv2", "imwrite", Argument(0, "filename")),
    Writer("pyarrow.parquet.core", "ParquetWriter.__init__", Argument(1, "where")),
)


def connect_keeping(keeper: Keeper, connect: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `sqlite3.connect`. A large database is copied only before its first change, since it may be an index."""
    import sqlite3

    reading_actions = {getattr(sqlite3, name) for name in _READING_ACTIONS}
    name = os.fsdecode(Argument(0, "database", "").among(arguments, keywords))
    if name.startswith("file:"):
        name = "" if "mode=memory" in name else unquote(urlsplit(name).path)
    if name in ("", ":memory:"):
        return connect(*arguments, **keywords)
    files = [Path(f"{content_of(name)}{ending}") for ending in _DATABASE_ENDINGS]
    is_kept = not files[0].is_file() or files[0].stat().st_size <= MOST_OVERWRITTEN_BYTES

    def keep(change: Change) -> None:
        keeper.keep((file, change) for file in files)

    def authorise(action: int, *details: object) -> int:
        nonlocal is_kept
        if action not in reading_actions and not is_kept:
            keep("edit")  # if this raises, SQLite refuses the statement
            is_kept = True
        return sqlite3.SQLITE_OK

    keep("edit" if is_kept else "unlink")
    connection = connect(*arguments, **keywords)
    if not is_kept:
        connection.set_authorizer(authorise)
    return connection
