import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.helpers import is_alive, wait_for

PATHS = [str(Path(__file__).with_name("startup")), str(Path(__file__).parents[2])]


def slurm_variables(task, tasks=2, on_nodes="2"):
    """What srun gives a task."""
    numbers = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": task, "LOCALID": task, "NODEID": 0, "NTASKS": tasks}
    numbers |= {"STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": on_nodes, "STEP_NODELIST": "localhost"}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()}


class Jobs:
    """Starts commands, and follows their descendants, so that it knows them even once they are orphans."""

    def __init__(self):
        self._family, self._older, self._closed = set(), set(psutil.pids()), threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def python(self, *words, variables=None, core=None):
        process = psutil.Popen(
            [*([] if core is None else ["taskset", "-c", str(core)]), sys.executable, *words],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([*PATHS, *sys.path])} | (variables or {}),
        )
        self._family.add(process)
        return process

    def torchrun(self, *words, nodes=1, variables=None):
        """Two ranks: on one node, or on one each."""
        meeting = [
            f"--nnodes={nodes}",
            f"--nproc-per-node={2 // nodes}",
            "--master-addr=127.0.0.1",
            f"--master-port={self.port}",
        ]
        return [
            self.python("-m", "torch.distributed.run", *meeting, f"--node-rank={node}", *words, variables=variables)
            for node in range(nodes)
        ]

    def srun(self, *words, bound=False):
        """Two tasks with Slurm's variables; if `bound`, each on a core of its own."""
        cores = sorted(os.sched_getaffinity(0)) if bound else [None, None]
        port = {"MASTER_PORT": str(self.port)}
        return [self.python(*words, variables=slurm_variables(task) | port, core=cores[task]) for task in range(2)]

    def finish(self, agents):
        outputs = [agent.communicate(timeout=150)[0] for agent in agents]
        wait_for(lambda: not self.living(), seconds=15)
        return [agent.returncode for agent in agents], outputs

    def living(self):
        return list(filter(is_alive, list(self._family)))

    def close(self):
        self._closed.set()
        for process in self.living():
            with suppress(psutil.Error):
                process.kill()

    def _follow(self):
        while not self._closed.wait(0.1):
            living = {process.pid for process in self.living()}
            for pid in sorted(set(psutil.pids()) - self._older - living):
                with suppress(psutil.Error):
                    if (process := psutil.Process(pid)).ppid() in living:
                        self._family.add(process)
                        living.add(pid)
