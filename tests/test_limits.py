"""Input past a limit is refused quickly, in little memory, with the key to change."""

import gzip
import json
import re
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from braceexpand import UnbalancedBracesError, braceexpand
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.corpus.patterns import count_alternatives
from audiobench.corpus.storage import columnar
from tests.support.helpers import features_by_id, wav_bytes, write_audio, write_manifest, write_tar

# Each case may add 1 GB to what the imports took, and use 20 s of CPU time. Past either, the process dies.
CAPPED = """
import json, resource, sys, psutil
import audiobench.backends.torch.backend, audiobench.experiments.run, audiobench.experiments.runner
from audiobench.cli.main import main
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
for words in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 20, -1))
    print(f"status {main(words)}.", file=sys.stderr, flush=True)
"""


def long_wav(path, seconds):
    """Sparse, so that it takes no room."""
    head, size = wav_bytes()[:44], seconds * 32_000
    with Path(path).open("wb") as file:
        file.write(head[:4] + (size + 36).to_bytes(4, "little") + head[8:40] + size.to_bytes(4, "little"))
        file.truncate(44 + size)


def test_each_is_refused_under_a_cap_on_memory_and_time(jobs, files):
    long_wav("long.wav", 7200)
    row = write_manifest(Path("one.json"), [{"audio_filepath": str(files / "clip00.wav"), "text": "a" * 10**7}])
    Path("text.json.gz").write_bytes(gzip.compress(row.read_bytes()) * 2000)
    levels = [(f"a{level}", f"a{level - 1}") for level in range(1, 60)]
    Path("alias.yaml").write_text("a0: &a0 [x]\n" + "".join(f"{a}: &{a} [*{b}, *{b}]\n" for a, b in levels))
    Path("merge.yaml").write_text("a0: &a0 {x: 1}\n" + "".join(f"{a}: &{a} {{<<: [*{b}, *{b}]}}\n" for a, b in levels))
    Path("chain.yaml").write_text("a0: x\n" + "".join(f"{a}: ${{{b}}}${{{b}}}\n" for a, b in levels))
    with Path("large.json").open("wb") as file:
        file.truncate(2**33)
    huge = "loader.batch_size loader.prefetch pipeline.mel.n_mels pipeline.spectrogram.n_fft pipeline.resample.rate_hz"
    own = f"data.path={files}"
    cases = {f"{key}={10**9}": f"{key}={10**9} is not valid" for key in huge.split()} | {
        "data.path=shard-{0..999999999}.tar": "limit of 1,000,000 paths",
        "data.path={a{0..99999}{0..99999},b}.tar": "limit of 1,000,000 paths",
        "loader.workers=5000": "loader.workers=5000 is not valid",
        "loader.batch_seconds=1e12": "loader.batch_seconds=.* is not valid",
        f"{own} loader.batch_size=1000000": "Lower loader.batch_size",
        f"{own} loader.batch_size=9000 loader.workers=1000 loader.prefetch=1000": "loader.workers or loader.prefetch",
        f"{own} pipeline=whisper pipeline.fix_length.samples={10**9} pipeline.mel.n_mels=4096": "sizes in pipeline",
        f"{own} ranks=60000": "ranks=60000 would take",
        "data.path=text.json.gz": "200 times its size",
        "data.path=one.json": "limit of 1,048,576 characters",
        "data.path=long.wav": "data.window_seconds=30",
        "recipe=alias.yaml": "its aliases written out",
        "recipe=merge.yaml": "its aliases written out",
        "recipe=chain.yaml": "its interpolations written out",
        "diff large.json large.json": "over the limit of 268,435,456 bytes",
    }
    statuses, (output,) = jobs.finish([jobs.python("-c", CAPPED, json.dumps(list(map(str.split, cases))))])
    assert statuses == [0], output
    for said, expected in zip(output.split("status 2.\n")[:-1], cases.values(), strict=True):
        assert re.search(expected, said), said
    assert not Path("outputs").exists()


