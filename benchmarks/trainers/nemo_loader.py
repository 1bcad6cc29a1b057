"""Builds NeMo's own loader for each recipe whose path comes on standard input, and prints what it gives and costs."""

import json
import os
import sys
import time
from itertools import islice
from typing import Any

from nemo.collections.asr.models import EncDecCTCModel
from nemo_ctc import CONFIG
from omegaconf import OmegaConf

WARMING_BATCHES = 6
TIMED_BATCHES = 120  # a whole number of rounds, within an epoch


def observe(loader: Any) -> dict[str, Any]:
    """Give each batch's lengths in samples, and the time of a batch in a plain loop."""
    lengths = []
    times_s = []
    for batch in islice(loader, int(sys.argv[1])):
        lengths.append(batch[1].tolist())
        times_s.append(time.perf_counter())
    timed_s = times_s[WARMING_BATCHES : WARMING_BATCHES + TIMED_BATCHES + 1]
    return {"lengths": lengths, "loader_ms": 1e3 * (timed_s[-1] - timed_s[0]) / (len(timed_s) - 1)}


if __name__ == "__main__":
    model = EncDecCTCModel(OmegaConf.create({key: value for key, value in CONFIG.items() if key != "train_ds"}))
    for line in sys.stdin:
        loader = model._setup_dataloader_from_config(OmegaConf.load(line.strip()).model.train_ds)
        print("\nRESULT", json.dumps(observe(loader)), flush=True)
    os._exit(0)  # Lhotse's bucketing threads would keep it alive
