"""`backend=torch` and `backend=dali`, against plain torchaudio and plain DALI, for which they stand."""

from functools import partial
from statistics import fmean
from typing import Any

from benchmarks import peers
from benchmarks.corpora import encoded
from benchmarks.race import Entrant, built, race

BATCH_SIZE, WORKERS, REPEATS = 32, (1, 2, 3), 40
CORPORA = ("16 kHz WAV", "16 kHz FLAC", "48 kHz FLAC")
PLAIN: dict[str, Any] = {"torch": peers.plain_torchaudio, "dali": peers.plain_dali}
# From one process to the next, DALI takes 1,000 to 9,000 page faults a batch, which costs up to a fifth of its speed.
COPIES = {"torch": 1, "dali": 3}
FINALS, ROUNDS = 5, 4


def over_plain(backend: str, corpus: str) -> float:
    """A heat picks each side's workers, and fresh finals give the figure."""
    folder = encoded(corpus)
    files = REPEATS * sorted(file for file in folder.iterdir() if file.suffix in (".wav", ".flac"))
    words = [f"backend={backend}", f"data.path={folder}", f"loader.batch_size={BATCH_SIZE}"]
    lanes: dict[tuple[bool, int], Entrant] = {}
    for is_ours in (True, False):
        entrants: dict[int, Entrant] = {
            workers: partial(built, *words, f"loader.workers={workers}")
            if is_ours
            else partial(PLAIN[backend], files, BATCH_SIZE, workers)
            for workers in WORKERS
        }
        heat = race(entrants, rounds=3, warm_batches=3)
        lanes |= {(is_ours, copy): entrants[max(heat, key=heat.__getitem__)] for copy in range(COPIES[backend])}
    finals = [pair for _ in range(FINALS) for pair in race(lanes, ROUNDS).items()]
    ours, plain = (fmean(rate for (is_ours, _), rate in finals if is_ours == side) for side in (True, False))
    return ours / plain


def main() -> dict[str, Any]:
    ratios = {backend: [over_plain(backend, corpus) for corpus in CORPORA] for backend in PLAIN}
    print(f"| Speed over the plain loader's | {' | '.join(CORPORA)} |\n" + "| --- " * (1 + len(CORPORA)) + "|")
    for backend, values in ratios.items():
        print(f"| `backend={backend}` | {' | '.join(f'{value:.2f}' for value in values)} |")
    return {"ratios": ratios, "met": min(map(min, ratios.values())) >= 0.95}
