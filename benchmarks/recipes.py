"""`recipe=` against NeMo's own loader, on six configs: their batch sizes, their mix of clips, and their time."""

import json
import subprocess
import sys
import tarfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile

import audiobench
from benchmarks.trainers import HERE, own_python

RATE_HZ = 16_000
SECONDS = {"short": (2.0, 6.0), "long": (9.0, 14.0)}
CLIPS = {"short": 2048, "long": 1024}
RECORDINGS = 64  # of each set, which its clips link to
SHARDS = 4
EDGE_SECONDS = 7.5  # between the sets, at any speed
MOST_BATCHES = 400
ROUNDS = 3
TIME_ERROR = 0.25
SIZE_ERROR = 0.05  # of the mean batch of each set's clips
MIX_ERROR = 0.03  # of the short clips' share


def write_corpus(folder: Path) -> None:
    """Write each set as FLAC files and as a tarred set."""
    random = np.random.default_rng(0)
    for name, (least, most) in SECONDS.items():
        lengths = random.integers(int(least * RATE_HZ), int(most * RATE_HZ), RECORDINGS).tolist()
        rows = []
        for number in range(CLIPS[name]):
            file = folder / f"{name}{number}.flac"
            if number < RECORDINGS:
                soundfile.write(file, 0.05 * random.standard_normal(lengths[number]), RATE_HZ)
            else:
                file.hardlink_to(folder / f"{name}{number % RECORDINGS}.flac")
            seconds = lengths[number % RECORDINGS] / RATE_HZ
            rows.append({"audio_filepath": str(file), "duration": seconds, "text": "a word " * round(2 * seconds)})
        _write_rows(folder / f"{name}.json", rows)
        (folder / name).mkdir()
        tarred = []
        for shard in range(SHARDS):
            with tarfile.open(folder / name / f"audio_{shard}.tar", "w", dereference=True) as tar:
                for row in rows[shard::SHARDS]:
                    tar.add(row["audio_filepath"], member := Path(row["audio_filepath"]).name)
                    tarred.append(row | {"audio_filepath": member, "shard_id": shard})
        _write_rows(folder / name / "tarred_audio_manifest.json", tarred)


def _write_rows(file: Path, rows: list[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def configs(folder: Path) -> dict[str, dict[str, Any]]:
    both = f"{folder}/short.json,{folder}/long.json"
    manifests = [[f"{folder}/{name}/tarred_audio_manifest.json"] for name in SECONDS]
    tars = [[f"{folder}/{name}/audio__OP_0..{SHARDS - 1}_CL_.tar"] for name in SECONDS]
    speed = {"prob": 0.5, "sr": RATE_HZ, "resample_type": "kaiser_fast"}
    augmentor = {"speed": speed, "gain": {"prob": 1.0}, "white_noise": {"prob": 1.0}}
    inputs = [{"type": "nemo", "manifest_filepath": f"{folder}/{name}.json"} for name in SECONDS]
    return {
        "plain": {"manifest_filepath": both},
        "augmented": {"manifest_filepath": both, "augmentor": augmentor},
        "tarred": {"is_tarred": True, "manifest_filepath": manifests[0][0], "tarred_audio_filepaths": tars[0][0]},
        "bucketed": {
            "is_tarred": True,
            "manifest_filepath": manifests,
            "tarred_audio_filepaths": tars,
            "batch_size": 1,
            "bucketing_batch_size": 8,
            "bucketing_weights": [1, 2],
        },
        "Lhotse": {
            "use_lhotse": True,
            "manifest_filepath": [f"{folder}/{name}.json" for name in SECONDS],
            "batch_size": None,
            "batch_duration": 120,
            "use_bucketing": True,
            "num_buckets": 3,
            # Until NeMo's buffers have filled with long clips, it favours short ones.
            "bucket_buffer_size": 200,
            "shuffle_buffer_size": 200,
            "bucket_duration_bins": [4.0, EDGE_SECONDS],
        },
        "weighted": {"use_lhotse": True, "input_cfg": [inputs[0] | {"weight": 1}, inputs[1] | {"weight": 3}]},
    }


def describe(lengths: list[list[int]]) -> dict[str, float]:
    """Give the mean size of the batch in which a clip of each set comes, and the short clips' share."""
    sizes = [(length < EDGE_SECONDS * RATE_HZ, len(batch)) for batch in lengths for length in batch]
    shares = Counter(is_short for is_short, _ in sizes)
    means = {is_short: fmean(size for own, size in sizes if own == is_short) for is_short in shares}
    return {"short": means[True], "long": means.get(False, 0.0), "share": shares[True] / len(sizes)}


def compare(recipe: Path, nemo: "subprocess.Popen[str]") -> dict[str, Any]:
    assert nemo.stdin and nemo.stdout
    ratios = []
    for number in range(ROUNDS):
        print(recipe, file=nemo.stdin, flush=True)
        theirs = json.loads(next(line for line in nemo.stdout if line.startswith("RESULT")).removeprefix("RESULT"))
        output = recipe.with_suffix(f".{number}")
        words = [f"recipe={recipe}", "model=emulated", "model.step_ms=1", "measure.seconds=4", f"output_dir={output}"]
        subprocess.run([sys.executable, "-m", "audiobench", *words], check=True, capture_output=True)
        result = audiobench.load_result(output)
        assert result.summary
        ratios.append(result.summary.loader_ms / theirs["loader_ms"])
    with audiobench.build_loader(f"recipe={recipe}", "pipeline=waveform") as loader:
        ours = describe([batch.lengths.tolist() for batch in loader])
    nemos = describe(theirs["lengths"])
    sizes_agree = all(abs(ours[name] - nemos[name]) <= SIZE_ERROR * nemos[name] for name in SECONDS)
    return {
        "ours": ours,
        "NeMo's": nemos,
        "NeMo's ms": theirs["loader_ms"],
        "ratio": median(ratios),
        "batches agree": sizes_agree and abs(ours["share"] - nemos["share"]) <= MIX_ERROR,
        "says so": "NeMo's own loader may be slower" in result.document().lead,
    }


def main(names: Sequence[str] = ()) -> dict[str, Any]:
    cases = {}
    words = [str(own_python()), str(HERE / "nemo_loader.py"), str(MOST_BATCHES)]
    pipe = subprocess.PIPE
    with TemporaryDirectory() as scratch, subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True) as nemo:
        write_corpus(folder := Path(scratch))
        for name, keys in configs(folder).items():
            if names and name not in names:
                continue
            train_ds = {"sample_rate": RATE_HZ, "batch_size": 16, "shuffle": True, "num_workers": 2} | keys
            recipe = folder / f"{name}.yaml"
            recipe.write_text(json.dumps({"model": {"train_ds": train_ds, "preprocessor": {"features": 80}}}))
            cases[name] = compare(recipe, nemo)
            print(name, cases[name], flush=True)
    is_true = (case["says so"] or abs(case["ratio"] - 1) <= TIME_ERROR for case in cases.values())
    return {"cases": cases, "met": all(is_true) and all(case["batches agree"] for case in cases.values())}
