"""`torch_fast` against the best of its peers, over whole epochs, with their restarts."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from audiobench.backends.torch.fast import decode_quickly
from audiobench.corpus.catalog import Clip, is_audio
from audiobench.corpus.storage.sources import Source
from benchmarks import peers
from benchmarks.corpora import encoded, real_speech
from benchmarks.race import Entrant, Turn, in_epochs, in_turns, race, total

BATCH_SIZE, CLIPS, REPEATS, WORKERS = 32, 256, 3, (2, 3)
EPOCH_BATCHES = REPEATS * CLIPS // BATCH_SIZE
FINALS, ROUNDS, TURN_SECONDS = 2, 2, 1.5
CLOSE_SHARE = 0.85  # of the best peer's speed in the heat, from which the second best runs in the finals too
OURS, FLOOR = "torch_fast", "floor"
FLOOR_SHARE = 0.9  # the aim where the decoder sets the pace, and so leaves no lead over the peers to aim at
# name: the encoding, the pipeline, and any aim over the best peer
TARGETS = {
    "WAV": ("16 kHz WAV", "logmel", 4.0),
    "FLAC": ("16 kHz FLAC", "logmel", None),
    "MP3": ("16 kHz MP3", "logmel", None),
    "Opus": ("16 kHz Opus", "logmel", None),
    "48 kHz FLAC": ("48 kHz FLAC", "logmel", None),
    "Whisper, WAV": ("16 kHz WAV", "whisper", 3.0),
}
PEERS: dict[str, dict[str, Any]] = {
    "logmel": {
        "torchaudio, soundfile": peers.plain_torchaudio,
        "torchaudio, its own load": partial(peers.plain_torchaudio, own_load=True),
        "NumPy": peers.tuned_numpy,
        "DALI": peers.plain_dali,
        "Lhotse": peers.lhotse_on_the_fly,
    },
    "whisper": {
        "WhisperFeatureExtractor, by clip": partial(peers.whisper_extractor, by_batch=False),
        "WhisperFeatureExtractor, by batch": partial(peers.whisper_extractor, by_batch=True),
    },
}


def floor(files: list[Path], batch_size: int, workers: int) -> peers.Seconds:
    """Only the quickest decoding, and torch's FFT of as many frames that are in the cache. Nothing is handed over."""
    frames = torch.randn(256, 512)

    def work(batch: list[Path]) -> float:
        seconds = 0.0
        for file in batch:
            samples, rate_hz = decode_quickly(Clip(file.name, Source(str(file))), file.read_bytes())
            for left in range(len(samples) * peers.RATE_HZ // rate_hz // peers.HOP, 0, -len(frames)):
                torch.fft.rfft(frames[:left])
            seconds += len(samples) / rate_hz
        return seconds

    dataset: Any = files * 1000
    yield from DataLoader(dataset, batch_size, num_workers=workers, collate_fn=work)


def loader_words(encoding: str, workers: int) -> list[str]:
    data = [f"data.path=[{encoded(encoding, CLIPS, real_speech())}]", f"data.repeats=[{REPEATS}]"]
    return [*data, f"loader.batch_size={BATCH_SIZE}", f"loader.workers={workers}"]


def corpus_label() -> str:
    return "Real speech, from AUDIOBENCH_CORPORA." if real_speech() else "Synthetic speech: the built-in corpus."


def on_corpus(encoding: str, pipeline: str) -> dict[str, Any]:
    """A brief heat finds each peer's best workers, and the best peer. Whole epochs in fresh processes decide."""
    files = REPEATS * sorted(one for one in encoded(encoding, CLIPS, real_speech()).iterdir() if is_audio(one.name))
    own = {name: peer for name, peer in PEERS[pipeline].items() if not (name == "DALI" and "MP3" in encoding)}
    entrants: dict[tuple[str, int], Entrant] = {
        (name, workers): partial(peer, files, BATCH_SIZE, workers) for name, peer in own.items() for workers in WORKERS
    }
    heat = race(entrants, rounds=2, warm_batches=3)
    best = {name: max(((name, workers) for workers in WORKERS), key=heat.__getitem__) for name in own}
    first, second, *_ = sorted(best.values(), key=heat.__getitem__, reverse=True)
    finalists = [first, second] if heat[second] > CLOSE_SHARE * heat[first] else [first]
    lanes = {name: entrants[name, workers] for name, workers in finalists}
    lanes[OURS] = partial(in_epochs, f"backend={OURS}", f"pipeline={pipeline}", *loader_words(encoding, 2))
    lanes[FLOOR] = partial(floor, files, BATCH_SIZE, 2)
    finals = [in_turns(lanes, ROUNDS, TURN_SECONDS, EPOCH_BATCHES, 6) for _ in range(FINALS)]
    totals = {name: total(one[name] for one in finals) for name in lanes}
    peer = max((name for name, _ in finalists), key=lambda name: rate(totals[name]))
    ours, theirs = totals[OURS], totals[peer]
    figures = {
        "heat": {name: f"{heat[key]:,.0f} ({key[1]})" for name, key in best.items()},
        "Best peer": f"{peer.partition(',')[0]}, {rate(theirs):,.0f}",
        "`torch_fast`": f"{rate(ours):,.0f}",
        "lead": rate(ours) / rate(theirs),
        "Each final's ratio": ", ".join(f"{rate(one[OURS]) / rate(one[peer]):.2f}" for one in finals),
        "Audio-s per CPU second, ours and the peer's": f"{cpu_rate(ours):,.0f}; {cpu_rate(theirs):,.0f}",
        "Share of the floor": f"{rate(ours) / rate(totals[FLOOR]):.2f}",
    }
    print(encoding, figures, file=sys.stderr, flush=True)
    return figures


def rate(turn: Turn) -> float:
    return turn.audio_seconds / turn.seconds


def cpu_rate(turn: Turn) -> float:
    return turn.audio_seconds / turn.cpu_seconds


def main() -> dict[str, Any]:
    runs = {name: on_corpus(encoding, pipeline) for name, (encoding, pipeline, _) in TARGETS.items()}
    header = f"{' | '.join(runs)} |\n" + "| --- " * (1 + len(runs)) + "|"
    print(f"{corpus_label()}\n\n| Whole epochs, audio-s/s | {header}")
    for row in (key for key in runs["WAV"] if key not in ("heat", "lead")):
        print(f"| {row} | {' | '.join(run[row] for run in runs.values())} |")
    leads = (f"**{run['lead']:.2f}** ({TARGETS[name][2] or 'the floor'})" for name, run in runs.items())
    print(f"| **Over the best peer** (aim) | {' | '.join(leads)} |\n\n| The heat, audio-s/s (workers) | {header}")
    for peer in (name for some in PEERS.values() for name in some):
        print(f"| {peer} | {' | '.join(run['heat'].get(peer, '') for run in runs.values())} |")
    are_met = (
        runs[name]["lead"] >= aim if aim else float(runs[name]["Share of the floor"]) >= FLOOR_SHARE
        for name, (_, _, aim) in TARGETS.items()
    )
    return {"runs": runs, "met": all(are_met)}
