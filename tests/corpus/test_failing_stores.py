"""Only "not found" means that a file is absent."""

import errno
import os
import threading
import time
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

from audiobench import InputError
from audiobench.corpus.discover import discover
from audiobench.corpus.formats.base import Wanted
from audiobench.corpus.storage import paths, remote
from audiobench.errors import WorkerError
from tests.support.codecs import put
from tests.support.helpers import wav_bytes, write_tar


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.asked.append(self.path)
        if not (answer := self.server.answers.get(self.path)):
            return super().send_head()
        self.send_response(answer[0])
        for pair in {"Content-Length": "0", **dict(answer[1:])}.items():
            self.send_header(*pair)
        return self.end_headers()

    def log_message(self, *given):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    put("kaldi/a.wav", wav_bytes(1))
    put("kaldi/wav.scp", "a a.wav\n")
    put("kaldi/segments", "one a 0 0.5\n")
    put("kaldi/text", "one said\n")
    put("loose/a.wav", wav_bytes())
    put("loose/a.txt", "said")
    write_tar(put("nemo/audio_0.tar", ""), {"a.wav": wav_bytes()})
    put("nemo/tarred_audio_manifest.json", '{"audio_filepath": "a.wav", "shard_id": 0, "text": "said"}')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path.cwd())) as http:
        http.answers, http.asked, http.url = {}, [], f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


@pytest.mark.parametrize(
    ("path", "failing"),
    [
        ("kaldi/wav.scp", "/kaldi/segments"),
        ("kaldi/wav.scp", "/kaldi/text"),
        ("kaldi/wav.scp", "/kaldi/a.wav"),
        ("loose/", "/loose/a.txt"),
        ("nemo/audio_0.tar", "/nemo/tarred_audio_manifest.json"),
    ],
)
@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_failure_on_any_file_is_raised(server, path, failing, skip_bad):
    assert [clip.text for clip in discover(f"{server.url}/{path}").clips] == ["said"]
    server.answers[failing] = (503,)
    with pytest.raises(InputError, match=f"{failing} in 4 attempts .*503"):
        discover(f"{server.url}/{path}", Wanted(skip_bad=skip_bad))


def test_a_forbidden_guess_is_absent_and_a_forbidden_recording_is_not(server):
    server.answers["/kaldi/segments"] = (403,)
    assert [clip.id for clip in discover(f"{server.url}/kaldi/wav.scp").clips] == ["a"]
    server.answers["/kaldi/a.wav"] = (403,)
    with pytest.raises(InputError, match=r"a\.wav \(HTTP status 403"):
        discover(f"{server.url}/kaldi/wav.scp")


def test_a_failing_disk_is_no_missing_file(monkeypatch):
    def failing(path):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="Input/output"):
        patched.setattr(os, "stat", failing)
        paths.size_of("segments")


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_sets_the_pause_up_to_a_limit(server, monkeypatch, as_date):
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": staticmethod(pauses.append)}))
    for seconds, said in ((30, "in 4 attempts"), (900, "asks for a pause")):
        server.answers["/a"] = (429, ("Retry-After", formatdate(time.time() + seconds) if as_date else str(seconds)))
        with pytest.raises(InputError, match=said):
            paths.size_of(f"{server.url}/a")
    assert pauses == pytest.approx([30] * 3, abs=5)


def test_a_signed_url_is_sent_as_it_is(server):
    query = "?Credential=a%2Fb%3A&Signature=x_OP_%7E%3D{,}"
    assert len(discover(f"{server.url}/nemo/audio_0.tar{query}").clips) == 1
    assert {path for path in server.asked if "?" in path} == {f"/nemo/audio_0.tar{query}"}


@pytest.mark.parametrize("written", ["./a.wav", "../lists/./a.wav", "memory://dots/x/../lists/a.wav"])
def test_dots_in_a_url(written):
    store = fsspec.filesystem("memory")
    store.pipe({"/dots/lists/a.wav": wav_bytes(), "/dots/lists/m.json": b'{"audio_filepath": "%s"}' % written.encode()})
    assert [clip.source.path for clip in discover("memory://dots/lists/m.json").clips] == ["memory://dots/lists/a.wav"]


STUCK = """
import os, audiobench
with audiobench.build_loader("backend=dali", "backend.reader=native", "data.path=clips", "timeout_seconds=3",
                             "pipeline=waveform", "loader.batch_size=1", "loader.shuffle=false") as loader:
    batches = iter(loader)
    next(batches)
    os.unlink("clips/39.wav")
    os.mkfifo("clips/39.wav")  # opening it waits for ever, as on a mount that has gone
    list(batches)
"""


def test_a_stuck_read_in_dalis_own_reader_ends_the_program(jobs):
    pytest.importorskip("nvidia.dali")
    for number in range(40):
        put(f"clips/{number:02d}.wav", wav_bytes())
    (status,), (output,) = jobs.finish([jobs.python("-c", STUCK)])
    assert status == 1
    assert f"{WorkerError.__name__}: DALI's reader has done nothing for 3 s" in output
