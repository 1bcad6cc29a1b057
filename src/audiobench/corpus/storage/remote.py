"""URLs, through fsspec, with bounded retries and timeouts."""

import errno
import random
import re
import time
from collections.abc import Callable, Iterable
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

import tenacity
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from audiobench import defaults
from audiobench.corpus.storage import link
from audiobench.defaults import BLOCK_JITTER
from audiobench.errors import ForbiddenError, InputError, StorageError

T = TypeVar("T")

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.25  # it doubles with each attempt
MOST_PAUSE_SECONDS = 60  # that a server may ask for
CONNECT_SECONDS = 10
SILENCE_SECONDS = 30
MAX_DEPTH = 16  # of folders
FILE_BLOCK_BYTES = 2**18  # that are read ahead when seeking
SHARD_BLOCK_BYTES = defaults.SHARD_BLOCK_BYTES  # and when reading in order
_JITTER = random.SystemRandom()  # which forked workers do not share, and which leaves a user's generators alone


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def fetch(url: str) -> bytes:
    """Give the whole file, in one request."""
    if not is_http(url):
        return _retrying(url, lambda system: bytes(system.cat_file(url)))
    from fsspec.asyn import sync

    return _retrying(url, lambda system: bytes(sync(system.loop, _get, system, url)))


async def _get(system: Any, url: str) -> bytes:
    """An answer that states no length ends when its connection does, whole or not. So its length is asked for."""
    async with (await system.set_session()).get(system.encode_url(url)) as answer:
        answer.raise_for_status()
        data = bytes(await answer.read())
    is_framed = answer.content_length is not None or "chunked" in answer.headers.get("Transfer-Encoding", "")
    if not is_framed and len(data) < ((await system._info(url))["size"] or 0):
        raise ConnectionError("the answer broke off")
    return data


def size_of(url: str) -> int:
    facts = _info(url)
    if facts["type"] != "file":
        raise IsADirectoryError(errno.EISDIR, "It is a folder", url)
    return len(fetch(url)) if facts["size"] is None else int(facts["size"])


def version_of(url: str) -> str:
    facts = _info(url)
    return repr([facts.get(key) for key in ("size", "ETag", "Last-Modified", "LastModified", "mtime")])


def is_folder(url: str) -> bool:
    if is_http(url):  # which has no folders to ask about
        return url.endswith("/") or "." not in url.partition("?")[0].rpartition("/")[2]
    try:
        return bool(_info(url)["type"] == "directory")  # fsspec's isdir takes any failure for a no
    except FileNotFoundError:
        return False


def is_plain(url: str) -> bool:
    """Tell whether every parser of URLs takes all that follows the host for the file's name."""
    return not re.search(r"[?#]|//", url.partition("://")[2])


def s3_endpoint(url: str) -> str:
    return _retrying(url, lambda system: str(system.s3.meta.endpoint_url))


def matches(pattern: str) -> list[str]:
    if "*" not in pattern.partition("?")[0]:
        return [pattern]
    folder = pattern[: pattern.rindex("/", 0, pattern.index("*")) + 1]
    rest = pattern[len(folder) :].rstrip("/")
    try:
        found = files_under(folder) if "**" in rest else _walk(folder, rest.count("/") + 1)
    except FileNotFoundError:
        return []
    matching = re.compile(glob_translate(rest)).match
    return sorted(url for url in found if matching(url[len(folder) :].rstrip("/")))


def files_under(url: str) -> list[str]:
    """List all of them, or raise: fsspec's own walk passes over a folder that fails. HTTP needs index pages."""
    folder = url.rstrip("/") + "/"
    if url.startswith("s3://"):  # one flat listing, in pages
        found = _visible(folder, _retrying(url, lambda system: _as_urls(folder, system, system.find(folder))))
    else:
        found = _walk(folder, MAX_DEPTH, to_the_bottom=True)
    return sorted(name for name in found if not name.endswith("/"))


def files_in(url: str) -> list[str]:
    """List a folder's files, but not those in its folders."""
    return sorted(name for name in _walk(url.rstrip("/") + "/", 1) if not name.endswith("/"))


def _walk(folder: str, depth: int, *, to_the_bottom: bool = False) -> list[str]:
    """List the files and folders below `folder`. Like it, the folders end in a slash."""

    def listed(system: Any) -> list[str]:
        endings = {"directory": "/"}
        names = (entry["name"].rstrip("/") + endings.get(entry["type"], "") for entry in system.ls(folder, detail=True))
        return _as_urls(folder, system, names)

    entries = _visible(folder, _retrying(folder, listed))
    folders = [entry for entry in entries if entry.endswith("/")]
    if depth == 1 and folders and to_the_bottom:
        raise InputError(f"{folders[0]} is more than {MAX_DEPTH} folders deep. Does a link lead in a circle?")
    below = (_walk(folder, depth - 1, to_the_bottom=to_the_bottom) for folder in folders if depth > 1)
    return list(dict.fromkeys(chain(entries, *below)))


def _as_urls(folder: str, system: Any, names: Iterable[str]) -> list[str]:
    """A driver lists names without their scheme, and some without their host."""
    bare = str(system._strip_protocol(folder)).rstrip("/") + "/"
    return [folder + name[len(bare) :] for name in names if name.startswith(bare) and name != bare]