@given(st.lists(st.sampled_from(["{", "}", ",", "a", "{1..3}", "{09..2..3}", "{a..d}", "{x,y}", ".."]), max_size=9))
def test_a_patterns_paths_are_counted_without_listing_them(parts):
    try:
        listed = list(braceexpand("".join(parts), escape=False))
    except UnbalancedBracesError:
        return
    is_nested = all(depth >= 0 for depth in accumulate((part == "{") - (part == "}") for part in parts))
    assert count_alternatives("".join(parts)) == len(listed) or not is_nested


@pytest.mark.parametrize(("limit", "said"), [("MAX_ROWS", "has 3 rows"), ("MAX_GROUP_BYTES", "fewer rows to a group")])
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_row_group_has_limits(monkeypatch, name, limit, said):
    table = pa.table({"audio": [{"bytes": wav_bytes(), "path": "a.wav"}] * 3})
    if name == "a.parquet":
        pq.write_table(table, name)
    else:
        with pa.ipc.new_stream(name, table.schema) as writer:
            writer.write(table)
    assert len(audiobench.build_loader(f"data.path={name}", "loader.batch_size=1")) == 3
    monkeypatch.setattr(columnar, limit, 2)
    with pytest.raises(InputError, match=said):
        audiobench.build_loader(f"data.path={name}")


def test_the_estimate_counts_every_rank_against_the_cgroups_memory(files, monkeypatch):
    monkeypatch.setattr("audiobench.loader.memory.total_memory_bytes", lambda: 10**8)
    audiobench.build_loader(f"data.path={files}", "loader.workers=2")
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match=r"2 workers, 4 ranks.\nLower loader.workers"):
        audiobench.build_loader(f"data.path={files}", "loader.workers=2", "device=cpu")


@pytest.mark.parametrize(
    ("backend", "layout"), list(product(["torch", "torch_fast", "dali"], ["file", "manifest", "tar"]))
)
def test_windows_hold_all_of_a_recording_once(backend, layout):
    whole = soundfile.read(write_audio(Path("a.wav"), 2.6), dtype="float32")[0]
    path = {
        "file": lambda: "a.wav",
        "manifest": lambda: write_manifest(
            Path("m.json"), [{"audio_filepath": "a.wav", "offset": 0.5, "duration": 2.1, "text": "x"}]
        ),
        "tar": lambda: write_tar("a.tar", {"a.wav": Path("a.wav").read_bytes(), "a.txt": b"x"}),
    }[layout]()
    words = ["pipeline=waveform", "data.window_seconds=1", "loader.shuffle=false", "backend.pool=thread"][
        : 3 + (backend != "dali")
    ]
    windows = list(features_by_id(backend, path, *words).values())
    assert [one.shape[1] for one in windows] == [16_000, 16_000, 1600 if layout == "manifest" else 9600]
    np.testing.assert_allclose(np.concatenate(windows, 1)[0], whole[8000 * (layout == "manifest") :], atol=1e-6)


@pytest.mark.slow
def test_a_recording_past_the_limit_on_a_clip_is_timed_in_windows():
    long_wav("long.wav", 4 * 3600)
    words = ["data.path=long.wav", "data.window_seconds=8", "device=cpu", "loader.batch_size=2"]
    with audiobench.build_loader(*words, "loader.workers=0") as loader:
        assert (len(loader), next(iter(loader)).texts) == (900, ["", ""])
    assert main([*words, "model=emulated", "model.step_ms=2", "measure.seconds=0.2", "output_dir=out"]) == 0
    assert "cut into windows" in Path("out/report.md").read_text()


def test_an_overstated_duration_makes_no_window_past_the_end():
    write_audio(Path("a.wav"), 1.98)
    write_manifest(Path("m.json"), [{"audio_filepath": "a.wav", "duration": 2.1}])
    assert len(features_by_id("torch", "m.json", "data.window_seconds=1", "loader.workers=0")) == 2


def test_the_estimate_charges_neither_a_windows_recording_nor_one_long_clip_to_every_worker(monkeypatch):
    monkeypatch.setattr("audiobench.loader.memory.total_memory_bytes", lambda: 3 * 10**9)
    for number in range(200):
        long_wav(f"{number:03}.wav", 3600 if number == 99 else 1)
    assert len(audiobench.build_loader("data.path=.", "loader.workers=8")) == 13
    assert (
        len(audiobench.build_loader("data.path=[000.wav,099.wav]", "loader.workers=8", "data.window_seconds=9")) == 26
    )
