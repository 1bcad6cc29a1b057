"""Whether `torch_fast`'s memory and open files stay flat over 5,000 batches, and many epochs."""

from itertools import islice
from typing import Any

import psutil

from benchmarks.race import in_epochs
from benchmarks.speed import loader_words

MARKS, MOST_GROWTH = (500, 1000, 2500, 5000), 1.02


def footprint() -> tuple[float, int]:
    """The MB of all processes, with shared pages counted once; and their open files."""
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(one.memory_full_info().pss for one in processes) / 1e6, sum(one.num_fds() for one in processes)


def main() -> dict[str, Any]:
    print(
        f"| MB (open files) after so many batches | {' | '.join(f'{one:,}' for one in MARKS)} |\n" + "| --- " * 5 + "|"
    )
    found: dict[str, list[tuple[float, int]]] = {"host": [], "device": []}
    for features, marks in found.items():
        words = ["backend=torch_fast", f"backend.features={features}", *loader_words("16 kHz WAV", 2)]
        batches = in_epochs(*words, "loader.batch_size=8", on_host=True)
        for start, end in zip((0, *MARKS), MARKS, strict=False):
            sum(islice(batches, end - start))
            marks.append(footprint())
        batches.close()
        print(f"| `backend.features={features}` | {' | '.join(f'{mb:,.0f} ({files})' for mb, files in marks)} |")
    is_flat = (
        last <= MOST_GROWTH * first for marks in found.values() for first, last in zip(marks[1], marks[-1], strict=True)
    )
    return found | {"met": all(is_flat)}
