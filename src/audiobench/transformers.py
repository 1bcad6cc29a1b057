"""`audiobench.watch` for Hugging Face's Trainer. It needs the `transformers` package."""

import os
from typing import Any

from transformers import TrainerCallback

from audiobench.errors import InputError
from audiobench.result.watched import Watched
from audiobench.timing.watching import Tally, figures_since

__all__ = ["WatchCallback"]


class WatchCallback(TrainerCallback):
    """Adds `audiobench/wait_ms`, `step_ms` and `wait_share`, since its last log, to what the Trainer logs.

    A step is one of the optimizer's, with all the batches that it accumulates. The time of logging, evaluating and
    saving is left out. Given `report_dir`, it saves a report there when training ends.
    """

    def __init__(self, report_dir: str | os.PathLike[str] | None = None) -> None:
        self._report_dir = report_dir
        self._tally = Tally()
        self._logged = self._tally.summary()

    def summary(self) -> Watched:
        """Give the figures since training began."""
        return self._tally.summary()

    def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
        self._tally.start_epoch()

    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        self._tally.got()

    # The Trainer asks for its next batches after the last of these four.

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self._tally.asking()

    on_evaluate = on_save = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        logs = keywords.get("logs") or {}
        if "loss" in logs and (figures := figures_since(self._logged, now := self._tally.summary())):
            logs.update(figures)
            state.log_history[-1].update(figures)
            self._logged = now
        self._tally.asking()

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        if self._report_dir is not None:
            try:
                self._tally.save(self._report_dir)
            except InputError as error:  # a report must not cost a training run its last hooks
                print(f"audiobench: {error}")
