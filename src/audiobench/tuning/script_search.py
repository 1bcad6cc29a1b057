"""The cheapest setting of a script's loader that is as good as the best."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean, pstdev

from audiobench.analysis.model import TOLERANCE
from audiobench.analysis.races import Epochs
from audiobench.analysis.trials import MEMORY_SHARE
from audiobench.result.races import LoaderSetting, Turn
from audiobench.result.tuning import Budget
from audiobench.timing.race import Entrant, race

WORKER_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
PREFETCH_FACTORS = (2, 4, 8, 16)
WAITING_SHARE = 0.03  # of the time: a loader that training waits less for is left alone
SATURATED_SHARE = 0.85  # of the cores
SPARE_WORKERS = 1.2  # times those that would only just keep up
MOST_GROWTH = 4  # of the workers from one trial to the next, so that their memory is known first
NOISE = 1.2  # one turn can be off by this much
RUN_OFF_SETTINGS = 4
RUN_OFF_TURNS = 4

TakeTurn = Callable[[LoaderSetting], Turn | None]  # None: the setting failed


class SettingSearch:
    """Each setting gets one turn, and those that come close then race.

    It changes only the `keywords` that the user could set, and proposes only what `is_allowed`.
    """

    def __init__(
        self, start: LoaderSetting, keywords: Collection[str], budget: Budget, epochs: Epochs, take_turn: TakeTurn
    ) -> None:
        self.start = start
        self.turns: dict[LoaderSetting, list[Turn]] = {}  # empty for one that failed
        self.is_allowed: Callable[[LoaderSetting], bool] = lambda setting: True
        self.short_of: str | None = None  # "memory" or "/dev/shm", if that kept a setting from being tried
        self._keywords = keywords
        self._budget = budget
        self._epochs = epochs
        self._take_turn = take_turn

    def run(self, has_time: Callable[[], bool] = lambda: True) -> LoaderSetting:
        """Find the best. Call it again once less `is_allowed`, and it goes on from what it knows."""
        if self.start not in self.turns:
            self._try(self.start)
        for propose in (self._one_thread, self._workers, self._one_thread, self._others, self._workers, self._queues):
            for setting in propose():
                if setting not in self.turns and self._may_try(setting):
                    self._try(setting)
        return self._run_off(has_time)

    def memory_bytes(self, setting: LoaderSetting) -> int:
        """Work out what a setting's workers and their queue take, from the largest that has been seen of each."""
        worker_bytes = max(turn.worker_bytes for turns in self.turns.values() for turn in turns)
        return setting.num_workers * worker_bytes + self._queue_bytes(setting)

    def is_saturated(self, setting: LoaderSetting) -> bool:
        """Tell whether a setting kept the cores busy."""
        return fmean(turn.busy_cores for turn in self.turns[setting]) > SATURATED_SHARE * self._budget.cores

    # What to try next. Each setting is proposed in the light of the turns before it.

    def _workers(self) -> Iterator[LoaderSetting]:
        while True:
            leader = self._cheapest(self._standing())
            wanted = (replace(leader, num_workers=count) for count in self._worker_counts(leader))
            fresh = (setting for setting in wanted if setting not in self.turns and self._may_try(setting))
            if not (setting := next(fresh, None)):
                return
            yield setting

    def _worker_counts(self, leader: LoaderSetting) -> Iterator[int]:
        workers = leader.num_workers
        cores = math.ceil(self._budget.cores)
        more = [count for count in WORKER_COUNTS if workers < count <= max(1, MOST_GROWTH * workers)]
        fewer = [count for count in WORKER_COUNTS if count < workers]
        if self._waits(leader):
            is_saturated = self.is_saturated(leader)
            if is_saturated and workers > cores:
                yield cores
            elif more:
                yield next((count for count in more if count >= self._enough_workers(leader)), more[-1])
                yield from more[: 1 if is_saturated else 2]
            if not workers and self.turns.get(replace(leader, num_workers=1)):  # one may only add the hand-over
                yield max(2, min(cores, MOST_GROWTH))
        if self._waits(leader) or workers != self.start.num_workers:
            yield from fewer[-1:]

    def _enough_workers(self, setting: LoaderSetting) -> float:
        """Work out how many would keep up with the step, or fill the cores. Workers that wait need no core."""
        turn = self.turns[setting][-1]
        making_ms = setting.num_workers * turn.period_ms
        keeping_up = SPARE_WORKERS * making_ms / max(1e-3, turn.period_ms - turn.wait_ms)
        return min(keeping_up, math.floor(self._budget.cores * making_ms / max(1e-3, turn.loading_cpu_ms)))

    def _one_thread(self) -> Iterator[LoaderSetting]:
        crowded = [setting for setting in self._standing() if self.turns[setting][0].threads_per_worker > 1]
        if crowded := [setting for setting in crowded if setting.num_workers]:
            yield replace(self._cheapest(crowded), worker_init_fn=True)
            yield replace(max(crowded, key=self._cost), worker_init_fn=True)

    def _others(self) -> Iterator[LoaderSetting]:
        yield replace(self._cheapest(self._standing()), pin_memory=True)
        with_workers = [setting for setting in self._standing() if setting.num_workers]
        if with_workers:
            leader = self._cheapest(with_workers)
            if self._epochs.restart_ms(self.turns[leader]) > WAITING_SHARE * self._pace_ms(leader):
                yield replace(leader, persistent_workers=True)

    def _queues(self) -> Iterator[LoaderSetting]:
        """Batches come in order, so workers idle behind a late one."""
        leader = self._cheapest(self._standing())
        if leader.num_workers and self._waits(leader) and not self.is_saturated(leader):
            yield replace(leader, prefetch_factor=max(PREFETCH_FACTORS))
        if (leader := self._cheapest(self._standing())).prefetch_factor > self.start.prefetch_factor:
            factors = (factor for factor in PREFETCH_FACTORS if factor > self.start.prefetch_factor)
            yield from (replace(leader, prefetch_factor=factor) for factor in factors)

    def _may_try(self, setting: LoaderSetting) -> bool:
        changes = self.start.changes_to(setting)
        needs_workers = changes.keys() - {"num_workers", "pin_memory"}
        if changes.keys() - set(self._keywords) or (needs_workers and not setting.num_workers):
            return False
        if not self.is_allowed(setting):
            return False
        # The script's own workers were alive when the free memory was read.
        if self.memory_bytes(setting) - self.memory_bytes(self.start) > MEMORY_SHARE * self._budget.memory_bytes:
            self.short_of = "memory"
        elif self._queue_bytes(setting) - self._queue_bytes(self.start) > MEMORY_SHARE * self._budget.shared_bytes:
            self.short_of = "/dev/shm"
        else:
            return True
        return False

    def _queue_bytes(self, setting: LoaderSetting) -> int:
        batch_bytes = max(turn.batch_bytes for turns in self.turns.values() for turn in turns)
        return setting.num_workers * (setting.prefetch_factor + 1) * batch_bytes

    # Which is best.

    def _run_off(self, has_time: Callable[[], bool]) -> LoaderSetting:
        standing = sorted(self._standing(), key=self._pace_ms)
        close = [setting for setting in standing if self._pace_ms(setting) <= NOISE * self._pace_ms(standing[0])]
        field = list(dict.fromkeys([self._cheapest(standing), *close]))[:RUN_OFF_SETTINGS]
        if len(field) == 1:
            return field[0]
        for turns in race([Entrant(partial(self._try, setting)) for setting in field]):
            if turns == RUN_OFF_TURNS or not has_time():
                break
        return self._cheapest([setting for setting in field if self.turns[setting]] or self._standing())

    def _standing(self) -> list[LoaderSetting]:
        measured = (setting for setting, turns in self.turns.items() if turns)
        return [setting for setting in measured if setting == self.start or self.is_allowed(setting)]

    def _cheapest(self, settings: list[LoaderSetting]) -> LoaderSetting:
        best_ms = min(map(self._pace_ms, settings))
        as_good = (setting for setting in settings if self._least_pace_ms(setting) <= TOLERANCE * best_ms)
        return min(as_good, key=self._cost)

    def _least_pace_ms(self, setting: LoaderSetting) -> float:
        """A cheaper setting gets the benefit of one standard error."""
        paces_ms = self._epochs.paces_ms(self.turns[setting][-RUN_OFF_TURNS:])
        return fmean(paces_ms) - pstdev(paces_ms) / math.sqrt(len(paces_ms))

    def _cost(self, setting: LoaderSetting) -> tuple[bool, int, int, int]:
        changes = self.start.changes_to(setting)
        return bool(changes), setting.num_workers, len(changes), setting.prefetch_factor

    def _pace_ms(self, setting: LoaderSetting) -> float:
        return self._epochs.pace_ms(self.turns[setting][-RUN_OFF_TURNS:])

    def _waits(self, setting: LoaderSetting) -> bool:
        return self._epochs.wait_share(self.turns[setting]) > WAITING_SHARE

    def _try(self, setting: LoaderSetting) -> bool:
        turn = self._take_turn(setting)
        self.turns[setting] = [*self.turns.get(setting, []), turn] if turn else []
        return bool(turn)
