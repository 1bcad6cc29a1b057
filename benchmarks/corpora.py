"""The built-in corpus in other codecs and rates, and behind a slow server."""

import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from uuid import uuid4

import numpy as np
import soundfile
import soxr

from audiobench.corpus.packing.builtin import builtin_folder
from audiobench.corpus.packing.cache import cached_folder

PACKET_BYTES, SLACK_SECONDS = 2**17, 0.001
# name: the extension, libsndfile's container and subtype, and the rate
ENCODINGS = {
    "16 kHz WAV": ("wav", "WAV", "PCM_16", 16_000),
    "16 kHz FLAC": ("flac", "FLAC", "PCM_16", 16_000),
    "48 kHz FLAC": ("flac", "FLAC", "PCM_16", 48_000),
    "44.1 kHz WAV": ("wav", "WAV", "PCM_16", 44_100),
    "48 kHz WAV": ("wav", "WAV", "PCM_16", 48_000),
    "16 kHz Vorbis": ("ogg", "OGG", "VORBIS", 16_000),
    "16 kHz Opus": ("opus", "OGG", "OPUS", 16_000),
    "16 kHz MP3": ("mp3", "MP3", "MPEG_LAYER_III", 16_000),
}


def real_speech() -> list[Path]:
    """The 16 kHz recordings under AUDIOBENCH_CORPORA, if that is set."""
    files = sorted(Path(folder, "speech").iterdir()) if (folder := os.environ.get("AUDIOBENCH_CORPORA")) else []
    return [one for one in files if one.suffix in (".wav", ".flac") and soundfile.info(one).samplerate == 16_000]


def encoded(name: str, clips: int = 256, speech: Sequence[Path] = ()) -> Path:
    """A folder of files, made once into the user's cache. With `speech`, each clip is as long a stretch of that."""
    extension, container, subtype, rate_hz = ENCODINGS[name]
    source = builtin_folder("local", None)  # not in `fill`, which holds the cache's lock

    def fill(folder: Path) -> None:
        spoken = [soundfile.read(one, dtype="float32")[0] for one in speech]
        for number, file in enumerate(sorted(source.rglob("*.flac"))[:clips]):
            samples, own_hz = soundfile.read(file, dtype="float32")
            if spoken:
                samples = np.concatenate(spoken).take(number * own_hz + np.arange(len(samples)), mode="wrap")
            if rate_hz != own_hz:  # with room noise in the new band, or it would compress better than a recording
                samples = soxr.resample(samples, own_hz, rate_hz)
                samples += np.random.default_rng(number).normal(0, 3e-4, len(samples)).astype(np.float32)
            with soundfile.SoundFile(
                folder / f"{file.stem}.{extension}", "w", rate_hz, 1, subtype, format=container
            ) as out:
                for start in range(0, len(samples), rate_hz):
                    out.write(samples[start : start + rate_hz].clip(-1, 1))

    return cached_folder(
        None, f"benchmark-{extension}-{rate_hz}-{clips}" + f"-speech-{len(speech)}" * bool(speech), fill
    )


class Link:
    """A network that all of a server's connections share. Any process can turn its limits on."""

    def __init__(self, megabytes_per_second: float, latency_ms: float) -> None:
        self.megabytes_per_second, self.latency_ms = megabytes_per_second, latency_ms
        self._switch = Path(gettempdir(), f"audiobench-link-{uuid4().hex}")

    @property
    def is_limited(self) -> bool:
        return self._switch.exists()

    @contextmanager
    def limited(self) -> Iterator[None]:
        self._switch.touch()
        try:
            yield
        finally:
            self._switch.unlink()


class _Slow(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Any

    def do_GET(self) -> None:
        self._wait()
        if not (file := Path(self.translate_path(self.path))).is_file():
            return super().do_GET()
        size, span = file.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(span[1]), min(size, int(span[2] or size) + 1)) if span else (0, size)
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.end_headers()
        with file.open("rb") as opened, suppress(ConnectionError):
            for at in range(start, end, PACKET_BYTES) if self.server.link else ():
                self._await_link(size := min(PACKET_BYTES, end - at))
                self.connection.sendfile(opened, at, size)
            if not self.server.link:
                self.connection.sendfile(opened, start, end - start)

    def do_HEAD(self) -> None:
        if self.server.link:
            self._wait()
        super().do_HEAD()

    def _wait(self) -> None:
        link = self.server.link
        time.sleep((link.latency_ms if link and link.is_limited else self.server.latency_ms) / 1e3)

    def _await_link(self, size: int) -> None:
        """Packets take the link in turn. A little slack makes up for a sleep that ends late."""
        server = self.server
        if server.link.is_limited:
            with server.lock:
                server.free_s = (
                    max(server.free_s, time.monotonic() - SLACK_SECONDS) + size / 1e6 / server.link.megabytes_per_second
                )
                until_s = server.free_s
            time.sleep(max(0.0, until_s - time.monotonic()))

    def log_message(self, *given: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size, latency_ms, free_s, lock = 128, 0.0, 0.0, threading.Lock()
    link: Link | None = None

    def handle_error(self, *given: Any) -> None:
        pass  # a trial that ends drops its connections


@contextmanager
def served(folder: Path, latency_ms: float = 0.0, link: Link | None = None) -> Iterator[str]:
    """Its URL, on loopback. Each request waits `latency_ms`, in a process of the server's own."""
    with _Server(("127.0.0.1", 0), partial(_Slow, directory=str(folder))) as server:
        server.latency_ms, server.link = latency_ms, link
        process = get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            process.kill()
            process.join()
