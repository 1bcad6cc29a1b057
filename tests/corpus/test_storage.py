"""The page cache, and real HTTP and S3 servers on loopback."""

import json
import re
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.corpus import page_cache
from audiobench.corpus.discover import discover
from audiobench.corpus.formats import tarred
from audiobench.corpus.packing import cache
from audiobench.corpus.storage import remote
from audiobench.errors import redact, unspaced
from audiobench.loader import measuring
from tests.support.helpers import QUICK, features_by_id, wav_bytes, write_audio, write_manifest, write_tar


class Handler(SimpleHTTPRequestHandler):
    """With latency, ranges and lengths if the server has them, and `drops` answers that break off half-way."""

    def do_GET(self):
        time.sleep(0.002)
        if self.path in self.server.failing:
            self.server.failing.remove(self.path)
            return self.send_error(503)
        file, span = (
            Path(self.translate_path(self.path)),
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        if not file.is_file():
            return super().do_GET()
        data, is_part = file.read_bytes(), span and self.server.has_ranges
        self.send_response(206 if is_part else 200)
        if is_part:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(data)}")
            data = data[int(span[1]) : int(span[2]) + 1]
        if self.server.has_ranges:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.server.drops -= 1
        with suppress(ConnectionError):
            self.wfile.write(data[: len(data) // 2] if self.server.drops >= 0 else data)

    def log_message(self, *given):
        pass


@pytest.fixture
def server(files, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (root := tmp_path / "www").mkdir()
    (root / "files").symlink_to(files)
    (root / "shards").symlink_to(shards)
    write_manifest(root / "m.json", [{"audio_filepath": f"files/{f.name}", "offset": 0.1} for f in files.iterdir()])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as http:
        http.has_ranges, http.drops, http.root, http.url = True, 0, root, f"http://127.0.0.1:{http.server_port}"
        http.failing = []
        threading.Thread(target=http.serve_forever, args=[0.05]).start()
        yield http
        http.shutdown()


@pytest.mark.parametrize(
    ("has_ranges", "path"), [(True, "m.json"), (False, "files/"), (True, "shards/part-{0..2}.tar"), (False, "shards")]
)
@pytest.mark.slow
def test_http_gives_the_local_clips(backend, server, has_ranges, path):
    server.has_ranges = has_ranges
    over_http, local = (
        features_by_id(backend, f"{root}/{path}", "loader.batch_size=4") for root in (server.url, server.root)
    )
    assert over_http.keys() == local.keys()
    assert all((over_http[name] == local[name]).all() for name in local)


@pytest.mark.parametrize("path", ["m.json", "shards/part-{0..2}.tar?token=hunter2"])
@pytest.mark.slow
def test_a_run_over_http_keeps_credentials_out(backend, server, path, capsys):
    url = f"{server.url.replace('//', '//me:hunter2@')}/{path}"
    assert main([*QUICK, f"backend={backend}", f"data.path={url}", "output_dir=out"]) == 0
    assert main([f"data.path={url.replace('/' + path, '/x' + path)}"]) == 2
    result = audiobench.load_result("out")
    assert (result.setup.cache, result.summary.storage["megabytes_per_second"] > 0) == ("remote", True)
    assert "hunter2" not in Path("out/result.json").read_text() + Path("out/report.md").read_text() + str(
        capsys.readouterr()
    )


@given(st.text("ab:@/%! ", min_size=1), st.sampled_from(["", ":8080"]))
def test_any_password_is_redacted(password, port):
    assert (
        redact(unspaced(f"https://me:x{password}@host{port}/a b.tar?sig=x") + " now")
        == f"https://host{port}/a%20b.tar now"
    )


@pytest.mark.parametrize("path", ["m.json", "files/", "shards/"])
@pytest.mark.slow
def test_a_dropped_connection_is_retried_and_never_skipped(backend, server, path):
    words = [
        f"backend={backend}",
        f"data.path={server.url}/{path}",
        "device=cpu",
        "data.on_error=skip",
        "loader.workers=1",
    ]
    with audiobench.build_loader(*words) as loader:
        server.drops = remote.ATTEMPTS - 1
        assert sum(len(batch.ids) for batch in loader) == 11
        server.drops = 10**6
        with pytest.raises(InputError, match="in 4 attempts"):
            list(loader)


@pytest.mark.parametrize("path", ["deep/", "deep/*/*.wav", "deep/**"])
def test_a_listing_is_whole_or_it_fails(server, path):
    for name in ("a/1", "b/2", "b/3", "c/4"):
        write_audio(server.root / f"deep/{name}.wav", 0.01)
    server.failing = ["/deep/b/"] * (remote.ATTEMPTS - 1)
    assert (len(discover(f"{server.url}/{path}").clips), server.failing) == (4, [])
    server.failing = ["/deep/b/"] * remote.ATTEMPTS
    with pytest.raises(InputError, match=r"deep/b/ in 4 attempts \(HTTP status 503"):
        discover(f"{server.url}/{path}")


def test_an_answer_with_no_length_cannot_break_off_unseen(server):
    server.has_ranges, server.drops = False, 1
    assert remote.fetch(f"{server.url}/files/clip00.wav") == (server.root / "files/clip00.wav").read_bytes()


def test_a_shard_cut_after_it_was_listed_gives_an_error(backend, server):
    shard = write_tar(server.root / "s.tar", {f"{number}.wav": wav_bytes() for number in range(9)})
    with audiobench.build_loader(f"backend={backend}", f"data.path={server.url}/s.tar", "device=cpu") as loader:
        shard.write_bytes(shard.read_bytes()[:12_288])
        with pytest.raises(InputError, match=r"s\.tar"):
            list(loader)


def test_eviction_is_checked_and_the_check_can_fail(corpus, monkeypatch):
    clips = discover(str(corpus)).clips
    if not page_cache.evict(clips):
        pytest.skip("this file system does not evict")
    page_cache.warm(clips)
    monkeypatch.setattr(page_cache, "_drop", lambda *stretch: None)
    assert not page_cache.evict(clips)


@pytest.mark.slow
def test_a_cold_pass_reads_no_clip_twice_and_evicts_first(backend, corpus, monkeypatch):
    evicted = []
    monkeypatch.setattr(page_cache, "evict", lambda clips: evicted.append({clip.id for clip in clips}) or True)
    monkeypatch.setattr(measuring, "MAX_PASS_CLIPS", 4)
    with audiobench.build_loader(
        f"backend={backend}", f"data.path={corpus}", "device=cpu", "data.cache=cold", "loader.batch_size=2"
    ) as loader:
        batches = loader.timing_feed().batches
        passes = [[name for batch in islice(batches, 9) for name in batch.ids] for _ in range(2)]
    assert list(map(set, passes)) == evicted
    assert len(set(passes[0] + passes[1])) == len(passes[0] + passes[1]) == 8


@pytest.mark.parametrize(("word", "state"), [("auto", "cold"), ("warm", "warm")])
@pytest.mark.slow
def test_a_corpus_larger_than_memory_is_timed_cold_or_warned_of(files, monkeypatch, word, state):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 1000, "available": 500}))
    monkeypatch.setattr("audiobench.loader.memory.total_memory_bytes", lambda: 2**33)  # the loader itself fits
    assert (
        main(
            [
                *QUICK,
                f"data.path={files}",
                "loader.batch_size=1",
                "loader.workers=0",
                f"data.cache={word}",
                "output_dir=out",
            ]
        )
        == 0
    )
    report = Path("out/report.md").read_text()
    assert audiobench.load_result("out").setup.cache.startswith(state)
    assert ("flatters" in report, "opens/s" in report) == (state == "warm", True)


