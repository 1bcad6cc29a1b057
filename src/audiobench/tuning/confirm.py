"""A search picks its luckiest trial. So close settings, and then its proposal, are measured afresh and in turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from audiobench.analysis.compare import paired_ratio
from audiobench.analysis.model import TOLERANCE
from audiobench.result.tuning import Confirmation
from audiobench.timing.race import Contestant, race

# The rounds after which the figures are looked at.
RUN_OFF_LOOKS = (3, 6, 10)
CONFIRMING_LOOKS = (3, 5, 7)
CHEAP_CONFIRMING_LOOKS = (3, 8, 16)
FEWEST_ROUNDS = 2
CHEAP_ROUNDS = 5  # a measurement is cheap if there is time for so many
LEAST_SPEED = 0.95  # that a cheaper setting must surely keep

Rate = Callable[[], float | None]  # one fresh measurement, of which more is better; None if it failed


@dataclass
class _Entrant(Contestant):
    """A setting whose every turn is one fresh measurement."""

    measure: Rate
    rates: list[float] = field(default_factory=list)
    has_failed: bool = False

    def take_turn(self) -> None:
        if rate := self.measure():
            self.rates.append(rate)
        else:
            self.has_failed = True


def run_off(measures: Sequence[Rate], affordable_rounds: int) -> list[float]:
    """Give each one's speed over the fastest's, or none if one failed. One that is surely slower drops out."""
    entrants = [_Entrant(measure) for measure in measures]
    last_round = min(max(FEWEST_ROUNDS, affordable_rounds), RUN_OFF_LOOKS[-1])
    for rounds in race(entrants):
        if any(entrant.has_failed for entrant in entrants):
            break
        if rounds not in (*RUN_OFF_LOOKS, last_round):
            continue
        fastest = max((entrant.rates for entrant in entrants if entrant.is_running), key=geometric_mean)
        speeds = []
        for entrant in entrants:
            ratio = paired_ratio(entrant.rates, fastest)
            assert ratio
            speeds.append(ratio.value)
            entrant.is_running = entrant.is_running and ratio.interval[1] >= 1
        if rounds == last_round or sum(entrant.is_running for entrant in entrants) == 1:
            return speeds
    return []


def confirm(
    pair: Sequence[Rate], affordable_rounds: int, *, overrides: list[str], predicted_gain: float, is_cheaper: bool
) -> Confirmation:
    """Test whether the second of the pair is surely faster than the first; or about as fast, if it `is_cheaper`."""
    old, new = map(_Entrant, pair)
    looks = CHEAP_CONFIRMING_LOOKS if affordable_rounds >= CHEAP_ROUNDS else CONFIRMING_LOOKS
    worthwhile_gain = 1 / TOLERANCE if is_cheaper else TOLERANCE
    least_gain = LEAST_SPEED if is_cheaper else 1.0
    for rounds in race([old, new]):
        if old.has_failed or new.has_failed:
            break
        if rounds in looks and (gain := paired_ratio(new.rates, old.rates)):
            is_confirmed = gain.value >= worthwhile_gain and gain.interval[0] > least_gain
            hoped_gain = gain.interval[1] if rounds == looks[0] else gain.value
            if is_confirmed or hoped_gain < worthwhile_gain or rounds == looks[-1]:
                return Confirmation(overrides, predicted_gain, gain, rounds, is_confirmed)
    return Confirmation(overrides, predicted_gain, None, rounds, confirmed=False)
