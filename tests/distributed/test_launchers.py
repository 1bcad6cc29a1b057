"""Slurm's and Open MPI's variables, Lightning's launcher, and loaders that are built before their process group."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.distributed.gloo import connecting_gloo, nccl_interface
from audiobench.distributed.launcher import Place, first_node, launched_place, meeting_point
from audiobench.errors import SetupWarning
from tests.support.helpers import QUICK
from tests.support.jobs import slurm_variables

PROGRAMS = str(Path(__file__).with_name("loader_programs.py"))
STEP = slurm_variables(10, tasks=11, on_nodes="4(x2),3") | {"SLURM_NODEID": "2", "SLURM_LOCALID": "2"}
STEP |= {"SLURM_STEP_NODELIST": "gpu[07-08,12]"}
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
MPI_NUMBERS = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
MPIRUN = {f"OMPI_COMM_WORLD_{name}": number for name, number in MPI_NUMBERS.items()}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, Place()),
        (STEP, Place(10, 11, 2, 3, "srun")),
        (STEP | {"WORLD_SIZE": "11"}, Place(10, 11, 2, 3, "srun")),
        (STEP | {"WORLD_SIZE": "11", "RANK": "10"}, Place(10, 11, 2, 3, "srun")),
        (BATCH_SCRIPT, Place()),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "4294967290"}, Place()),  # salloc's shell
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, Place()),
        (STEP | {"SLURM_PTY_PORT": "4000"}, Place()),
        (STEP | TORCHRUN, Place(5, 8, 1, 4, "torchrun")),
        (STEP | MPIRUN, Place(3, 4, 1, 2, "mpirun")),
        (BATCH_SCRIPT | {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}, Place(1, 2, 1, None, "Lightning")),
    ],
)
def test_each_launchers_variables(variables, place):
    assert launched_place(variables) == place


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=2, max_size=4), st.data())
def test_any_spread_of_slurm_tasks(runs, data):
    by_node = [tasks for tasks, nodes in runs for _ in range(nodes)]
    node = data.draw(st.integers(0, len(by_node) - 1))
    text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in runs)
    variables = slurm_variables(0, sum(by_node), text) | {"SLURM_NODEID": str(node)}
    assert launched_place(variables).local_size == by_node[node]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a-1,b", "a-1"),
        ("n[007,9-11],m[1-2]", "n007"),
        ("r[2-3]-n[04,06].ib", "r2-n04.ib"),
        ("x,n[1,2]", "x"),
    ],
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert first_node(nodes) == first


def test_where_slurms_tasks_meet():
    host, port = meeting_point(STEP)
    assert (host, 1024 < port < 32768) == ("gpu07", True)
    assert meeting_point(STEP | {"SLURM_STEP_ID": "1"})[1] != port
    assert meeting_point(STEP | {"MASTER_ADDR": "head", "MASTER_PORT": "29400"}) == ("head", 29400)
    with pytest.raises(InputError, match="MASTER_ADDR"):
        meeting_point(MPIRUN)


def test_the_command_line_joins_slurms_tasks(jobs, shards):
    words = [*QUICK, f"data.path={shards}", "loader.uneven=exact", "loader.batch_size=2"]
    for command, bound in (("check", False), ("run", True)):
        statuses, outputs = jobs.finish(
            jobs.srun("-m", "audiobench", command, *words, f"output_dir={command}", bound=bound)
        )
        assert (statuses, "".join(outputs).count("Report: ")) == ([0, 0], 1), outputs
    coverage, run = audiobench.load_result("check").coverage, audiobench.load_result("run")
    assert (coverage.unique, coverage.repeated, coverage.missing, len(coverage.ranks)) == (11, 0, 0, 2)
    assert [rank.cores for rank in run.timings.ranks] == [1, 1]  # each is bound to a core, and shares it with none
    assert run.command.startswith("srun -n 2 python -m audiobench ")


@pytest.mark.parametrize("how", ["srun", "bound srun", "lightning", "late_group", "bound late_group", "spawned"])
def test_a_loader_that_is_built_first_gives_disjoint_clips_and_the_right_cores(jobs, files, how):
    name, bound = how.split()[-1], how.startswith("bound")
    if name == "srun":
        started = jobs.srun(PROGRAMS, "no_group", str(files), bound=bound)
    elif name == "late_group":
        started = jobs.torchrun(PROGRAMS, "bound_late_group" if bound else name, str(files))
    else:
        started = [jobs.python(PROGRAMS, name, str(files))]
    statuses, outputs = jobs.finish(started)
    assert not any(statuses), outputs
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert sorted(first["ids"] + second["ids"]) == sorted(file.name for file in files.iterdir())
    assert (first["cores"], second["cores"]) == (1, 1)
    assert ("There is no process group" in outputs[0]) == (name == "srun")


def test_a_loader_with_a_rank_of_its_own_keeps_it_and_says_nothing(files, monkeypatch, recwarn):
    for name, value in slurm_variables(1).items():
        monkeypatch.setenv(name, value)
    words = [f"data.path={files}", "device=cpu", "loader.workers=0", "loader.batch_size=1"]
    assert len(audiobench.build_loader(*words, rank=0, world_size=1)) == 11
    assert not [one for one in recwarn if one.category is SetupWarning]
    with pytest.warns(SetupWarning, match="share of rank 1 of 2, going by srun's variables"):
        assert len(audiobench.build_loader(*words)) == 6


def test_automatic_workers_follow_the_place_at_iteration(files, monkeypatch):
    monkeypatch.setattr("audiobench.host.resources.affinity", lambda: set(range(8)))
    monkeypatch.setattr("audiobench.host.resources.cgroup_quotas", lambda *where: [])
    loader = audiobench.build_loader(f"data.path={files}", "device=cpu")
    assert loader.job.workers == 7
    for name, value in {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(SetupWarning, match="Lightning"):
        len(loader)
    assert loader.job.workers == 3


def test_measure_does_not_wait_for_a_lightning_process_that_has_moved_on(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(SetupWarning, match="measures alone"):
        assert audiobench.measure([1], str, seconds=0.05).summary.world_size == 1


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.slow
def test_the_callback_descends_from_either_packages(package):
    from audiobench.lightning import WatchCallback

    lightning = pytest.importorskip(package)
    assert isinstance(WatchCallback(), lightning.Callback)
    assert WatchCallback in map(type, lightning.Trainer(callbacks=[WatchCallback()], logger=False).callbacks)


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [("", None), ("ib", "ib0"), ("=ib", None), ("=ib1", "ib1"), ("bond,ib1,eth", "ib1"), ("^eth,lo", "ib0"),
     ("^=eth", "eth0"), ("^=eth0", "ib0")],
)  # fmt: skip
def test_nccls_patterns_become_one_name(pattern, chosen):
    assert nccl_interface(pattern, ["eth0", "ib0", "ib1", "lo"]) == chosen


def test_gloo_follows_nccl_only_while_it_connects(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    with connecting_gloo():
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    assert "GLOO_SOCKET_IFNAME" not in os.environ


def test_a_gloo_that_cannot_connect_names_its_variable(jobs, files, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    statuses, outputs = jobs.finish(jobs.srun("-m", "audiobench", *QUICK, f"data.path={files}"))
    assert all(statuses)
    assert "It used nosuch0.\nSet GLOO_SOCKET_IFNAME" in "".join(outputs)
    assert "Traceback" not in "".join(outputs)


def test_ranks_in_different_epochs_are_noticed_and_a_look_is_not(jobs, files):
    statuses, outputs = jobs.finish(jobs.torchrun(PROGRAMS, "out_of_step", str(files)))
    assert statuses == [0], outputs
    after_a_look, after_an_epoch = (
        Path(f"{way}0").read_text() + Path(f"{way}1").read_text() for way in ("next", "list")
    )
    assert ("in epoch" in after_a_look, "in epoch 2" in after_an_epoch) == (False, True)
