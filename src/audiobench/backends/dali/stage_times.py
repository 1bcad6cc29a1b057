"""What each stage of a graph costs. DALI times no operator, so ever longer beginnings of the graph are timed."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

SURE_ERRORS = 4.0  # standard errors, by which a stage's cost must stand out to be given by itself
SLIGHT_SHARE = 0.02  # of the whole: a cost that is surely under this is known well enough
QUIET_SECONDS = 0.002
QUIET_SHARE = 0.25
MOST_QUIET_LOOKS = 500


def time_beginnings(pipelines: Sequence[Any], batches: int, *, decodes_ahead: bool) -> NDArray[np.float64]:
    """Give ms, as [batch, pipeline]. All make a batch before any makes the next, since a core's speed soon changes.

    A reader that `decodes_ahead` has threads of its own, behind which later stages take no wall time. There it is CPU
    time that counts, until those threads are at rest.
    """
    now: Callable[[], float] = time.process_time if decodes_ahead else time.perf_counter
    times_ms = np.zeros((1 + batches, len(pipelines)))
    for batch, row in enumerate(times_ms):
        for at in range(len(pipelines))[:: -1 if batch % 2 else 1]:
            start = now()
            pipelines[at].run()  # returns only when the GPU has finished
            if decodes_ahead:
                _await_rest()
            row[at] = (now() - start) * 1e3
    return times_ms[1:]  # the first also allocates


def stage_costs(names: Sequence[str], times_ms: NDArray[np.float64]) -> tuple[dict[str, float], list[tuple[str, ...]]]:
    """Give each stage's ms; and the groups of neighbours whose costs can be trusted only as a sum."""
    # Batches differ in length, and in the speed of their moment. So each is scaled to the mean one.
    totals = np.pad(times_ms / times_ms.sum(axis=1, keepdims=True) * times_ms.sum(axis=1).mean(), ((0, 0), (1, 0)))

    def cost(start: int, end: int) -> float:
        return float(np.mean(totals[:, end] - totals[:, start]))

    def is_known(start: int, end: int) -> bool:
        margin = SURE_ERRORS * float(np.std(totals[:, end] - totals[:, start], ddof=1) / np.sqrt(len(totals)))
        return cost(start, end) > margin or abs(cost(start, end)) + margin < SLIGHT_SHARE * cost(0, len(names))

    edges = [0]
    for end in range(1, len(names) + 1):
        if is_known(edges[-1], end):
            edges.append(end)
    if edges[-1] != len(names):  # the rest joins the last that is known
        edges[max(1, len(edges) - 1) :] = [len(names)]
    costs: list[float] = []
    for start, end in pairwise(edges):
        parts = np.array([max(1e-9, cost(at, at + 1)) for at in range(start, end)])
        costs += (max(0.0, cost(start, end)) * parts / parts.sum()).tolist()
    groups = [tuple(names[start:end]) for start, end in pairwise(edges) if end - start > 1]
    return dict(zip(names, costs, strict=True)), groups


def _await_rest() -> None:
    for _ in range(MOST_QUIET_LOOKS):
        before = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - before < QUIET_SHARE * QUIET_SECONDS:
            return
