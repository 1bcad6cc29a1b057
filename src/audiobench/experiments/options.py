"""The last task of `plan`: each option's real loader, timed under one rank's step and share of the storage."""

import math
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from audiobench.analysis.plan import Plan
from audiobench.analysis.timed_options import is_settled
from audiobench.config.settings import ModelSettings, Settings
from audiobench.corpus.formats.packs import PACK_FILE
from audiobench.corpus.packing.write import add_member
from audiobench.corpus.storage.link import Link
from audiobench.experiments.rig import open_rig
from audiobench.experiments.runner import Runner
from audiobench.result.plans import Conditions, Evidence, RankShare, Stretch, TimedOption
from audiobench.timing.pace import time_stretch
from audiobench.timing.race import Contestant, race
from audiobench.timing.stream import BatchStream

STRETCH_SHARE = 1 / 30  # of measure.seconds
STRETCHES = 4  # in a turn, after one that brings the queue to its steady depth
MOST_TURNS = 3  # spread over the race, since the speed of shared cores drifts
MOST_RACES = 2  # what one race shows can favour an option that it did not time
SHARD_BYTES = 2**27  # many blocks long, as a real shard is
MOST_SHARD_CLIPS = 2048  # which bounds the time to list it
WORKER_CLIPS = 4096  # in an epoch, so that it outlasts the turn
MOST_REPEATS = 1000


def time_options(runner: Runner, evidence: Evidence, given: Conditions, built_by: list[Settings | None]) -> Evidence:
    """Give the evidence, with the options that this machine can run timed. `built_by` has the settings of each cost."""
    for _ in range(MOST_RACES):
        entrants: dict[str, _TimedInTurns] = {}  # options that run alike, such as two names of one store, are one
        wanted = []
        for option in Plan(evidence, given).untimed_options:
            if settings := built_by[option.cost]:
                entrant = _TimedInTurns(runner, _with_option(settings, option), option.share)
                wanted.append((option, entrants.setdefault(repr((entrant.settings, option.share)), entrant)))
        for turns in race(list(entrants.values())):
            if turns == MOST_TURNS:
                break
        timed = [replace(option, stretches=entrant.stretches) for option, entrant in wanted]
        evidence = replace(evidence, timed=[*evidence.timed, *timed])
    return evidence


@dataclass
class _TimedInTurns(Contestant):
    """An option that gets a fresh process for each turn. It drops out once it fails, or plainly keeps up."""

    runner: Runner
    settings: Settings
    share: RankShare
    stretches: list[Stretch] = field(default_factory=list)

    def take_turn(self) -> None:
        self.runner.progress("Timing one rank of each option", len(self.stretches) / STRETCHES / MOST_TURNS)
        task = partial(_time_turn, share=self.share)
        settings = self.settings.changed({"seed": self.settings.seed + len(self.stretches)})
        stretches = self.runner.run(task, settings).value or []
        self.stretches += stretches
        self.is_running = not is_settled(stretches, self.share.step_ms)


def _with_option(settings: Settings, option: TimedOption) -> Settings:
    step = ModelSettings(name="emulated", step_ms=option.share.step_ms)
    return settings.changed({"model": step, "loader.workers": option.workers})


def _time_turn(settings: Settings, share: RankShare) -> list[Stretch]:
    duration_ms = 1e3 * STRETCH_SHARE * settings.measure.seconds
    with ExitStack() as stack:
        link = None
        if share.has_link:
            link, settings = stack.enter_context(_behind_link(settings))
        rig = stack.enter_context(open_rig(settings))
        feed = rig.loader.timing_feed()
        clock = rig.clock()
        # A timing feed hops about a shard, and so would fetch more blocks than training does.
        stream = stack.enter_context(closing(BatchStream(rig.loader if link else feed.batches, clock)))
        for _ in range(1 + rig.loader.backend.read_ahead.capacity):
            stream.pull()
        if link:
            link.limit(share.latency_ms, share.megabytes_per_second)
        carried_bytes = link.carried_bytes if link else float
        stretch = partial(time_stretch, feed, stream, rig.trainer.step, clock, duration_ms, carried_bytes)
        stretch()
        stretches = [stretch() for _ in range(STRETCHES)]
        if link:
            link.limit(None, None)  # or closing would wait for the blocks that are on their way
        return stretches


@contextmanager
def _behind_link(settings: Settings) -> Iterator[tuple[Link, Settings]]:
    """Copy the sample that `settings` read to a link's folder, and give the settings that read it as a large corpus."""
    sample = Path(str(settings.data.path))
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        link = Link(Path(scratch))
        if settings.data.layout == "tarred":
            clips = _write_long_shard(sample, link.folder)
        else:
            shutil.copytree(sample, link.folder, dirs_exist_ok=True)
            clips = len(list(sample.iterdir()))
        repeats = min(MOST_REPEATS, math.ceil(max(1, int(settings.loader.workers)) * WORKER_CLIPS / clips))
        yield link, settings.changed({"data.path": [link.url], "data.repeats": [repeats]})


def _write_long_shard(sample: Path, folder: Path) -> int:
    """Write the sample's clips over and over, with the fields that `pack` puts beside them. Return their number."""
    clips = []
    for file in sorted(sample.glob("*.tar")):
        with tarfile.open(file) as archive:
            for member in archive:
                clips.append((Path(member.name).suffix, archive.extractfile(member).read()))  # type: ignore[union-attr]
    mean_bytes = sum(len(encoded) for _, encoded in clips) / len(clips)
    count = min(MOST_SHARD_CLIPS, math.ceil(SHARD_BYTES / mean_bytes))
    with tarfile.open(folder / "shard-000000.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, (suffix, encoded) in enumerate(islice(cycle(clips), count)):
            add_member(archive, f"{number:06d}{suffix}", encoded)
            add_member(archive, f"{number:06d}.json", b"{}")
            add_member(archive, f"{number:06d}.txt", b"text")
    if (sample / PACK_FILE).exists():
        shutil.copy(sample / PACK_FILE, folder)
    return count