def _visible(folder: str, urls: list[str]) -> list[str]:
    return [url for url in urls if not re.search(r"(^|/)[.?]", unquote(url[len(folder) :]))]


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's buffered file, with each range retried until it is whole."""

    def __init__(self, url: str, block_bytes: int) -> None:
        caching = {"block_size": block_bytes, "cache_type": "readahead"} if block_bytes else {"cache_type": "none"}
        super().__init__(_file_system(url), url, size=size_of(url), **caching)
        self._whole: bytes | None = None  # from a server that ignores ranges

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)  # with no cache, fsspec passes on a read that runs past the end

        def whole_range(system: Any) -> bytes:
            block = bytes(system.cat_file(self.path, start=start, end=end))
            if len(block) not in (end - start, self.size):
                raise ConnectionError(f"{len(block):,} bytes came in place of {end - start:,}")
            return block

        # With blocks of one size, workers that start together would all fetch at once, for the whole epoch.
        self.cache.blocksize = round(self.blocksize * _JITTER.uniform(1 - BLOCK_JITTER, 1 + BLOCK_JITTER))
        block = self._whole or _retrying(self.path, whole_range)
        self._whole = block if len(block) == self.size else None
        return block[start:end] if self._whole else block


def _info(url: str) -> dict[str, Any]:
    return _retrying(url, lambda system: dict(system.info(url)))


def _retrying(url: str, request: Callable[[Any], T]) -> T:
    """A missing file raises FileNotFoundError. Any other failure is the storage's, and raises StorageError."""
    system = _file_system(url)
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=_pause_seconds,
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and _fault(error)[0] == "passing"),
        reraise=True,
    )
    try:
        return retrying(request, system)
    except Exception as error:  # aiohttp and botocore share no narrower base
        kind, why = _fault(error)
        if kind == "missing":
            raise FileNotFoundError(errno.ENOENT, "No such file", url) from None
        attempts = f" in {ATTEMPTS} attempts" if kind == "passing" else ""
        failure = ForbiddenError if kind == "forbidden" else StorageError
        raise failure(f"Cannot fetch {url}{attempts} ({why}).") from None


def _pause_seconds(attempt: tenacity.RetryCallState) -> float:
    error = attempt.outcome.exception() if attempt.outcome else None
    return max(FIRST_PAUSE_SECONDS * 2.0 ** (attempt.attempt_number - 1), _asked_pause_seconds(_cause_of(error)))


def _asked_pause_seconds(cause: object) -> float:
    """Read `Retry-After`, which is a count of seconds or a date."""
    asked = (getattr(cause, "headers", None) or {}).get("Retry-After", "").strip()
    if asked.isdecimal():
        return float(asked)
    date = parsedate_tz(asked)
    return mktime_tz(date) - time.time() if date else 0.0


def _cause_of(error: BaseException | None) -> BaseException | None:
    """fsspec calls any failure to reach an HTTP file a missing file."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and str(error).startswith("http") else error


def _fault(error: Exception) -> tuple[Literal["missing", "forbidden", "refused", "passing"], str]:
    """Name the kind of a failed request, and its cause."""
    cause = _cause_of(error)
    status = getattr(cause, "status", None)
    why = f"HTTP status {status}" if status else f"{type(cause).__name__}: {cause}".rstrip(": ")
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and cause in (None, error)):
        return "missing", why
    if status == 403 or isinstance(error, PermissionError):
        return "forbidden", why
    if (pause_seconds := _asked_pause_seconds(cause)) > MOST_PAUSE_SECONDS:
        return "refused", f"{why}, and it asks for a pause of {pause_seconds:,.0f} s"
    is_refused = status in (400, 401) or "Credentials" in repr(error)
    return "refused" if is_refused else "passing", why


def _file_system(url: str) -> Any:
    """fsspec keeps one for each process and thread."""
    scheme, _, rest = url.partition("://")
    if scheme == link.SCHEME:
        return link.ThrottledFileSystem()
    if scheme not in ("http", "https", "s3"):
        return _other_file_system(scheme, url)
    if scheme == "s3" and "@" in rest.partition("/")[0]:
        raise InputError("An s3 URL cannot hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    try:
        import aiohttp
        import fsspec

        if scheme == "s3":
            limits = {"connect_timeout": CONNECT_SECONDS, "read_timeout": SILENCE_SECONDS}
            system = fsspec.filesystem("s3", config_kwargs=limits | {"retries": {"total_max_attempts": 1}})
            system.retries = 1  # its own would multiply ours
            system.dircache.use_listings_cache = False
            return system
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
        # A signature covers a URL's very spelling, so neither a signed one nor a redirect is quoted again.
        client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
        return fsspec.filesystem("http", client_kwargs=client, encoded="?" in url and url.isascii())
    except ImportError as error:
        package = "s3fs" if scheme == "s3" else "fsspec aiohttp"
        raise InputError(f"{scheme}:// URLs cannot be read ({error}). Run: pip install {package}") from None


def _other_file_system(scheme: str, url: str) -> Any:
    """Open it with the driver's own settings and time-outs."""
    import fsspec

    if "::" in url:
        raise InputError("Chained URLs, with :: between their parts, are not supported. Give the last part alone.")
    try:
        return fsspec.core.url_to_fs(url)[0]
    except Exception as error:  # each driver has errors of its own
        raise InputError(f"{scheme}:// URLs cannot be read: {error}") from None
