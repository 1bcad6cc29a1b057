"""What passive watching saw."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Watched:
    """On one rank's host clock. The first batch of an epoch counts only towards `epoch_start_ms`."""

    steps: int
    epochs: int
    wait_ms: float  # mean, inside next()
    step_ms: float  # mean, from getting a batch to asking for the next
    wait_share: float
    longest_wait_ms: float
    epoch_start_ms: float  # mean
    rank: int = 0
    steps_per_point: int = field(default=1, repr=False)
    history: list[tuple[float, float]] = field(default_factory=list, repr=False)  # mean wait and step, over time

    def __str__(self) -> str:
        if not self.steps:
            return "No steps have been watched yet."
        return (
            f"The loop waited for its loader {self.wait_share:.1%} of the time: {self.wait_ms:,.1f} ms of each "
            f"{self.wait_ms + self.step_ms:,.1f} ms iteration, over {self.steps:,} steps. The longest wait was "
            f"{self.longest_wait_ms:,.0f} ms."
        )