@pytest.mark.slow
def test_a_run_names_its_slowest_clip(tmp_path):
    for number in range(99):
        write_audio(tmp_path / f"data/{number}.wav", 0.02)
    write_audio(tmp_path / "data/huge.flac", 30, rate=48_000, channels=2)
    assert main([*QUICK, "data.path=data", "pipeline=waveform", "output_dir=out"]) == 0
    assert "huge.flac" in [clip.id for clip in audiobench.load_result("out").setup.slowest_clips]


@pytest.mark.slow
def test_a_timed_run_looks_into_only_some_shards(shards, monkeypatch):
    shard, opened = tarred.Shard, []
    monkeypatch.setattr(tarred, "Shard", lambda tar, listing: opened.append(tar) or shard(tar, listing))
    assert main([*QUICK, f"data.path={shards}", "data.sample_shards=1", "output_dir=out"]) == 0
    assert (len(opened), json.loads(Path("out/result.json").read_text())["setup"]["corpus"]["unread_shards"]) == (1, 2)


def test_the_cache_drops_old_samples_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_SAMPLES_BYTES", 5)
    monkeypatch.setattr(cache, "IN_USE_SECONDS", -1)
    names = ["sample-local-mine", *(f"sample-local-{number:016x}" for number in range(3))]
    for name in names:
        cache.cached_folder(str(tmp_path), name, lambda folder: (folder / "a").write_bytes(b"1234"))
        time.sleep(0.02)
    assert {path.name for path in tmp_path.glob("sample-*")} == {names[0], *names[2:]}
