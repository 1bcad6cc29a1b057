"""Storage, as the model sees it: a wait for each request, and one link that all ranks share."""

from dataclasses import dataclass

import numpy as np

from audiobench.defaults import BLOCK_JITTER

BISECTIONS = 14
BLOCK_SIZES = 1 + BLOCK_JITTER * np.linspace(-0.8, 0.8, 5)  # over the mean: the middle of each fifth of their range


@dataclass(frozen=True)
class Reads:
    """What one batch asks of the storage."""

    requests: float
    latency_ms: float  # of each
    transfer_ms: float  # of all, with the link to themselves
    ranks: int
    by_one_thread: bool  # for all of a rank's workers
    client_ms: float = 0.0  # of CPU time, in the thread that reads
    shards: float = 0.0  # the part of one that a batch is
    # How readers' requests for blocks of shards fall: spread evenly (-1), at random (0), or all at once (1).
    bunching: int = 0

    @property
    def alone_ms(self) -> float:
        return self.requests * self.latency_ms + self.transfer_ms

    @property
    def floor_ms(self) -> float:
        return self.transfer_ms * self.ranks

    def pace_ms(self, readers: int, working_ms: float) -> float:
        """Give the pace of a rank with so many `readers`, each of which also works on its batch for `working_ms`."""
        away_ms = working_ms + self.requests * self.latency_ms
        return self.ranks * shared_pace_ms(readers * self.ranks, 1, self.transfer_ms, away_ms)

    def late_ms(self, readers: int, fed_ms: float, covered_ms: float) -> float:
        """Give the mean loss to a step of `fed_ms`, where a request for a shard's block outlasts what the queue covers.

        A block takes longer by the others that are in flight. They are fewer the slower training goes, so the answer is
        the loss that is consistent with itself. Shards are of one size, so all readers start their next one together.
        """
        if not 0 < self.requests < 1:
            return 0.0
        clients = readers * self.ranks
        block_ms = self.transfer_ms / self.requests
        in_flight = np.arange(1, clients + 1)
        arrivals_ms = self.latency_ms + np.outer(in_flight, BLOCK_SIZES) * block_ms
        waits_ms = np.maximum(0.0, arrivals_ms - covered_ms).mean(axis=1) / in_flight  # those that overlap count once
        if self.bunching < 0:
            return float(self.ranks * self.requests * waits_ms[0])

        start_wait_ms = max(0.0, 2 * self.latency_ms + clients * block_ms - covered_ms)  # each asks for a size first
        starts_ms = self.shards / readers * start_wait_ms
        later_blocks = self.ranks * max(0.0, self.requests - self.shards)  # in a step

        def loss_ms(pace_ms: float) -> float:
            busy_share = min(1.0, self.floor_ms / pace_ms) * (clients - 1) / clients  # with the others' blocks
            at_random_ms = np.average(waits_ms, weights=busy_share ** (in_flight - 1))
            wait_ms = max(at_random_ms, waits_ms[-1]) if self.bunching > 0 else at_random_ms
            return float(starts_ms + later_blocks * wait_ms)

        low = 0.0
        high = starts_ms + later_blocks * float(waits_ms.max())
        for _ in range(BISECTIONS if high else 0):
            middle = (low + high) / 2
            if loss_ms(fed_ms + middle) > middle:
                low = middle
            else:
                high = middle
        return low


def shared_pace_ms(clients: int, servers: float, service_ms: float, away_ms: float) -> float:
    """Give the time between two services, where each client is served and then away, over and over.

    It is the machine-repair queue. Near the point where the servers are full, clients get in each other's way.
    """
    if min(service_ms, away_ms) <= 0:
        return max((service_ms + away_ms) / clients, service_ms / servers)
    present = np.arange(1, clients + 1)
    busy = np.minimum(present, servers)
    logs = np.cumsum([0.0, *np.log((clients - present + 1) * service_ms / away_ms / busy)])
    chances = np.exp(logs - logs.max())
    return float(service_ms * chances.sum() / (chances[1:] @ busy))
