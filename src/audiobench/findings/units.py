"""Figures as words, with no more digits than a measurement can bear."""


def ms(value: float) -> str:
    """Milliseconds, without the unit."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 0.1 or value == 0 else f"{value:.1g}"


def percent(share: float) -> str:
    """A share of the time. Noise can put a measured one below zero; rounding must not make it all of the time."""
    return f"{min(max(share, 0.0), 0.999):.{1 if share >= 0.995 else 0}%}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x" if ratio >= 1.1 else f"{ratio:.2f}x"


def predicted(gain: float) -> str:
    return f"training should be up to {times(gain)} faster (predicted)."


def size(size_bytes: float) -> str:
    if size_bytes < 1e5:
        return f"{size_bytes / 1e3:.1f} kB"
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.1f} minutes" if seconds >= 120 else f"{seconds:.2f} s"


def count(number: float, noun: str) -> str:
    """`1 worker`, `2 workers`, `1.5 cores`."""
    return f"{number:,.10g} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def amount(value: float) -> str:
    """Two digits or so, of a figure that is predicted."""
    rounded = float(f"{max(0.0, value):.{3 if value >= 100 else 2}g}")
    return (
        f"{rounded:,.0f}"
        if rounded >= 10
        else f"{rounded:.1f}"
        if rounded >= 1
        else f"{rounded:g}"
        if rounded >= 0.001
        else "<0.001"
        if value > 0
        else "0"
    )


def percent_range(low: float, high: float) -> str:
    return f"{percent(low)[:-1]}-{percent(high)}"
