"""Other programs on the job's cores."""

from audiobench.analysis.crowding import Crowding
from audiobench.findings.units import count, percent
from audiobench.result.answer import Finding


def describe_crowding(crowding: Crowding) -> str:
    """Say how much of the cores other programs used."""
    return f"other programs kept {crowding.other_cores:.1f} of the job's {count(round(crowding.cores, 1), 'core')} busy"


def crowded_turns_finding(other_cores: float, cores: float) -> Finding:
    """Say that other programs were busy while scripts took turns."""
    return Finding(
        "other_programs",
        f"Meanwhile, other programs kept {other_cores:.1f} of the job's {count(cores, 'core')} busy. On idle cores, "
        "more workers may gain more, and every time here may be shorter. Measure again there.",
    )


def crowding_finding(crowding: Crowding) -> Finding:
    """Say what other programs did to the timings."""
    return Finding(
        "other_programs",
        f"During the timing, {describe_crowding(crowding)}, and held it up for as much as "
        f"{percent(crowding.held_share)} of the time that it wanted one. Every time here includes that. The stall's "
        "interval allows for it, and no cause that they could explain is named. Measure again on idle cores.",
    )
