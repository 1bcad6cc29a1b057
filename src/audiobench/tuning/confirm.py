"""A search picks its luckiest trial. So what it proposes is measured afresh, against what it would replace."""

from collections.abc import Callable

from audiobench.analysis.compare import paired_ratio
from audiobench.analysis.predict import TOLERANCE
from audiobench.result.tuning import Confirmation

LOOKS = (3, 5, 7)  # rounds
LEAST_SPEED = 0.95  # that a cheaper setting must surely keep

Rate = Callable[[], float | None]  # one fresh measurement, of which more is better; None if it failed


def confirm(overrides: list[str], predicted_gain: float, old: Rate, new: Rate, *, is_cheaper: bool) -> Confirmation:
    """A proposal must be surely faster; or, if it `is_cheaper`, surely about as fast."""
    rates: dict[Rate, list[float]] = {old: [], new: []}
    for rounds in range(1, LOOKS[-1] + 1):
        for measure in (old, new) if rounds % 2 else (new, old):
            if not (rate := measure()):
                return Confirmation(overrides, predicted_gain, None, rounds, False)
            rates[measure].append(rate)
        if rounds in LOOKS and (gain := paired_ratio(rates[new], rates[old])):
            worthwhile, sure = (1 / TOLERANCE, LEAST_SPEED) if is_cheaper else (TOLERANCE, 1.0)
            if (confirmed := gain.value >= worthwhile and gain.interval[0] > sure) or gain.value < worthwhile:
                break
    return Confirmation(overrides, predicted_gain, gain, rounds, confirmed)
