"""The runner: it takes a command's tasks to all its ranks, and keeps the command's result saved as it grows."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from audiobench.config.settings import Settings
from audiobench.distributed.devices import wants_gpu
from audiobench.distributed.group import RankGroup
from audiobench.distributed.job import joined_job
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError, redact
from audiobench.experiments.child import Outcome
from audiobench.experiments.output import check_output_dir, report_folder, save_new, saving
from audiobench.experiments.processes import FreshJob, first_failure, run_fresh, started
from audiobench.experiments.rig import Progress, silent
from audiobench.host import gpus
from audiobench.host.signals import signal_behind
from audiobench.masking import masked
from audiobench.report.results import AnyResult
from audiobench.result.files import write_record
from audiobench.timing.race import Contestant, race

K = TypeVar("K")

START_SECONDS = 20  # for a fresh process to import and to build its model


def limit_seconds(settings: Settings) -> float:
    """Give the time after which one fresh process is taken for frozen."""
    return 4 * settings.timeout_seconds + 2 * settings.measure.seconds + START_SECONDS


@dataclass
class _JobInTurns(Contestant):
    """A fresh job that works only when it is told to."""

    fresh: FreshJob
    ending: ExitStack
    limit_s: float
    agree_on: Callable[[Outcome], Outcome]
    outcome: Outcome = field(init=False)

    def take_turn(self) -> None:
        self.fresh.tell(goes_on=True)
        self.await_outcome()

    def await_outcome(self) -> None:
        """Wait until the job wants its next turn, or has ended."""
        self.outcome = self.agree_on(self.fresh.wait(self.limit_s))
        self.is_running = self.outcome.is_waiting
        if not self.is_running:
            self.ending.close()  # now, or what is left of a failed job would disturb the others


@dataclass
class Runner:
    """Under a launcher every rank has one, and starts its own part of each fresh job. All get the same outcomes."""

    settings: Settings
    config: dict[str, Any]  # as it is saved with the result
    command: str  # that repeats this one
    progress: Callable[[str, float], object] = silent
    saved: tuple[AnyResult, Path] | None = None  # the latest result and its folder, on rank 0
    _group: RankGroup = field(default_factory=RankGroup)
    _tracebacks: dict[str, None] = field(default_factory=dict)

    def run_once(self, task: Callable[[Settings, Progress], AnyResult | None]) -> None:
        """Save what `task` gives on rank 0. It runs in this process, unless `ranks` asks for ranks to be started.

        If it is interrupted, the last result that it gave to its `Progress` is saved.
        """
        place = find_place()
        ranks = self.settings.ranks
        conclude_so_far: Callable[[], AnyResult] | None = None

        def progress(doing: str, share: float, so_far: Callable[[], AnyResult] | None = None, /) -> None:
            nonlocal conclude_so_far
            conclude_so_far = so_far or conclude_so_far
            self.progress(doing, share)

        try:
            if ranks in (None, place.world_size):
                result = task(self.settings, progress)
            elif place.launcher:
                raise InputError(f"ranks={ranks}, but the launcher started {place.world_size}. Leave ranks out.")
            else:
                outcome = run_fresh(partial(task, self.settings), ranks, self.settings.device, math.inf, progress)
                result = outcome.unwrap()
        except BaseException as error:
            if conclude_so_far and signal_behind(error):
                with suppress(InputError):  # no block has steps that count yet
                    self.save(conclude_so_far())
            raise
        if result:
            self.save(result)

    @contextmanager
    def joined(self, *settings: Settings) -> Iterator[None]:
        """Give the context in which to `run` tasks with these settings.

        However it ends, what was saved gets its report.
        """
        try:
            outlasting_s = max(map(limit_seconds, settings)) + 3 * START_SECONDS
            with joined_job("cpu", outlasting_s) as (self._group, _):
                if self._group.rank == 0:
                    for setup in settings:
                        check_output_dir(setup.output_dir, setup.data.path)
                yield
        finally:
            if self.saved:
                result, folder = self.saved
                with saving(result):
                    result.save(folder)

    def run(self, task: Callable[..., Any], settings: Settings) -> Outcome:
        """Give what `task(settings)` gives on rank 0 of a fresh job, or why it failed."""
        try:
            own = run_fresh(partial(task, settings), self._ranks(settings), settings.device, limit_seconds(settings))
        except InputError as error:
            own = Outcome(None, 2, str(error))
        return self._agreed(own)

    def run_in_turns(
        self, tasks: Mapping[K, tuple[Callable[..., Any], Settings]], goes_on: Callable[[int, float], bool]
    ) -> dict[K, Outcome]:
        """Race fresh jobs, and give what each `task(settings, turns)` returned.

        They take turns for as long as rank 0's `goes_on`, which is told how many each has had, and in what seconds.
        """
        with ExitStack() as stack:
            jobs: dict[K, _JobInTurns] = {}
            for key, (task, settings) in tasks.items():
                ending = stack.enter_context(ExitStack())
                starting = started(partial(task, settings), self._ranks(settings), settings.device, in_turns=True)
                jobs[key] = _JobInTurns(ending.enter_context(starting), ending, limit_seconds(settings), self._agreed)
            for job in jobs.values():
                job.await_outcome()
            start_s = time.monotonic()
            for turns in race(list(jobs.values())):
                if not self.agree(goes_on(turns, time.monotonic() - start_s)):
                    break
            running = [job for job in jobs.values() if job.is_running]
            for job in running:
                job.fresh.tell(goes_on=False)
            for job in running:
                job.await_outcome()
        return {key: job.outcome for key, job in jobs.items()}

    def can_share_device(self, *settings: Settings) -> bool:
        """Ask whether jobs with these settings may be alive together, as `run_in_turns` has them."""
        on_gpu = sum(wants_gpu(setup.device) for setup in settings)
        return not any(self._group.gather(on_gpu > 1 and gpus.is_exclusive()))

    def _ranks(self, settings: Settings) -> int:
        if (launched := self._group.size) > 1 and settings.ranks not in (None, launched):
            raise InputError(f"The launcher started {launched} ranks. To set ranks, run without it.")
        return settings.ranks or 1

    def _agreed(self, own: Outcome) -> Outcome:
        outcomes = self._group.gather(own)
        if not (failure := first_failure(outcomes)):
            return outcomes[0]
        self._tracebacks[redact(failure.traceback)] = None
        return replace(failure, reason=redact(failure.reason) or "It was interrupted.")

    def agree(self, choice: bool) -> bool:
        """Give rank 0's choice."""
        return self._group.gather(choice)[0]

    def save(self, result: AnyResult) -> None:
        """Save the result so far. Plots take a second, so the report is drawn only at first and at the end."""
        if self._group.rank != 0:
            return
        tracebacks = list(filter(None, self._tracebacks))
        result = masked(replace(result, command=self.command, config=self.config, tracebacks=tracebacks), self.command)
        if self.saved:
            folder = self.saved[1]
            with saving(result):
                write_record(result, folder, replaces=True)
        else:
            folder = save_new(result, partial(report_folder, self.settings.output_dir))
        self.saved = (result, folder)
