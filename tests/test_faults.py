"""A fault in mid-run, or a damaged file, gives the right answer or a message that names the cause."""

import errno
import json
import os
import random
import signal
import tarfile
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import soundfile
from filelock import FileLock

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.corpus.decoding.plain import decode_plain_clip
from audiobench.corpus.discover import discover
from audiobench.corpus.storage.sources import Source
from audiobench.pipeline.pipeline import pipeline_from
from audiobench.result import damage
from audiobench.result.files import to_json
from tests.support.codecs import by_ffmpeg, by_libsndfile, tones
from tests.support.helpers import (
    QUICK,
    features_by_id,
    noise,
    wait_for,
    wav_bytes,
    write_audio,
    write_manifest,
    write_tar,
)
from tests.support.results import example_result
from tests.test_promises import STORED, leaves

ODD_VALUES = [None, -1, 0, 10**9, 1e300, float("nan"), "", "x", [], {}, [[]], True]


@pytest.mark.parametrize("fault", ["deleted", "cut short"])
@pytest.mark.parametrize("layout", ["files", "manifest", "tar"])
def test_a_file_that_is_lost_under_dali_is_named(layout, fault):
    pytest.importorskip("nvidia.dali")
    files = [write_audio(Path(f"in/{number:02}.wav"), 0.5) for number in range(30)]
    path, lost = "in", files[-1]
    if layout == "manifest":
        path = write_manifest(Path("m.json"), [{"audio_filepath": str(one), "duration": 0.5} for one in files])
    elif layout == "tar":
        parts = [files[:15], files[15:29], files[29:]]
        *_, lost = (
            write_tar(Path(f"{at}.tar"), {one.name: one.read_bytes() for one in part}) for at, part in enumerate(parts)
        )
        path = "*.tar"
    words = ["backend=dali", f"data.path={path}", "loader.batch_size=1", "loader.shuffle=false", "device=cpu"]
    with audiobench.build_loader(*words) as loader:
        next(batches := iter(loader.timing_feed().batches))
        lost.unlink() if fault == "deleted" else os.truncate(lost, 5000)
        if (layout, fault) == ("tar", "deleted"):  # the reader keeps it open, so it is the next epoch that misses it
            batches = iter(loader)
        with pytest.raises(InputError, match=lost.name):
            for _ in range(600):
                next(batches)


@pytest.mark.parametrize("words", [[], ["loader.batch_seconds=9"]])
@pytest.mark.slow
def test_nan_in_a_float_wav_is_a_bad_clip_for_every_backend(any_backend, words):
    samples = noise(0.5)
    soundfile.write("good.wav", samples, 16_000, "FLOAT")
    samples[4000] = np.nan
    soundfile.write("nan.wav", samples, 16_000, "FLOAT")
    words = [*words, "loader.workers=1" if any_backend == "dali" else "loader.workers=0"]
    with pytest.raises(InputError, match=r"nan\.wav: it holds samples that are not finite"):
        features_by_id(any_backend, ".", *words)
    assert list(features_by_id(any_backend, ".", "data.on_error=skip", *words)) == ["good.wav"]


@pytest.mark.parametrize("pattern", ["{}", "[{}]"])
def test_a_file_named_like_an_interpolation_loads(files, pattern):
    write_manifest(Path("m${x}.json"), [{"audio_filepath": str(files / "clip00.wav")}])
    assert len(audiobench.build_loader("data.path=" + pattern.format("m${x}.json"))) == 1
    with pytest.raises(InputError, match="is part of a name, write it"):
        audiobench.build_loader("data.path=m${x}*.json")
    assert len(audiobench.build_loader(r"data.path=m\${x}*.json")) == 1


@pytest.mark.parametrize(("failing", "left"), [(".result.json", []), ("report.html", ["result.json"])])
def test_a_full_folder_leaves_each_file_whole_or_absent(monkeypatch, failing, left):
    write_text = Path.write_text

    def until_full(path, text, **options):
        write_text(path, text[:100] if path.name.startswith(failing) else text, **options)
        if path.name.startswith(failing):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(Path, "write_text", until_full)
        example_result().save("out")
    assert [one.name for one in Path("out").iterdir()] == left
    assert audiobench.load_result(example_result().save("out")) == example_result()


@pytest.mark.parametrize("command", ["run", "report"])
def test_a_verdict_that_cannot_be_saved_is_still_printed(monkeypatch, capsys, files, command):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    words = [*QUICK, f"data.path={files}", "loader.workers=0"]
    if command == "report":
        words = [str(example_result().save("saved"))]
    mkdir = Path.mkdir
    monkeypatch.setattr(Path, "mkdir", lambda path, **keys: (full if "outputs" in path.parts else mkdir)(path, **keys))
    assert main([command, *words]) == 2
    printed = capsys.readouterr()
    assert ("model alone" in printed.out, "Report:" in printed.out) == (True, False)
    assert "No space left" in printed.err


