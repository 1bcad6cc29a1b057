"""The throttled link, on a clock that only its sleeps advance."""

from pathlib import Path
from types import SimpleNamespace

import pytest

import audiobench
from audiobench.corpus.storage import link as link_module
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.link import Link


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=100.0, monotonic=lambda: clock.now_s)
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(link_module, "time", clock)
    return clock


def test_a_request_waits_for_the_latency_and_then_for_its_bytes(clock, tmp_path):
    Path("a.bin").write_bytes(content := bytes(range(250)) * 4000)
    link = Link(tmp_path)
    link.limit(latency_ms=30, megabytes_per_second=5)
    assert paths.read_file(f"{link.url}/a.bin") == content
    assert clock.now_s - 100 == pytest.approx(0.03 + 0.2, abs=0.002)
    assert link.carried_bytes() == 10**6


def test_readers_that_come_together_share_the_link(clock, tmp_path):
    link = Link(tmp_path)
    link.limit(None, 5)
    link.request(10**6)
    clock.now_s = 100.0
    Link(tmp_path).request(10**6)
    assert clock.now_s - 100 == pytest.approx(0.4, abs=0.002)


def test_a_folder_with_no_link_is_read_and_never_written(shards):
    before = sorted(shards.iterdir())
    with audiobench.build_loader(f"data.path={Link(shards).url}", "loader.workers=0") as loader:
        assert sum(len(batch.ids) for batch in loader) == 11
    assert sorted(shards.iterdir()) == before


def test_readers_of_one_file_do_not_stay_in_step(tmp_path, monkeypatch):
    Path("a.bin").write_bytes(content := bytes(range(250)) * 400)
    Link(tmp_path).limit(None, None)

    def requests():
        sizes = []
        monkeypatch.setattr(Link, "request", lambda link, size_bytes: sizes.append(size_bytes))
        with paths.open_file(f"{Link(tmp_path).url}/a.bin", 10_000) as file:
            assert b"".join(iter(lambda: file.read(100), b"")) == content
        return sizes

    first, second = requests(), requests()
    assert (sum(first), sum(second), first == second) == (len(content), len(content), False)
    assert all(5000 <= size <= 15_100 for size in first[:-1])
