"""A loop with a cost planted in any row of the account. Run plainly, it prints the share that each row took."""

import argparse
import json
import os
import time
import zlib
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
for flag in ("clip", "wrapper", "before", "after", "held-out", "writing", "skew", "between", "start", "leak-mb"):
    parser.add_argument(f"--{flag}", type=float, default=0.0)
parser.add_argument("--model", type=float, default=20.0)
parser.add_argument("--every", type=int, default=1, help="steps from one cost after the model to the next")
parser.add_argument("--cycle", type=int, default=40, help="steps from one validation or save to the next")
parser.add_argument("--epoch", type=int, default=10**5)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--work", choices=["sleep", "python", "native"], default="sleep")
parser.add_argument("--steps", type=int, default=10**9)
options = parser.parse_args()
spent, kept, NOISE = Counter(), [], os.urandom(20_000)


@contextmanager
def row(name):
    start = time.perf_counter()
    yield
    spent[name] += time.perf_counter() - start


def work(ms):
    end = time.thread_time() + ms / 1e3
    if options.work == "sleep" and ms:
        time.sleep(ms / 1e3)
    while options.work == "python" and time.thread_time() < end:
        sum(number * number for number in range(200))
    while options.work == "native" and time.thread_time() < end:
        zlib.compress(NOISE)


class Clips(Dataset):
    def __init__(self, clips, ms):
        self.clips, self.ms = clips, ms

    def __len__(self):
        return self.clips

    def __getitem__(self, number):
        work(self.ms)
        return torch.ones(64)


class Net(torch.nn.Linear):
    def forward(self, waves, ms=0.0):
        time.sleep(ms / 1e3)
        return super().forward(waves).sum()


class SlowToWrite:
    def __reduce__(self):
        work(options.writing)
        return int, ()


def mixed(loader):
    batches = iter(loader)
    while True:
        with row("loader"):
            waves = next(batches, None)
        if waves is None:
            return
        with row("preparing"):
            work(options.wrapper)
        yield waves


def distort(waves):
    work(options.before)
    return waves


def judge(waves):
    work(options.after)
    return 0.0


def read_part():
    work(options.between)
    return Clips(options.epoch, options.clip)


def scan_lengths():
    work(options.start)


def shares():
    """A rank that comes early waits for as much as its backward pass then takes longer."""
    early, backward = spent.pop("early", 0.0), spent.pop("backward")
    spent["ranks"] = max(0.0, early - backward)
    spent["model"] += early + backward - spent["ranks"]
    return {name: seconds / spent.total() for name, seconds in spent.items()}


def main():
    scan_lengths()
    torch.set_num_threads(1)
    model, rank, step = Net(64, 4), int(os.environ.get("RANK", "0")), 0
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    while True:
        with row("preparing"):
            clips = read_part()
        for waves in mixed(DataLoader(clips, None, num_workers=options.workers)):
            step += 1
            with row("preparing"):
                distorted = distort(waves)
            with row("model"):
                loss = model(distorted, options.model + options.skew * ((step + rank) % 2))
            with row("early" if options.skew and (step + rank) % 2 == 0 else "backward"):
                loss.backward()
            with row("model"):
                optimizer.step()
            if step % options.every == 0:
                with row("host"):
                    kept.append(judge(waves))
            if options.held_out and step % options.cycle == 0:
                with row("validation"), torch.no_grad():
                    for other in DataLoader(Clips(10, options.held_out / 10), None):
                        model(other)
            if options.writing and step % options.cycle == 0:
                with row("saving"):
                    torch.save(SlowToWrite(), "weights.pt")
            if options.leak_mb:
                kept.append(b"1" * int(1e6 * options.leak_mb))
            if step == options.steps:
                if rank == 0:
                    print("shares", json.dumps(shares()))
                return


if __name__ == "__main__":
    main()