def test_the_next_pack_removes_what_a_killed_one_left(jobs, files, capsys):
    words = ["pack", f"data.path={files}", "pack.to=shards"]
    program = "import sys, time; from audiobench.cli.main import main; from audiobench.corpus import audio; "
    packing = jobs.python("-c", program + "audio.read = lambda clip: time.sleep(600); main(sys.argv[1:])", *words)
    (tar, *_) = wait_for(lambda: list(Path().glob(".shards.unfinished-*/shards/*.tar")))
    packing.send_signal(signal.SIGKILL)
    jobs.finish([packing])
    (running := Path(".shards.unfinished-running/shards")).mkdir(parents=True)
    with FileLock(running.with_name("lock")):
        assert main(words) == 0
    assert f"Removed {tar.parents[1].absolute()}" in capsys.readouterr().out
    assert list(Path().glob(".shards*")) == [running.parent]


def test_a_short_pair_and_samples_of_64_bits_are_named():
    changed("watch", ("watched", "history", 1), [])
    with pytest.raises(InputError, match=r"watched\.history\.1\.0 is missing"):
        audiobench.load_result("result.json")
    sound = wav_bytes()
    with pytest.raises(InputError, match="format that is not read"):
        audio.decode(Clip("a", Source("a")), sound[:34] + b"\x40" + sound[35:])


def changed(name, path, value):
    data = json.loads((STORED / f"format-1/{name}.json").read_text())
    reduce(getitem, path[:-1], data)[path[-1]] = value
    Path("result.json").write_text(json.dumps(data))
    return data


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (("timings", "ranks"), [], "timings.ranks is empty"),
        (("timings", "ranks", 0, "blocks"), [], "timings.ranks.0.blocks is empty"),
        (("timings", "ranks", 0, "blocks", 0, "together", "wait_ms"), [1], "blocks.0.together.wait_ms does not fit"),
        (("summary", "loader_ms"), float("nan"), "summary.loader_ms is not a finite number"),
        (("environment",), {}, "environment.time is missing"),
        (("config",), reduce(lambda inner, _: {"a": inner}, range(300), {}), "config.a.a is nested"),
    ],
)
@pytest.mark.parametrize("command", ["report result.json", "diff result.json result.json", "plan result.json"])
def test_a_damaged_result_has_its_field_named_and_nothing_is_written(capsys, command, path, value, said):
    changed("run", path, value)
    assert main([*command.split(), "output_dir=out"]) == 2
    assert said in capsys.readouterr().err
    assert not Path("out").exists()


BLOCK = ("timings", "ranks", 0, "blocks", 0)


@pytest.mark.parametrize(
    ("name", "path", "value", "named"),
    [
        ("compare", ("rows", 1, "baseline"), 99, "rows.1.baseline"),
        ("compare", ("rows", 0, "repeats"), [], "rows.0.repeats"),
        ("check", ("parity", "errors"), [], "parity.errors"),
        ("check", ("coverage", "ranks"), [], "coverage.ranks"),
        ("check", ("contents", "percentiles"), {}, "contents.percentiles"),
        ("diff", ("changes", 0, "ratio"), None, "changes"),
        ("plan", ("evidence", "costs", 0, "store"), "x", "evidence.costs.0.store"),
        ("plan", ("evidence", "costs", 0, "setup"), None, "evidence.costs.0.setup"),
        ("plan", ("evidence", "workers"), 10**9, "evidence.workers"),
        ("plan", ("conditions", "ranks"), 10**9, "conditions.ranks"),
        ("plan", ("options",), [], "recommended"),
        ("profile", ("script", "picked"), 9, "script.picked"),
        ("tune", ("confirmations", 0, "overrides"), [], "confirmations.0.overrides"),
        ("run", ("summary", "step_ms"), 0, "summary.step_ms"),
        ("run", ("summary", "stall_ms"), {}, "summary.stall_ms"),
        ("run", (*BLOCK, "batches"), [], "timings.ranks.0.blocks.0.batches"),
        ("run", (*BLOCK, "model", "timed_from"), 10**9, "timings.ranks.0.blocks.0.model"),
        ("run", (*BLOCK, "together", "copy_ms"), [], "timings.ranks.0.blocks.0.together.copy_ms"),
    ],
)
def test_a_field_that_contradicts_another_is_named_too(name, path, value, named):
    changed(name, path, value)
    with pytest.raises(InputError, match=rf": {named}( is empty| does not fit|=\d+ is not valid)"):
        audiobench.load_result("result.json")


