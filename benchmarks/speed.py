"""audiobench's backends against plain torchaudio, plain DALI and Lhotse, each at its best worker count."""

from functools import partial
from statistics import fmean
from typing import Any

import soundfile

from benchmarks import peers
from benchmarks.corpora import encoded
from benchmarks.race import Entrant, built, race

BATCH_SIZE, WORKERS = 32, (1, 2, 3)
TARGETS = {"16 kHz WAV": 2.0, "16 kHz FLAC": 1.3, "48 kHz FLAC": 1.3}
PEERS: dict[str, Any] = {
    "torchaudio, soundfile": peers.plain_torchaudio,
    "torchaudio, its own load": partial(peers.plain_torchaudio, own_load=True),
    "DALI": peers.plain_dali,
    "Lhotse": peers.lhotse_on_the_fly,
}
BACKENDS = ("torch", "dali", "torch_fast")
# From one process to the next, DALI takes 1,000 to 9,000 page faults a batch, which costs up to a fifth of its speed.
COPIES = {"DALI": 3, "dali": 3}
FINALS, ROUNDS = 5, 4
FLOOR = "floor: decoding and FFT alone"


def on_corpus(name: str) -> dict[str, tuple[float, int]]:
    """Each loader's audio seconds a second, and its workers. A heat picks those, and fresh finals give the figure."""
    folder = encoded(name)
    files = sorted(file for file in folder.iterdir() if file.suffix in (".wav", ".flac"))

    def entrant(loader: str, workers: int) -> Entrant:
        if loader in BACKENDS:
            words = [f"backend={loader}", f"data.path={folder}", f"loader.batch_size={BATCH_SIZE}"]
            return partial(built, *words, f"loader.workers={workers}")
        return partial(PEERS.get(loader, peers.floor), files, BATCH_SIZE, workers)

    best = {}
    for loader in (*PEERS, *BACKENDS, FLOOR):
        heat = race({workers: entrant(loader, workers) for workers in WORKERS}, rounds=3, warm_batches=3)
        best[loader] = max(heat, key=heat.__getitem__)
    lanes = {(one, copy): entrant(one, best[one]) for one in best for copy in range(COPIES.get(one, 1))}
    finals = [pair for _ in range(FINALS) for pair in race(lanes, ROUNDS).items()]
    return {one: (fmean(rate for (name, _), rate in finals if name == one), best[one]) for one in best}


def main() -> dict[str, Any]:
    runs = {name: on_corpus(name) for name in TARGETS}
    rates = [{loader: rate for loader, (rate, _) in run.items()} for run in runs.values()]
    ratios = {
        "torch_fast over the best peer": [one["torch_fast"] / max(one[peer] for peer in PEERS) for one in rates],
        "torch_fast over the floor": [one["torch_fast"] / one[FLOOR] for one in rates],
        "torch over plain torchaudio": [one["torch"] / one["torchaudio, soundfile"] for one in rates],
        "dali over plain DALI": [one["dali"] / one["DALI"] for one in rates],
    }
    print(f"| Audio-s/s (workers) | {' | '.join(runs)} |\n" + "| --- " * (1 + len(runs)) + "|")
    for loader in rates[0]:
        cells = (f"{run[loader][0]:,.0f} ({run[loader][1]})" for run in runs.values())
        print(f"| {f'`backend={loader}`' if loader in BACKENDS else loader} | {' | '.join(cells)} |")
    for name, values in ratios.items():
        print(f"| **{name}** | {' | '.join(f'{value:.2f}' for value in values)} |")
    batch_seconds = BATCH_SIZE * fmean(soundfile.info(file).duration for file in encoded("16 kHz WAV").glob("*.wav"))
    print(f"\n| Step that a batch of {batch_seconds:.0f} s starves | {' | '.join(runs)} |\n" + "| --- " * 4 + "|")
    for backend in BACKENDS:
        print(f"| `{backend}` | {' | '.join(f'{1e3 * batch_seconds / one[backend]:.0f} ms' for one in rates)} |")
    lead, _, *fidelity = ratios.values()
    met = all(map(float.__ge__, lead, TARGETS.values())) and min(map(min, fidelity)) >= 0.95
    return {"runs": runs, "ratios": ratios, "met": met}
