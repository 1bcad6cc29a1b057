from dataclasses import dataclass
from itertools import islice

from audiobench.timing.race import Contestant, race


@dataclass
class Runner(Contestant):
    name: str
    order: list
    turns_left: int = 100

    def take_turn(self):
        self.order.append(self.name)
        self.turns_left -= 1
        self.is_running = self.turns_left > 0


def test_contestants_go_there_and_back():
    order = []
    assert list(islice(race([Runner(name, order) for name in "abc"]), 3)) == [1, 2, 3]
    assert "".join(order) == "abccbaabc"


def test_a_race_can_start_backwards():
    order = []
    next(race([Runner(name, order) for name in "abc"], starts_backwards=True))
    assert "".join(order) == "cba"


def test_the_others_go_on_without_one_that_drops_out_until_none_is_left():
    order = []
    assert list(race([Runner("a", order, 1), Runner("b", order, 3), Runner("c", order, 2)])) == [1, 2, 3]
    assert "".join(order) == "abccbb"
