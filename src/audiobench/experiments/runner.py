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
from audiobench.experiments.output import check_output_dir, save_new
from audiobench.experiments.processes import FreshJob, first_failure, run_fresh, started
from audiobench.experiments.trial import Progress, silent
from audiobench.host import gpus
from audiobench.host.signals import signal_behind
from audiobench.masking import masked
from audiobench.report.results import AnyResult
from audiobench.result.files import write_record

K = TypeVar("K")

START_SECONDS = 20  # for a fresh process to import and to build its model


def limit_seconds(settings: Settings) -> float:
    """The time after which one fresh process is taken for frozen."""
    return 4 * settings.timeout_seconds + 2 * settings.measure.seconds + START_SECONDS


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
        place, ranks, kept = find_place(), self.settings.ranks, list[Callable[[], AnyResult]]()

        def progress(doing: str, share: float, so_far: Callable[[], AnyResult] | None = None, /) -> None:
            kept[:] = [so_far] if so_far else kept
            self.progress(doing, share)

        try:
            if ranks in (None, place.world_size):
                result = task(self.settings, progress)
            elif place.launcher:
                raise InputError(f"ranks={ranks}, but the launcher started {place.world_size}. Leave ranks out.")
            else:
                result = run_fresh(
                    partial(task, self.settings), ranks, self.settings.device, math.inf, progress
                ).unwrap()
        except BaseException as error:
            if kept and signal_behind(error):
                with suppress(InputError):  # no block has steps that count yet
                    self.save(kept[0]())
            raise
        if result:
            self.save(result)

    @contextmanager
    def joined(self, *settings: Settings) -> Iterator[None]:
        """The context in which to `run` tasks with these settings. However it ends, what was saved gets its report."""
        try:
            outlasting_s = max(map(limit_seconds, settings)) + 3 * START_SECONDS
            with joined_job("cpu", outlasting_s) as (self._group, _):
                for one in settings if self._group.rank == 0 else ():
                    check_output_dir(one.output_dir, one.data.path)
                yield
        finally:
            if self.saved:
                self.saved[0].save(self.saved[1])

    def run(self, task: Callable[..., Any], settings: Settings) -> Outcome:
        """What `task(settings)` gives on rank 0 of a fresh job, or why it failed."""
        try:
            own = run_fresh(partial(task, settings), self._ranks(settings), settings.device, limit_seconds(settings))
        except InputError as error:
            own = Outcome(None, 2, str(error))
        return self._agreed(own)

    def run_in_turns(
        self, tasks: Mapping[K, tuple[Callable[..., Any], Settings]], goes_on: Callable[[int, float], bool]
    ) -> dict[K, Outcome]:
        """What each `task(settings, turns)` gives. Their fresh jobs start together, and then work one at a time.

        They take turns for as long as rank 0's `goes_on`, which is told how many each has had, and in what seconds.
        """
        outcomes, jobs = dict[K, Outcome](), dict[K, tuple[FreshJob, ExitStack]]()

        def settle(key: K) -> None:
            job, ending = jobs[key]
            if not (outcome := self._agreed(job.wait(limit_seconds(tasks[key][1])))).is_waiting:
                outcomes[key] = outcome
                del jobs[key]
                ending.close()  # now, or what is left of a failed job would disturb the others

        with ExitStack() as stack:
            for key, (task, settings) in tasks.items():
                ending = stack.enter_context(ExitStack())
                job = started(partial(task, settings), self._ranks(settings), settings.device, in_turns=True)
                jobs[key] = ending.enter_context(job), ending
            for key in tasks:
                settle(key)
            turns, start_s = 0, time.monotonic()
            while jobs and self.agree(goes_on(turns, time.monotonic() - start_s)):
                for key in list(jobs)[:: -1 if turns % 2 else 1]:  # there and back, so that a drift favours none
                    jobs[key][0].tell(True)
                    settle(key)
                turns += 1
            for running, _ in jobs.values():
                running.tell(False)
            for key in list(jobs):
                settle(key)
        return outcomes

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
        """Rank 0's choice."""
        return self._group.gather(choice)[0]

    def save(self, result: AnyResult) -> None:
        """The report is drawn at the first save and at the end of `joined`, since its plots take a second."""
        if self._group.rank != 0:
            return
        tracebacks = list(filter(None, self._tracebacks))
        result = masked(replace(result, command=self.command, config=self.config, tracebacks=tracebacks), self.command)
        if self.saved:
            write_record(result, self.saved[1], replaces=True)
        self.saved = result, self.saved[1] if self.saved else save_new(result, self.settings.output_dir)
