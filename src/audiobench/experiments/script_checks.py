"""What each setting that `tune` favours does to a script's batches, and so which settings it may propose."""

import math
from contextlib import suppress
from dataclasses import replace

from audiobench.experiments.script_pacing import Pacer
from audiobench.experiments.script_turns import RestartingScript, ScriptEndedError
from audiobench.result.races import KEEPS_CLIPS, LoaderSetting, Sameness
from audiobench.script.turns.messages import Inspect, LoaderTraits
from audiobench.script.turns.sameness import check_setting, is_equal

GLANCED_BATCHES = 16  # before and after an epoch's end
MOST_SPLITS = 2  # of a stream that may fail their check, before no other is tried


class BatchChecks:
    """The checks so far, each of one setting against the script's own, which is `start`."""

    def __init__(
        self, script: RestartingScript, pacer: Pacer, start: LoaderSetting, traits: LoaderTraits, seconds: float
    ) -> None:
        self.sameness: dict[LoaderSetting, Sameness] = {}
        self.may_persist = not traits.sets_epoch
        self.has_ended_epoch = False
        # These two are of the latest check.
        self.is_on_trust = False
        self.own_generators: list[str] = []
        self._script = script
        self._pacer = pacer
        self._start = start
        self._traits = traits
        self._seconds = seconds

    def is_allowed(self, setting: LoaderSetting) -> bool:
        """Tell whether the setting may keep the clips, as far as is known."""
        if not setting.num_workers and self._traits.needs_workers:
            return False
        if setting.persistent_workers and not (self.may_persist or self._start.persistent_workers):
            return False
        refused = {known: sameness for known, sameness in self.sameness.items() if sameness not in KEEPS_CLIPS}
        splits = {known.num_workers for known in refused if not known.persistent_workers} - {self._start.num_workers}
        is_given_up = len(splits) >= MOST_SPLITS or "unproven" in refused.values()
        if is_given_up and max(1, setting.num_workers) != max(1, self._start.num_workers):
            return False
        return setting not in refused and setting.num_workers not in splits

    def check(self, setting: LoaderSetting) -> None:
        """Compare the setting's batches with the script's own. It may raise ScriptEndedError."""
        check = check_setting(self._script.ask, self._start, setting, self._traits, self._seconds)
        self.sameness[setting] = check.sameness
        self.own_generators = check.own_generators
        self.is_on_trust = check.is_on_trust
        keeps_workers = "persistent_workers" in self._start.changes_to(setting)
        if check.sameness in KEEPS_CLIPS and keeps_workers and not self.has_ended_epoch:
            self.has_ended_epoch = True
            self.may_persist = self._has_same_data_next_epoch(replace(setting, persistent_workers=False))

    def _has_same_data_next_epoch(self, setting: LoaderSetting) -> bool:
        """Kept workers never see what a script does to its dataset between epochs, and a new loader has new ones."""
        glance = Inspect(setting, math.inf, max(GLANCED_BATCHES, 2 * setting.num_workers))
        for _ in range(2):  # the first may find the script in its last epoch
            with suppress(ScriptEndedError):
                before = self._script.ask(glance)
                if self._pacer.end_epoch(self._script.running(), self._seconds):
                    pairs = zip(before, self._script.ask(glance), strict=True)
                    is_unchanged = all(
                        is_equal(earlier.batches, later.batches) and earlier.dataset_length == later.dataset_length
                        for earlier, later in pairs
                    )
                    return is_unchanged and not self._pacer.has_new_loaders
            self._script.close()
        return False
