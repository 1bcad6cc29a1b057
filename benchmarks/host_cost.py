"""What each way of loading costs the host, where a GPU does its part. That part is left out, so none is needed."""

from functools import partial
from typing import Any

from benchmarks.race import in_epochs, in_turns, total
from benchmarks.speed import EPOCH_BATCHES, corpus_label, cpu_rate, loader_words

TARGETS = {"WAV": 15.0, "FLAC": 3.0, "MP3": 1.8, "Opus": None}  # with Opus, all that is left on the host is the decoder
STOCK, OURS = "backend=torch_device", "backend=torch_fast backend.features=device"
WAYS = (STOCK, "backend=torch_fast", OURS)
FINALS, ROUNDS, TURN_SECONDS = 2, 1, 1.5


def on_corpus(codec: str) -> dict[str, float]:
    """Audio seconds for each CPU second of all processes."""
    words = loader_words(f"16 kHz {codec}", 2)
    lanes = {way: partial(in_epochs, *way.split(), *words, on_host=True) for way in WAYS}
    finals = [in_turns(lanes, ROUNDS, TURN_SECONDS, EPOCH_BATCHES, 6) for _ in range(FINALS)]
    return {way: cpu_rate(total(one[way] for one in finals)) for way in WAYS}


def main() -> dict[str, Any]:
    runs = {codec: on_corpus(codec) for codec in TARGETS}
    print(f"{corpus_label()}\n\n| Audio-s per CPU second | {' | '.join(runs)} |\n" + "| --- " * (1 + len(runs)) + "|")
    for way in WAYS:
        print(f"| `{way}` | {' | '.join(f'{run[way]:,.0f}' for run in runs.values())} |")
    gains = {codec: run[OURS] / run[STOCK] for codec, run in runs.items()}
    cells = (f"**{gains[codec]:.1f}** ({aim or 'none'})" for codec, aim in TARGETS.items())
    print(f"| **The last over the first** (aim) | {' | '.join(cells)} |")
    return {"runs": runs, "met": all(gains[codec] >= aim for codec, aim in TARGETS.items() if aim)}
