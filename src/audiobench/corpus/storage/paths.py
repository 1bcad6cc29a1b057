"""Files by path or URL, read-only."""

import errno
import glob
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from audiobench.corpus.storage import remote
from audiobench.errors import ForbiddenError, unspaced

THREADS = 16  # for many small requests, which mostly wait
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)


def is_remote(path: str) -> bool:
    return "://" in path


def open_file(path: str, block_bytes: int = remote.FILE_BLOCK_BYTES) -> BinaryIO:
    """A local file is not buffered. A remote one is fetched `block_bytes` ahead of what is asked for."""
    return remote.RemoteFile(path, block_bytes) if is_remote(path) else Path(path).open("rb", buffering=0)


def read_file(path: str) -> bytes:
    return remote.fetch(path) if is_remote(path) else Path(path).read_bytes()


def size_of(path: str) -> int | None:
    """Give a file's size, or None if there is no such regular file. Any other failure is raised."""
    if "\0" in path:
        return None
    try:
        if is_remote(path):
            return remote.size_of(path)
        found = os.stat(path)  # noqa: PTH116 - a Path would cost as much again
    except UnicodeEncodeError:  # no file can have that name
        return None
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return None
    return found.st_size if stat.S_ISREG(found.st_mode) else None


def is_there(guess: str) -> bool:
    """Tell whether there is a file that no list names. A store that may not be listed forbids what it lacks."""
    with suppress(ForbiddenError):
        return size_of(guess) is not None
    return False


def first_found(places: Iterable[str]) -> tuple[str, int] | None:
    """Find a file that a list names, and its size. If no place has it, and one is forbidden, that is raised."""
    refusal = None
    for path in places:
        try:
            if (size := size_of(path)) is not None:
                return path, size
        except ForbiddenError as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


def sizes_of(paths: Sequence[str]) -> list[int | None]:
    if not any(map(is_remote, paths)):
        return list(map(size_of, paths))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(size_of, paths))


def versions_of(paths: Sequence[str]) -> list[str]:
    """Give a version for each file, which changes when the file does."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(_version_of, paths))


def _version_of(path: str) -> str:
    try:
        if is_remote(path):
            return remote.version_of(path)
        found = Path(path).stat()
        return f"{found.st_size}/{found.st_mtime_ns}"
    except OSError:  # reading it will say why
        return ""


def is_folder(path: str) -> bool:
    return remote.is_folder(path) if is_remote(path) else Path(path).is_dir()


def matches(pattern: str) -> list[str]:
    """List what a path or a glob names, as absolute paths. A plain URL is taken on trust."""
    if is_remote(pattern):
        return remote.matches(pattern)
    found = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    return [str(Path(path).absolute()) for path in found]


def files_under(folder: str, _above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """List every file at any depth, in name order. Links are followed; hidden names are passed over."""
    if is_remote(folder):
        yield from remote.files_under(folder)
        return
    real = Path(folder).resolve()
    if real in _above:  # a link back to a parent
        return
    with os.scandir(folder) as scan:
        entries = sorted((entry for entry in scan if not entry.name.startswith(".")), key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir():
            yield from files_under(entry.path, _above | {real})
        else:
            yield entry.path


def files_in(folder: str) -> list[str]:
    """List a folder's files, but not those in its folders."""
    if is_remote(folder):
        return remote.files_in(folder)
    with os.scandir(folder) as scan:
        return sorted(entry.path for entry in scan if not (entry.name.startswith(".") or entry.is_dir()))


def read_head(path: str, size: int) -> bytes:
    with open_file(path, size) as file:
        return file.read(size)


def readable(name: str) -> str:
    """Give the path with any bytes that are not UTF-8 spelled out."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def normal(path: str) -> str:
    return _without_dots(path) if is_remote(path) else os.path.normpath(path)


def name_of(path: str) -> str:
    return _without_query(path).rstrip("/").rpartition("/")[2]


def folder_of(path: str) -> str:
    return posixpath.dirname(_without_query(path).rstrip("/"))


def join(folder: str, name: str) -> str:
    if name.startswith("/") or is_remote(name):
        return _without_dots(unspaced(name))
    return _without_dots(f"{folder.rstrip('/')}/{quote(name) if folder.startswith('http') else name}")


def _without_dots(path: str) -> str:
    """An object store takes `./` and `../` for parts of a name. A signed URL must stay as it is."""
    if "./" not in path or not is_remote(path) or "?" in path:
        return path
    scheme, _, rest = path.partition("://")
    host, slash, name = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(slash + name)}{'/' * name.endswith('/')}"


def _without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith("http") else path
