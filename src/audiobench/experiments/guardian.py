"""Stands by while `profile` runs: `-m audiobench.experiments.guardian EXCHANGE OUTPUT_DIR LOCK...`.

If the command dies, this ends the script, puts its files back and removes the temporary folder.
"""

import os
import shutil
import sys
from pathlib import Path


def tidy_up(folder: Path, output_dir: str | None, locks: list[int]) -> None:
    """Do what the command would have done after its script."""
    from audiobench.experiments.output import report_folder
    from audiobench.experiments.script_processes import ask_to_end, await_family, family_of, kill_family
    from audiobench.script.exchange import Exchange
    from audiobench.script.files.jobs import RANKS_SECONDS, if_abandoned, undo_all
    from audiobench.script.files.journal import Journal
    from audiobench.script.files.strangers import StrangerWatch

    exchange = Exchange(folder)
    name = exchange.options().journal
    journal = Journal(Path(name)) if name else None
    if journal:
        ask_to_end(exchange, [process.pid for process in family_of(exchange)[:1]])
        await_family(exchange, StrangerWatch(journal).look_if_due)
    kill_family(exchange)
    shutil.rmtree(folder, ignore_errors=True)
    for lock in locks:
        os.close(lock)
    if journal:
        with if_abandoned(journal, RANKS_SECONDS) as is_abandoned:
            if is_abandoned:
                undo_all(journal, lambda: report_folder(output_dir))


if __name__ == "__main__":
    sys.stdin.read()  # until the command has finished or died
    if Path(sys.argv[1]).exists():
        tidy_up(Path(sys.argv[1]), sys.argv[2] or None, list(map(int, sys.argv[3:])))
