import io
import json
import tarfile
import time
from dataclasses import replace
from importlib import import_module

import numpy as np
import psutil
import soundfile

import audiobench

QUICK = ["device=cpu", "model=emulated", "model.step_ms=2", "measure.seconds=0.2", "loader.batch_size=4"]


def noise(seconds, rate=16_000, channels=1, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, (round(seconds * rate), channels))


def write_audio(path, seconds, rate=16_000, channels=1, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise(seconds, rate, channels, seed), rate)
    return path


def wav_bytes(seconds=0.1, seed=0):
    encoded = io.BytesIO()
    soundfile.write(encoded, noise(seconds, seed=seed), 16_000, format="WAV")
    return encoded.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=format) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def features_by_id(backend, path, *overrides):
    """One epoch, as each clip's unpadded features."""
    with audiobench.build_loader(
        *f"backend={backend}".split(), f"data.path={path}", "device=cpu", *overrides
    ) as loader:
        return {
            name: features[:, :length].cpu().numpy()
            for batch in loader
            for name, features, length in zip(batch.ids, batch.features, batch.lengths, strict=True)
        }


def assert_same_features(ours, theirs):
    """NeMo's own bar for DALI against torch."""
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).mean() < 1e-4
    assert np.abs(ours - theirs).max() < 1e-2


def plant_fault(set_attribute, backend, stage_name, change):
    """Have one backend run a changed stage in place of the one that it is given."""
    from audiobench.backends.registry import open_backend

    def faulty(job):
        if job.backend.label != backend:
            return open_backend(job)
        stages = (one.model_copy(update=change) if one.name == stage_name else one for one in job.pipeline.stages)
        return open_backend(replace(job, pipeline=replace(job.pipeline, stages=tuple(stages))))

    set_attribute(import_module("audiobench.loader.loader"), "open_backend", faulty)  # which the parity gate calls


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
