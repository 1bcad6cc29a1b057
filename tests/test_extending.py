"""A new format, stage or backend is one file and one line. Each test adds one to a copy of the package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import audiobench
from audiobench.cli.main import main
from audiobench.config.compose import CONFIG_ROOT
from tests.support.helpers import QUICK, wav_bytes, write_audio

pytestmark = pytest.mark.slow

OWN_BACKEND = ["backend._target_=examples.own_backend.Soxr", "pipeline=waveform"]
FORMAT = """
import struct

from audiobench.corpus.catalog import Clip
from audiobench.corpus.formats.base import Format
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import ByteRange


def read_bundle(path, listing):
    data, at = paths.read_file(path), 0
    while at < len(data):
        (size,) = struct.unpack_from("<I", data, at)
        yield Clip(str(at), ByteRange(path, size, f"{at}.wav", at + 4))
        at += 4 + size


FORMATS = [Format("bundle", read_bundle, extension="bundle")]
"""
STAGE = """
import torch

from audiobench.corpus import audio
from audiobench.pipeline.stage import Stage


class Hum(Stage):
    name = "hum"
    takes = ("waveform",)
    path: str

    @property
    def data_path(self):
        return self.path

    def torch_form(self, pipeline, rng):
        (clip,) = pipeline.data[self.name].clips
        hum = torch.from_numpy(audio.decode(clip, audio.read(clip))[0].T)
        return lambda signal: signal + hum[:, : signal.shape[1]]
"""


def check_with(module, text, *words, listed_in=None):
    """`check`, run from a copy of the package that has one more file, perhaps named on one line of another."""
    package = Path(shutil.copytree(Path(audiobench.__file__).parent, "extended/audiobench"))
    shutil.copytree(CONFIG_ROOT, package / "configs", dirs_exist_ok=True)
    (package / module).write_text(text)
    if listed_in:
        listing = package / listed_in
        listing.write_text(listing.read_text().replace('("lhotse",', f'("{Path(module).stem}", "lhotse",'))
    command = [sys.executable, "-m", "audiobench", "check", *QUICK, *words, "output_dir=../out"]
    done = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(Path("out/result.json").read_text())


def test_a_format_whose_clips_lie_at_offsets(backend, tmp_path):
    clips = [wav_bytes(0.2, seed) for seed in range(5)]
    (tmp_path / "all.bundle").write_bytes(b"".join(len(clip).to_bytes(4, "little") + clip for clip in clips))
    words = [f"data.path={tmp_path / 'all.bundle'}", f"backend={backend}"]
    result = check_with("corpus/formats/bundle.py", FORMAT, *words, listed_in="corpus/discover.py")
    assert (result["corpus"]["source"], result["coverage"]["unique"], result["parity"]["passed"]) == ("bundle", 5, True)


def test_a_stage_that_owns_data(files, tmp_path):
    words = [f"data.path={files}", "pipeline=waveform", f"+pipeline.hum.path={write_audio(tmp_path / 'hum.wav', 1)}"]
    result = check_with("pipeline/stages/hum.py", STAGE, *words, "backend=torch_fast")
    assert "hum" in [error["stage"] for error in result["parity"]["errors"]]


def test_an_outside_backend_is_held_to_parity_and_timed(tmp_path):
    for number in range(4):
        write_audio(tmp_path / f"in/{number}.wav", 0.3, rate=22_050, seed=number)
    words = ["compare", *QUICK, *OWN_BACKEND, "+backend.quality=QQ,HQ", "data.path=in", "compare.repeats=2"]
    assert main([*words, "output_dir=out"]) == 0
    rough, fine = audiobench.load_result("out").rows
    assert (rough.status, "it aliases" in rough.reason) == ("failed", True)
    assert fine.parity.resample_db > 40
    assert (fine.status, list(fine.summary.stage_ms)) == (
        "measured",
        ["read", "decode", "downmix", "resample", "collate"],
    )


def test_an_outside_backend_that_leaves_out_a_stage_fails_parity(files):
    assert main(["check", *QUICK, OWN_BACKEND[0], f"data.path={files}", "output_dir=out"]) == 1
    assert audiobench.load_result("out").parity.stage == "preemphasis"


def test_an_outside_backend_must_be_one():
    with pytest.raises(audiobench.InputError, match=r"must be a subclass of audiobench\.Backend"):
        audiobench.build_loader("backend._target_=builtins.repr", "device=cpu")
