"""One reading of a measurement's timings, from which every figure and finding is taken."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median

from audiobench.analysis import account, corrections, epochs
from audiobench.analysis.contention import Contention, find_contention
from audiobench.analysis.crowding import Crowding, find_crowding, with_other_programs
from audiobench.analysis.delivery import Drift, find_drift
from audiobench.analysis.load import Load, load_of
from audiobench.analysis.memory import memory_use
from audiobench.analysis.model import Model, fit
from audiobench.analysis.rare import Rare, Recurring, find_rare, pause_costs
from audiobench.analysis.shapes import NewShapes, find_new_shapes, with_known_shapes
from audiobench.analysis.stall import LOOK_ALPHAS, STALL_LIMIT, Stall, estimate_stall, verdict_of
from audiobench.analysis.steady import CountedSteps, counted_steps, has_steady_steps, steady_pulls
from audiobench.analysis.straggler import RankFigures, Straggler, find_straggler, rank_figures
from audiobench.analysis.throughput import PacedBy, audio_per_step, padding_share, storage_figures, time_shares
from audiobench.analysis.unseen_device import DeviceStep, find_device_step
from audiobench.errors import InputError
from audiobench.result.account import MemoryUse, TimeCategory
from audiobench.result.answer import Setup, Summary, Verdict
from audiobench.result.timings import Timings

PLACED_BLOCKS = 8  # that an epoch of real training must last, for each block to stand for its own part of it


@dataclass(frozen=True)
class Analysis:
    """The numbers that follow from `timings`. Each is worked out once, when it is first asked for.

    summary = Analysis(timings, setup).summary
    """

    timings: Timings
    setup: Setup | None = None  # None: the loader is the user's own

    @property
    def is_replayed(self) -> bool:
        """Whether the steps were on copies of a few batches. Otherwise they were real training."""
        return self.timings.ranks[0].blocks[0].is_replayed

    @cached_property
    def has_loader_alone(self) -> bool:
        """A script that was only watched, or that ended early, has not."""
        return all(steady_pulls(rank) for rank in self.timings.ranks)

    @cached_property
    def first_epoch(self) -> epochs.FirstEpoch | None:
        return epochs.find_first_epoch(self.timings)

    @cached_property
    def counted(self) -> Timings:
        """Restarts are left out, and so is a first epoch that differs from later ones."""
        timings = self.timings if self.is_replayed else epochs.without_restarts(self.timings)
        return epochs.without_first_epoch(timings) if self.first_epoch else timings

    @cached_property
    def contention(self) -> Contention:
        if self.is_replayed or self.device_step:
            return Contention()
        return find_contention(self.counted, LOOK_ALPHAS[self.timings.look])

    @cached_property
    def device_step(self) -> DeviceStep | None:
        """None unless the step runs on a device that the clock cannot see."""
        return find_device_step(self.timings)

    @cached_property
    def new_shapes(self) -> NewShapes | None:
        """None unless they slowed the step. A short trial is taken as it came."""
        is_trial = self.timings.ranks[0].epoch is None
        return None if is_trial or self.device_step else find_new_shapes(self.counted)

    @cached_property
    def uneven_paces_ms(self) -> list[float]:
        return epochs.uneven_paces_ms(self.timings.ranks[self.straggler.rank])

    @cached_property
    def epoch_paces_ms(self) -> list[float]:
        """The loader's pace in each part of an uneven epoch: from the scan, or from training if it needed none."""
        if self.uneven_paces_ms or self.crowding or self.pauses.mean_ms:
            return self.uneven_paces_ms
        return epochs.trained_paces_ms(self.counted.ranks[self.straggler.rank], self.stall.step_ms)

    @cached_property
    def rare(self) -> Rare:
        rare = find_rare(self.timings)
        return rare if has_steady_steps(self.counted, rare) else Rare([set() for _ in self.timings.ranks])

    @cached_property
    def drift(self) -> Drift | None:
        step_ms = median(
            ms for block in self.timings.ranks[0].blocks for ms in block.model.timed_ms or block.together.timed_ms
        )
        drifts = filter(None, (find_drift(rank, step_ms) for rank in self.timings.ranks))
        return max(drifts, key=lambda drift: (drift.is_sure, drift.end_ms), default=None)

    @cached_property
    def span(self) -> int | None:
        """The batches that the blocks lie about in, where each stands for its own part of them."""
        epoch = self.timings.ranks[0].epoch
        if epoch and not self.is_replayed:
            block_steps = max(len(block.together.period_ms) for block in self.timings.ranks[0].blocks)
            is_whole = epoch.trained == epoch.batches and not self.first_epoch
            return epoch.batches if is_whole and epoch.seen >= PLACED_BLOCKS * block_steps else None
        if epoch and epoch.drawn == "across":
            return epoch.batches
        return epoch.seen if epoch and self.drift and self.drift.is_sure else None

    @cached_property
    def steps(self) -> list[list[CountedSteps]]:
        device_ms = self.device_step.mean_ms if self.device_step else None
        return counted_steps(self.counted, self.rare, self.span, self.contention.share, device_ms)

    @cached_property
    def block_stall(self) -> Stall:
        """What the blocks show by themselves."""
        return estimate_stall(self.timings, self.steps, self.span is not None)

    @cached_property
    def unbroken_share(self) -> tuple[float, float] | None:
        return corrections.unbroken_share(self.timings, self.steps, self.rare)

    @cached_property
    def scanned_share(self) -> float:
        """Real training may hide what the same sum makes of its own batches, as when a GPU lags behind its host."""
        share = corrections.scanned_share(self.timings, self.block_stall.step_ms)
        if self.is_replayed or any(rank.read_ahead.capacity for rank in self.timings.ranks):
            return share
        loader_ms = max(rank.unpaused_ms for rank in self.ranks)
        return share - max(0.0, loader_ms / (loader_ms + self.block_stall.step_ms) - self.block_stall.share)

    @cached_property
    def pauses(self) -> Recurring:
        """Of the rank that loses most by them; none if the blocks hold their share."""
        ranks = zip(self.timings.ranks, self.ranks, self.rare.pause_pulls, strict=True)
        costs = (pause_costs(rank, figures.step_ms - figures.unpaused_ms) for rank, figures, pulls in ranks if pulls)
        return max(costs, key=lambda cost: cost.mean_ms, default=Recurring())

    @cached_property
    def stall(self) -> Stall:
        """The stall in the steady state, over the whole epoch."""
        ahead = self.timings.ranks[self.straggler.rank].read_ahead
        stall = corrections.checked_against_loop(self.block_stall, self.unbroken_share)
        if not self.is_replayed:
            stall = corrections.with_contention(stall, self.contention)
            stall = corrections.with_device_step(stall, self.device_step)
            stall = self._with_what_is_to_come(stall)
        if not self.uneven_paces_ms:
            stall = corrections.checked_against_scan(stall, self.scanned_share)
        stall = corrections.with_drift(stall, self.drift, ahead.capacity > 0)
        if self.setup and self.setup.repeats_clips:
            extra_ms = self.setup.first_sight_ms / max(1, self.setup.workers)
            stall = corrections.with_first_sight(stall, self.loader_ms, extra_ms, ahead.capacity > 0)
        stall = corrections.with_copy(stall, self.timings)
        stall = corrections.with_pauses(stall, self.pauses, ahead)
        return corrections.with_slow_steps(stall, self.rare, ahead)

    def _with_what_is_to_come(self, stall: Stall) -> Stall:
        """Training has seen only its start. The step may get quicker, the queue may empty, and the epoch may change."""
        rank = self.timings.ranks[self.straggler.rank]
        is_even = not (self.uneven_paces_ms or (self.drift and self.drift.is_sure))
        loader_ms = max(figures.unpaused_ms for figures in self.ranks) if is_even else 0.0
        if self.new_shapes:
            stall = with_known_shapes(stall, self.new_shapes, loader_ms if rank.read_ahead.capacity else 0.0)
        else:
            stall = epochs.with_emptying_queue(stall, self.counted, loader_ms)
        return epochs.with_rest_of_epoch(stall, rank)

    @cached_property
    def restarted(self) -> Stall:
        """With restarts too, and with an interval that allows for other programs."""
        epoch = corrections.with_restarts(self.stall, self.timings)
        return with_other_programs(epoch, self.crowding, self.timings, self.loader_ms)

    @cached_property
    def epoch(self) -> Stall:
        """All data work: with what a script does to a batch before its model too."""
        return account.with_preparing(self.restarted, self.counted)

    @property
    def preparing_ms(self) -> float:
        return self.restarted.step_ms - self.epoch.step_ms

    @cached_property
    def account_ms(self) -> dict[TimeCategory, float]:
        """A step's share of each row of a script's account."""
        return account.account_ms(self.counted, self.stall, self.restarted)

    @cached_property
    def memory(self) -> list[MemoryUse]:
        """Of the rank that would fill its host first."""
        hosts = Counter(rank.host for rank in self.timings.ranks)
        step_ms = sum(self.account_ms.values())
        by_rank = (memory_use(rank, hosts[rank.host], step_ms) for rank in self.timings.ranks)
        return min(by_rank, key=lambda uses: min((use.hours_left or math.inf for use in uses), default=math.inf))

    @cached_property
    def crowding(self) -> Crowding | None:
        """None unless other programs held the job up."""
        return find_crowding(self.counted, self.stall.end_to_end_ms)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.epoch, self.timings)

    @cached_property
    def ranks(self) -> list[RankFigures]:
        ranks = zip(self.timings.ranks, self.steps, self.rare.pause_pulls, strict=True)
        is_placed = self.span is not None and self.is_replayed
        return [rank_figures(rank, steps, pulls, is_placed) for rank, steps, pulls in ranks]

    @cached_property
    def straggler(self) -> Straggler:
        return find_straggler(self.ranks)

    @cached_property
    def load(self) -> Load:
        if not (self.has_loader_alone or self.is_replayed):
            raise InputError(
                "This result's loader was not timed alone. Profile it to its end, with profile.replay=true."
            )
        slowest = self.straggler.rank
        loader_ms = fmean(self.epoch_paces_ms or [self.ranks[slowest].loader_ms])
        return load_of(self.timings.ranks[slowest], loader_ms, self.setup)

    @cached_property
    def model(self) -> Model:
        return fit(self.load, self.stall, self.setup, len(self.ranks))

    @cached_property
    def padding(self) -> float | None:
        return padding_share(self.timings)

    @property
    def loader_ms(self) -> float:
        return fmean(self.uneven_paces_ms) if self.uneven_paces_ms else max(rank.loader_ms for rank in self.ranks)

    @property
    def paced_by(self) -> PacedBy:
        """Whose lengths set the end-to-end time: the batches being loaded, or those being stepped on."""
        waits = self.stall.parts_ms["waiting"] > STALL_LIMIT * self.stall.end_to_end_ms
        if waits and self.loader_ms > self.stall.end_to_end_ms / 2:  # a quicker loader adds only its hand-over
            return "loaded batches"
        return "neither" if self.setup and self.setup.step_is_fixed else "stepped batches"

    def training_rate(self, pace: PacedBy) -> float | None:
        """Give unpadded audio seconds a second, end to end, over all ranks."""
        if self.padding is None or not all(rank.knows_rate for rank in self.timings.ranks):
            return None
        pairs = zip(self.timings.ranks, self.steps, strict=True)
        audio_seconds = sum(audio_per_step(rank, steps, pace, self.padding) for rank, steps in pairs)
        return 1e3 * audio_seconds / self.stall.end_to_end_ms

    @cached_property
    def summary(self) -> Summary:
        stall = self.stall
        setup = self.setup
        padding = self.padding
        return Summary(
            verdict=self.verdict,
            loader_ms=fmean(self.epoch_paces_ms or [self.loader_ms]),
            step_ms=stall.step_ms,
            end_to_end_ms=stall.end_to_end_ms,
            stall_share=stall.share,
            stall_interval=stall.interval,
            stall_ms=stall.parts_ms,
            preprocess_ms=sum(setup.stage_ms.values()) if setup and setup.stage_ms else None,
            stage_ms=setup.stage_ms if setup else {},
            audio_seconds_per_second=self.training_rate(self.paced_by),
            padding_share=self.padding,
            world_size=len(self.ranks),
            slowest_rank=self.straggler.rank,
            storage=storage_figures(setup, stall, len(self.ranks)) if setup and setup.stage_ms else {},
            time_shares={} if padding is None else time_shares(self.steps, stall, padding, self.pauses.mean_ms),
            needs=self.model.needs(setup) if self.has_loader_alone or self.is_replayed else {},
            epoch_stall_share=self.epoch.share,
            epoch_stall_interval=self.epoch.interval,
            preparing_ms=self.preparing_ms,
            other_programs_cores=self.crowding.other_cores if self.crowding else 0.0,
        )


def pooled(repeats: Sequence[Timings]) -> Timings:
    """Treat repeats of one setup as one measurement, with each a block of it."""
    ranks = [
        replace(
            records[0],
            pulls=sum(record.pulls for record in records),
            pauses_ms=[ms for record in records for ms in record.pauses_ms],
            pause_pulls=[pull for record in records for pull in record.pause_pulls],
            blocks=[block for record in records for block in record.blocks],
        )
        for records in zip(*(timings.ranks for timings in repeats), strict=True)
    ]
    budget = sum(timings.budget_seconds for timings in repeats)
    elapsed = sum(timings.elapsed_seconds for timings in repeats)
    return Timings(ranks, repeats[0].look, budget, elapsed)
