"""`audiobench.watch` for a Lightning trainer. It needs the `lightning` extra."""

import os
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from audiobench.errors import InputError
from audiobench.result.watched import Watched
from audiobench.timing.watching import Tally, figures_since


def _callback_base() -> type:
    """Lightning comes as two packages, and a Trainer may refuse a callback that does not descend from its own."""
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            bases.append(import_module(package).Callback)
    if not bases:
        raise ModuleNotFoundError("audiobench.lightning needs Lightning: pip install lightning", name="lightning")
    return type("Callback", tuple(dict.fromkeys(bases)), {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = _callback_base()

__all__ = ["WatchCallback"]

_FETCH = ".train_dataloader_next"  # the end of the profiler's name for next()


class WatchCallback(Callback):
    """Logs `audiobench/wait_ms`, `step_ms` and `wait_share` since its last log, every `log_every_n_steps` batches.

    Given `report_dir`, it saves a report there when training ends. Steps with a validation run in them are left out.
    """

    def __init__(self, report_dir: str | os.PathLike[str] | None = None) -> None:
        self._report_dir = report_dir
        self._tally = Tally()
        self._logged = self._tally.summary()
        self._batches = 0

    def summary(self) -> Watched:
        """Give the figures since training began."""
        return self._tally.summary()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # No hook lies around next() alone, but the trainer tells its profiler.
        profiler = trainer.profiler
        start = profiler.start
        stop = profiler.stop

        def started(action: str) -> None:
            if action.endswith(_FETCH):
                self._tally.asking()
            start(action)

        def stopped(action: str) -> None:
            stop(action)
            if action.endswith(_FETCH):
                self._tally.got()

        profiler.start = started
        profiler.stop = stopped

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._tally.start_epoch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._tally.skip_step()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._batches += 1
        if self._batches % max(1, trainer.log_every_n_steps):
            return
        now = self._tally.summary()
        if figures := figures_since(self._logged, now):
            for logger in trainer.loggers:
                logger.log_metrics(figures, trainer.global_step)
            self._logged = now

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._let_go(trainer)
        if self._report_dir is not None:
            try:
                self._tally.save(self._report_dir)
            except InputError as error:  # a report must not cost a training run its last hooks
                pl_module.print(f"audiobench: {error}")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._let_go(trainer)

    def _let_go(self, trainer: Any) -> None:
        for name in ("start", "stop"):
            vars(trainer.profiler).pop(name, None)
