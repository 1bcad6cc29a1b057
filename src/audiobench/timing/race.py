"""The one scheduler of turns. Contestants that are alive together take brief ones, so that drift cancels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import count

# A comparison starts its contestants afresh for each round: two starts of one differ by more than two of its turns.
LEAST_RACE_ROUNDS = 3
AIMED_RACE_ROUNDS = 8


class Contestant(ABC):
    """Anything that can be timed a little at a time: a loader, a fresh job, or a whole race of others."""

    is_running = True  # otherwise it has dropped out

    @abstractmethod
    def take_turn(self) -> None:
        """Time a little more."""


class Entrant(Contestant):
    """A contestant whose turn is a function, which tells whether it goes on."""

    def __init__(self, turn: Callable[[], bool]) -> None:
        self._turn = turn

    def take_turn(self) -> None:
        self.is_running = self._turn()


def race(contestants: Sequence[Contestant], *, starts_backwards: bool = False) -> Iterator[int]:
    """Give each contestant a turn, and yield how many each has had. It ends once all have dropped out.

    They go there and back, so that a steady drift favours none.

        for turns in race(contestants):
            if turns == 10:
                break
    """
    is_backwards = starts_backwards
    for turns in count(1):
        running = [contestant for contestant in contestants if contestant.is_running]
        if not running:
            return
        for contestant in reversed(running) if is_backwards else running:
            contestant.take_turn()
        yield turns
        is_backwards = not is_backwards
