"""What the loader does unasked. A prediction has to know it too, and so it lies below both."""

import math

MAX_AUTO_WORKERS = 8
SHARD_BLOCK_BYTES = 2**23  # read ahead in a remote file that is read in order
BLOCK_JITTER = 0.5  # the share by which each block after a file's first may be shorter or longer
PACKED_SHARD_BYTES = 2**28  # about the most that `pack` puts in a shard


def usual_workers(cores: float) -> int:
    """Guess with no measurement: the rank's cores, less one for its training process."""
    return max(1, min(MAX_AUTO_WORKERS, math.floor(cores) - 1))
