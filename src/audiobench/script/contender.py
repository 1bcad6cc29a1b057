"""A script under `tune` or `compare`. Its training loader is found as under `profile`, and it then takes turns."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING, Any

from audiobench.distributed.launcher import find_place
from audiobench.script.exchange import Exchange, Options
from audiobench.script.files.journal import Journal
from audiobench.script.profiler import Profiler
from audiobench.script.sources import ScriptBatches, ScriptLoader, data_loader_in
from audiobench.script.turns.messages import Digests, Greeting

if TYPE_CHECKING:
    from audiobench.script.turns.digests import ModelInputs
    from audiobench.script.turns.player import Player
    from audiobench.script.turns.stopwatch import Stopwatch

EARLY_BATCHES = 64  # of each loader's epoch are digested, until it is known which one is trained on


class Contender(Profiler):
    """All that needs NumPy or torch is imported after the script has imported those, and so has set them up."""

    def __init__(self, exchange: Exchange, options: Options, journal: Journal | None) -> None:
        super().__init__(exchange, options, journal)
        self._digests = defaultdict[ScriptLoader, list[Digests]](list)
        self._model_inputs: ModelInputs | None = None
        self._player: Player | None = None
        self._stopwatch: Stopwatch | None = None

    @contextmanager
    def backward(self, losses: Any) -> Iterator[None]:
        is_training = not self.is_loading()
        with super().backward(losses):
            yield
        if is_training and self._model_inputs:
            self._model_inputs.after_backward()

    @contextmanager
    def saving(self) -> Iterator[None]:
        stopwatch = None if self.is_loading() or self.is_saving() else self._stopwatch
        if stopwatch:
            stopwatch.turn_aside()
        try:
            with super().saving():
                yield
        finally:
            if stopwatch:
                stopwatch.turn_back()

    def _open(self, batches: ScriptBatches) -> Iterator[Any]:
        if self._player and batches.source is self._sources.picked:
            self._player.on_epoch(batches.loader)
            return self._player
        self._digests.pop(batches.source, None)
        return super()._open(batches)

    def _pull(self, batches: ScriptBatches) -> Any:
        from audiobench.script.turns.digests import ModelInputs, digests_of

        if self._stopwatch and batches.source is self._sources.picked:
            self._stopwatch.turn_back()
            self._stopwatch.batches_per_update = round(self._batches_per_update() or 1)
        is_early = not self._player and batches.taken < EARLY_BATCHES
        self._model_inputs = self._model_inputs or ModelInputs()
        with self._model_inputs.pulling():
            batch = super()._pull(batches)
            if is_early:
                self._digests[batches.source].append(digests_of(batch))
        return batch

    def _turn_to(self, source: ScriptLoader | None) -> None:
        if not self._stopwatch or source is self._sources.picked:
            return
        if source and not self._sources.is_trained_on(source):
            self._stopwatch.turn_aside()
        else:
            self._stopwatch.turn_back()

    def _on_step(self, *, is_backward: bool = True) -> None:
        super()._on_step(is_backward=is_backward)
        if self._stopwatch:
            self._stopwatch.on_backward()

    def _observe(self, batches: ScriptBatches) -> None:
        from audiobench.script.turns.player import Player
        from audiobench.script.turns.stopwatch import Stopwatch
        from audiobench.timing.clock import clock_for

        self._stopwatch = Stopwatch(clock_for(self._gpu), self._sampling.board, is_prefetched=self._is_prefetched)
        self._player = Player(
            batches,
            self._digests[batches.source],
            self._stopwatch,
            self._sampling,
            partial(self._greet, batches),
            partial(self.end, "answered", ""),
        )
        batches.inner = self._player

    def _greet(self, batches: ScriptBatches) -> Connection:
        from audiobench.loader.order import length_of
        from audiobench.script.turns import twins

        assert self._model_inputs and self._environment
        place = find_place()
        setting = twins.setting_of(batches.loader)
        greeting = Greeting(
            rank=place.rank,
            ranks=1 if self._loads_for_ranks > 1 else place.world_size,
            facts=self._facts("answered", ""),
            environment=self._environment,
            setting=setting,
            epoch_batches=length_of(batches.loader),
            model_inputs=self._model_inputs.finish(),
            traits=twins.traits_of(data_loader_in(batches.loader)) if setting else None,
            gpu_bytes=twins.gpu_bytes(self._gpu),
        )
        connection = Client(str(self._exchange.socket))
        connection.send(greeting)
        return connection
