import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader

import audiobench
from audiobench.analysis.analysis import Analysis
from audiobench.analysis.hotspots import with_predictions
from audiobench.cli.main import main
from audiobench.findings.whereabouts import audio_words
from audiobench.result.hotspots import Hotspot
from audiobench.timing.audio_calls import AudioCalls
from audiobench.timing.hotspots import hotspots_from
from audiobench.timing.sampler import SIGNAL, Frame, Samples, Spent
from audiobench.timing.sampling import LoaderSampling
from tests.support.helpers import QUICK
from tests.support.simulation import Simulation, World

SOURCE = """\
def prepare(path):
    audio = sf.read(path)
    for sample in audio:
        level = abs(sample)
        peak = max(peak, level)
        spectrum = A @ A
    return my_resample(audio)
"""
MATRIX = np.ones((500, 500))


def test_stacks_are_summed_by_the_users_line():
    (file := Path("own.py").absolute()).write_text(SOURCE)
    fetch = Frame(torch.utils.data.dataloader.__file__, "fetch", 1)

    def at(line, *beneath):
        return (*beneath, Frame(str(file), "prepare", line), fetch)

    spent = {
        at(2, Frame(soundfile.__file__, "_cdata_io", 9), Frame(soundfile.__file__, "read", 1)): Spent(0, 60, 20, 8),
        at(4): Spent(python=30),
        at(5): Spent(python=70),
        at(6): Spent(native=40),
        at(7): Spent(native=20),
        (Frame(torch.utils.data._utils.collate.__file__, "collate", 5), fetch): Spent(native=10),
    }
    found = hotspots_from([(Samples(2, spent), 1 / 2)])
    assert [(one.function, one.line, one.loop, one.category, one.ms_per_batch) for one in found] == [
        ("prepare", 5, (4, 5), "other", 50),
        ("prepare", 2, None, "decoding", 40),
        ("prepare", 6, None, "other", 20),
        ("prepare", 7, None, "resampling", 10),
        ("collate", 0, None, "collation", 5),
    ]
    assert (found[1].calls[0].function, found[1].waiting_share, found[1].queued_ms) == ("read", 0.25, 4)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stall_without_a_line_is_predicted(workers):
    spots = [Hotspot("f", "f.py", 1, "other", ms, 1.0, 0.0, 0.0, True) for ms in (120, 80)]
    analysis = Analysis(Simulation(World(200, 30, workers)).measure().timings)
    truths = [Simulation(World(left_ms, 30, workers)).true_stall(2000) for left_ms in (80, 120)]
    assert [one.stall_without for one in with_predictions(spots, analysis)] == pytest.approx(truths, abs=0.01)


def multiply():
    product = MATRIX @ MATRIX
    return float(product[0, 0])


def count_up():
    level = 0
    for sample in range(100_000):
        level += sample
    return level


def doze():
    time.sleep(0.01)
    return 0


class Calls(torch.utils.data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 10**5

    def __getitem__(self, number):
        return self.function()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("function", "waits"), [(multiply, False), (count_up, False), (doze, True)])
def test_a_real_loaders_only_cost_comes_first(function, waits, workers):
    threads = set(threading.enumerate())
    with LoaderSampling() as sampling:
        sampling.run_phase(iter(DataLoader(Calls(function), 2, num_workers=workers)).__next__, 3)
        first = sampling.hotspots(works_ahead=bool(workers))[0]
    assert (first.function, first.waiting_share > 0.5) == (function.__name__, waits)
    assert (signal.getsignal(SIGNAL), signal.set_wakeup_fd(-1)) == (signal.SIG_DFL, -1)
    assert not [one for one in set(threading.enumerate()) - threads if "audiobench" in one.name]


@pytest.mark.slow
def test_measure_gives_hotspots():
    result = audiobench.measure(DataLoader(Calls(doze), 2, num_workers=1), str, seconds=1)
    assert (result.hotspots[0].source, "doze  test_hotspots.py:" in str(result)) == ("time.sleep(0.01)", True)
    assert audiobench.load_result(result.save("out")) == result


@pytest.mark.slow
def test_the_command_line_gives_those_of_an_own_stage(files, capsys):
    Path("stages.py").write_text("import time\n\ndef slow(values):\n    time.sleep(0.01)\n    return values\n")
    assert main([*QUICK, f"data.path={files}", "+pipeline.slow._target_=stages.slow", "output_dir=out"]) == 0
    first = audiobench.load_result("out").hotspots[0]
    assert (first.function, first.line) == ("slow", 4)
    assert "stages.py:4" in capsys.readouterr().out


@pytest.mark.parametrize("library", ["soundfile", "torchcodec"])
def test_calls_of_audio_libraries_show_the_codec_the_rates_and_the_share_that_is_read(library):
    soundfile.write("clip.mp3", np.zeros(4 * 48_000), 48_000)
    if library == "torchcodec":
        decoders = pytest.importorskip("torchcodec.decoders", exc_type=(ImportError, RuntimeError, OSError))
    calls, read = AudioCalls(), soundfile.SoundFile.read
    for _ in range(3):
        with calls.noting():
            if library == "soundfile":
                soxr.resample(soundfile.read("clip.mp3", 48_000)[0], 48_000, 16_000)
            else:
                decoders.AudioDecoder("clip.mp3", sample_rate=16_000).get_samples_played_in_range(1, 2)
    assert audio_words(calls.summary(), used_seconds=0.1) == (
        "48 kHz MP3, resampled to 16 kHz, 25% of each file is read, 10% of what is decoded is used"
    )
    assert calls.repeats_files == (library == "soundfile")
    assert soundfile.SoundFile.read is read


def test_each_line_that_decodes_is_described_by_its_own_files():
    soundfile.write("speech.flac", np.zeros(16_000), 16_000)
    soundfile.write("noise.wav", np.zeros(10 * 48_000), 48_000)
    with (calls := AudioCalls()).noting():
        soundfile.read("speech.flac")
        soxr.resample(soundfile.read("noise.wav")[0], 48_000, 16_000)
    speech, noise = (audio_words(calls.summary(line), used_seconds=1) for line in sorted(calls.file_seconds))
    assert (speech, noise) == ("16 kHz FLAC", "48 kHz WAV, resampled to 16 kHz, 10% of what is decoded is used")


def test_a_wait_for_a_loaders_own_threads_goes_to_their_line():
    def fetch_one(number):
        time.sleep(0.05)

    with LoaderSampling() as sampling, ThreadPoolExecutor(2) as pool:
        sampling.select(None, 1.0)
        for _ in range(3):
            sampling.pull(lambda: list(pool.map(fetch_one, range(2))))
        assert sampling.hotspots()[0].function.endswith("fetch_one")