def test_damage_that_only_rendering_meets_writes_nothing_either(capsys, monkeypatch):
    monkeypatch.setattr(damage, "_conditions", lambda part: {})
    changed("compare", ("rows", 1, "baseline"), 99)
    assert main(["report", "result.json", "output_dir=out"]) == 2
    assert "result.json is damaged" in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.slow
def test_unknown_fields_are_kept_when_a_result_is_rendered_again():
    data = changed("run", ("timings", "ranks", 0, "later"), {"a": [1, 2]}) | {"unknown": 3, "more": "x"}
    Path("result.json").write_text(json.dumps(data))
    assert main(["report", "result.json", "output_dir=out", "what_if.step_ms=9"]) == 0
    del data["prediction"]
    assert leaves(data).items() <= leaves(json.loads(Path("out/result.json").read_text())).items()


@pytest.mark.parametrize("name", ["run", "profile", "compare", "tune", "check", "watch", "plan", "diff"])
def test_any_damage_to_a_result_is_an_input_error_or_leaves_it_whole(name):
    rng, refused = random.Random(name), 0
    paths = list(leaves(json.loads((STORED / f"format-1/{name}.json").read_text())))
    for _ in range(12):
        path = (path := rng.choice(paths))[: rng.randint(1, len(path))]
        data = changed(name, path, rng.choice(ODD_VALUES))
        try:
            result = audiobench.load_result("result.json")
        except InputError:
            refused += 1
        else:
            result.document()
            others = {place: leaf for place, leaf in leaves(data).items() if place[: len(path)] != path}
            assert others.items() <= leaves(json.loads(to_json(result))).items()
    assert refused


def damaged(data, rng, reach):
    """A few of its first bytes changed, or all from one of them on missing."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(min(reach, len(data)))] = rng.choice(
            [0, 255, rng.randrange(256), rng.choice(b":-[{$&*!| \n")]
        )
    return bytes(data[: rng.randrange(reach)] if rng.random() < 0.1 else data)


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[1] / "examples/recipes").glob("*.yaml")), ids=lambda one: one.stem
)
def test_a_damaged_recipe_gives_settings_or_an_input_error(file):
    rng = random.Random(0)
    for _ in range(8):
        Path("r.yaml").write_bytes(damaged(file.read_bytes(), rng, file.stat().st_size))
        with suppress(InputError):
            settings = settings_from(compose(["recipe=r.yaml", "data.path=x"]))
            assert pipeline_from(settings.pipeline).output.bins > 0


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_with_a_damaged_header_gives_all_its_recordings_or_an_input_error(format):
    members = {
        f"{'n' * 60 * (format != tarfile.USTAR_FORMAT)}{at}{'x' * 50}.wav": wav_bytes(0.01, at) for at in range(3)
    }
    sound, rng = write_tar(Path("a.tar"), members, format).read_bytes(), random.Random(format)
    with tarfile.open("a.tar") as archive:
        starts = [one.offset for one in archive]
    for _ in range(60):
        start = rng.choice(starts)
        Path("a.tar").write_bytes(sound[:start] + damaged(sound[start:], rng, 512))
        with suppress(InputError):
            assert [data for _, data in audio.read_many(discover("a.tar").clips)] == list(members.values())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # it would be printed as a traceback
@pytest.mark.parametrize(
    "kind", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "OPUS", "MP3", "ipod", "webm"]
)
def test_a_damaged_audio_header_gives_the_same_samples_by_every_way_or_an_input_error(kind, tmp_path):
    """A header that states another rate or length may be as sound as the first, so the ways are held to each other."""
    if kind.islower():
        sound = by_ffmpeg(tmp_path / "a", kind, "aac" if kind == "ipod" else "libopus", tones(1, 48_000), 48_000)
    else:
        sound = by_libsndfile(*(("OGG", "OPUS") if kind == "OPUS" else (kind, None)), tones(1))
    rng, clip = random.Random(kind), Clip("a", Source("a"))
    for _ in range(40):
        data = damaged(sound, rng, 200 if kind == "NIST" else 64)
        plain = decode_plain_clip(clip, data)
        with suppress(InputError):
            audio.header(clip, data)
            samples, rate_hz = audio.decode(clip, data, "quick")
            assert len(samples) and np.isfinite(samples).all()
            assert plain is None or (plain[1] == rate_hz and np.allclose(scaled(plain[0]), scaled(samples), atol=1e-4))


def scaled(samples):
    return samples / 2**15 if samples.dtype == np.int16 else samples
