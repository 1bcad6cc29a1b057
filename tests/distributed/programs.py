"""Programs for the tests to start under torchrun: `programs.py NAME [arguments]`."""

import os
import signal
import sys
import time
from itertools import count

import torch
import torch.distributed as dist

import audiobench
from audiobench.cli.main import main
from audiobench.models.emulated import EmulatedStep

RANK = int(os.environ["RANK"])


def slow_loader(group):
    """The user's own loop, with a loader that is slow on rank 1 alone."""
    if group == "ddp":
        dist.init_process_group("gloo")

    def batches():
        while True:
            time.sleep(0.1 * RANK)
            yield torch.ones(2, 2)

    model = torch.nn.Linear(2, 2)
    model = torch.nn.parallel.DistributedDataParallel(model) if group == "ddp" else model
    result = audiobench.measure(batches(), lambda batch: model(batch).sum().backward(), seconds=3, workers=0)
    assert dist.is_initialized() == (group == "ddp")
    result.save(f"rank{RANK}")


def meeting_loader():
    """A loader that has the ranks meet for each batch, and costs them unequal times."""
    dist.init_process_group("gloo")

    def batches():
        while True:
            batch = torch.ones(2, 2)
            dist.broadcast(batch, 0)
            time.sleep(0.01 + 0.02 * RANK)
            yield batch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    audiobench.measure(batches(), lambda batch: model(batch).sum().backward(), seconds=2).save(f"rank{RANK}")


def faulty(fault, culprit, *words):
    """The command line, with a fault planted in one rank."""
    actions = {
        "raises": lambda: 1 / 0,
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": lambda: time.sleep(600),
    }
    if int(culprit) == RANK and fault in actions:
        step, steps = EmulatedStep.__call__, count()
        EmulatedStep.__call__ = lambda *given: actions[fault]() if next(steps) == 20 else step(*given)
    elif int(culprit) == RANK:
        words = (*words, f"data.path={fault}")
    return main(words)


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
