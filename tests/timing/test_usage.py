"""Whose CPU time is the job's. The amounts are of CPU time, which does not depend on how busy the machine is."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest

from audiobench.timing.clock import Clock
from audiobench.timing.sampler import Sampler

BURN_MS = 300
BURN = [sys.executable, "-Sc", f"import time\nwhile time.process_time() < {BURN_MS / 1e3}: pass"]

TWO_RANKS = """
import os, subprocess, sys
import torch.distributed as dist
from audiobench.distributed.group import current_group
from audiobench.host.processes import find_helpers

worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
if "RANK" not in os.environ:  # as under Lightning's launcher
    os.environ |= {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": sys.argv[1]}
    second = subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": "1"})
with current_group() as group:
    assert [helper.pid for helper in find_helpers()] == [worker.pid]
    assert group.neighbours() == [0, 1]
    group.gather(None)
worker.communicate()
sys.exit(second.wait() if group.rank == 0 else 0)
"""


@pytest.fixture
def no_other_programs():
    """Here the host's own counts are read."""


def burn_in_a_child(pipe):
    pipe.recv()
    subprocess.run(BURN, check=True)
    pipe.send(None)
    pipe.recv()


def test_a_workers_child_that_has_ended_is_counted():
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=burn_in_a_child, args=(theirs,), daemon=True)
    worker.start()
    clock = Clock()
    clock.find_children()
    before = clock.usage()
    ours.send(None)
    ours.recv()
    used = clock.usage_since(before)
    ours.send(None)
    worker.join()
    assert used.children_cpu_ms > 0.9 * BURN_MS
    assert used.host_cpu_ms > 0.7 * BURN_MS


def test_a_line_that_waits_for_a_busy_child_is_at_work_on_the_cpu():
    sampler = Sampler()
    sampler.call(subprocess.check_call, BURN)
    samples = sampler.samples()
    sampler.close()
    assert sum(spent.native for spent in samples.spent.values()) > 0.7 * BURN_MS


def test_a_rank_that_is_another_ranks_child_is_not_its_worker(jobs):
    Path("ranks.py").write_text(TWO_RANKS)
    statuses, outputs = jobs.finish([jobs.python("ranks.py", str(jobs.port))])
    assert statuses == [0], outputs[0]
