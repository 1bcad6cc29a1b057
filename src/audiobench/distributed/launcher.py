"""This process's place in a job of several ranks. Every launcher's variables become one `Place` here."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from audiobench.errors import InputError

Launcher = Literal["torchrun", "Lightning", "mpirun", "srun"]  # "torchrun" stands for all that set its variables
Variables = Mapping[str, str]

# A variable that each launcher gives to its ranks, and does not have itself.
RANK_VARIABLES: dict[Launcher, str] = {
    "torchrun": "RANK",
    "Lightning": "LOCAL_RANK",
    "mpirun": "OMPI_COMM_WORLD_RANK",
    "srun": "SLURM_PROCID",
}
LOOPBACK = "127.0.0.1"
# A job that names no port gets one of these, which lie below those that Linux hands out by itself.
FIRST_PORT = 15_000
PORTS = 15_000
STEPS_PER_JOB = 100  # so that the steps of one Slurm job take other ports than those of the next
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None  # None: the launcher does not say
    local_size: int | None = None
    launcher: Launcher | None = None
    in_group: bool = False  # the rank and the world size are those of a process group

    @property
    def ranks_here(self) -> int:
        """The ranks on this host. Where the launcher does not say, a job on several hosts has a rank for each GPU."""
        if self.local_size or os.environ.get("MASTER_ADDR", LOOPBACK) in (LOOPBACK, "localhost", "::1"):
            return self.local_size or self.world_size
        torch = sys.modules.get("torch")
        return min(self.world_size, max(torch.cuda.device_count() if torch else 0, (self.local_rank or 0) + 1))


def find_place() -> Place:
    """Find the launcher's word, with the process group's rank and world size if there is a group."""
    try:
        place = launched_place(os.environ)
    except (ValueError, LookupError) as error:
        raise InputError(f"The launcher's variables, such as RANK or SLURM_PROCID, cannot be read: {error}.") from None
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return place
    if place.world_size not in (1, dist.get_world_size()):  # each task of a launcher has started ranks of its own
        place = Place()
    return replace(place, rank=dist.get_rank(), world_size=dist.get_world_size(), in_group=True)


def launched_place(variables: Variables) -> Place:
    """The innermost launcher wins: srun may start torchrun or mpirun, whose ranks inherit Slurm's variables."""
    outer = _mpi_place(variables) or _slurm_place(variables)
    world_size = _number(variables, "WORLD_SIZE")
    local_rank = _number(variables, "LOCAL_RANK")
    if "RANK" in variables:
        place = Place(
            int(variables["RANK"]), world_size or 1, local_rank, _number(variables, "LOCAL_WORLD_SIZE"), "torchrun"
        )
        if outer and place.local_size is None and outer.world_size == place.world_size:  # a script copied them over
            return replace(outer, rank=place.rank, local_rank=outer.local_rank if local_rank is None else local_rank)
        return place
    if outer:
        return outer
    if world_size and local_rank is not None and not _number(variables, "NODE_RANK"):
        return Place(local_rank, world_size, local_rank, _number(variables, "LOCAL_WORLD_SIZE"), "Lightning")
    if world_size and local_rank is not None:  # Lightning does not say how many ranks the earlier nodes have
        place = Place(0, world_size, local_rank, None, "Lightning")
        return replace(place, rank=min(world_size - 1, int(variables["NODE_RANK"]) * place.ranks_here + local_rank))
    return Place(0, world_size or 1, local_rank, _number(variables, "LOCAL_WORLD_SIZE"))


def meeting_point(variables: Variables = os.environ) -> tuple[str, int]:
    """Give the host and port of the job's store: MASTER_ADDR and MASTER_PORT, or else what the launcher implies."""
    place = launched_place(variables)
    host = variables.get("MASTER_ADDR")
    port = _number(variables, "MASTER_PORT")
    if place.launcher in ("srun", "mpirun") and place.local_size == place.world_size:
        host = host or LOOPBACK
    if place.launcher == "srun":
        host = host or first_node(variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST", ""))
        step = STEPS_PER_JOB * (_number(variables, "SLURM_JOB_ID") or 0) + (_number(variables, "SLURM_STEP_ID") or 0)
        port = port or FIRST_PORT + step % PORTS
    if not (host and port):
        raise InputError(
            f"This is rank {place.rank} of {place.world_size}, but nothing says where the ranks meet.\n"
            "Set MASTER_ADDR to the host of rank 0 and MASTER_PORT to a free port, or use torchrun."
        )
    return host, port


def first_node(node_list: str) -> str:
    """Give the first node of a list in Slurm's notation: `gpu[07-09,12],cpu1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _slurm_place(variables: Variables) -> Place | None:
    """Only srun starts several tasks. A batch script has SLURM_NTASKS too, and so has a shell from `srun --pty`."""
    step = _number(variables, "SLURM_STEP_ID", "SLURM_STEPID")
    in_step = "SLURM_STEP_NUM_TASKS" in variables if step is None else 0 <= step < FIRST_SPECIAL_STEP
    tasks = _number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    if tasks == 1 or not in_step or "SLURM_PTY_PORT" in variables:
        return None
    counts = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE") or str(tasks)
    by_node = [
        int(count) for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(nodes or 1))
    ]
    here = by_node[_number(variables, "SLURM_NODEID") or 0]
    return Place(int(variables["SLURM_PROCID"]), tasks, _number(variables, "SLURM_LOCALID"), here, "srun")


def _mpi_place(variables: Variables) -> Place | None:
    if "OMPI_COMM_WORLD_RANK" not in variables:
        return None
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    rank, size, local_rank, local_size = (int(variables[f"OMPI_COMM_WORLD_{name}"]) for name in names)
    return Place(rank, size, local_rank, local_size, "mpirun") if size > 1 else None


def _number(variables: Variables, *names: str) -> int | None:
    """Find the first of them that is set."""
    return next((int(variables[name]) for name in names if variables.get(name)), None)
