"""Figures as words, with no more digits than a measurement can bear."""


def ms(value: float) -> str:
    """Write milliseconds, without the unit."""
    if value >= 10:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 0.1 or value == 0 else f"{value:.1g}"


def percent(share: float) -> str:
    """Write a share of the time. Noise can put a measured one below zero; rounding must not make it all of the time."""
    return f"{min(max(share, 0.0), 0.999):.{1 if share >= 0.995 else 0}%}"


def times(ratio: float) -> str:
    """Write a ratio of speeds."""
    if ratio >= 10:
        return f"{ratio:,.0f}x"
    return f"{ratio:.1f}x" if ratio >= 1.1 else f"{ratio:.2f}x"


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
    """Write `1 worker`, `2 workers` or `1.5 cores`."""
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{number:,.10g} {noun if number == 1 else plural}"


def amount(value: float) -> str:
    """Write two digits or so, of a figure that is predicted."""
    digits = 3 if value >= 100 else 2
    rounded = float(f"{max(0.0, value):.{digits}g}")
    if rounded >= 1:
        return ms(rounded)
    return "<0.001" if 0 < rounded < 0.001 else f"{rounded:g}"


def percent_range(low: float, high: float) -> str:
    return f"{percent(low)[:-1]}-{percent(high)}"
