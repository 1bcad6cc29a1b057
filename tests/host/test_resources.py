import pytest

import audiobench
from audiobench.distributed.budget import Seat, rank_budget
from audiobench.host.resources import cgroup_memory, cgroup_quotas, physical_cores


def seat(cpus, limits=()):
    return Seat(0, "host", (0, 0.0), set(cpus), set(limits))


def test_a_version_2_quota_on_a_parent_group(tmp_path):
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("250000 100000\n")
    (tmp_path / "job/task/cpu.max").write_text("max 100000\n")
    assert list(cgroup_quotas("0::/job/task", tmp_path)) == [(tmp_path / "job", 2.5)]


def test_a_version_1_quota(tmp_path):
    for group, quota in (("cpu,cpuacct", -1), ("cpu,cpuacct/job", 400000)):
        (tmp_path / group).mkdir()
        (tmp_path / group / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (tmp_path / group / "cpu.cfs_period_us").write_text("100000\n")
    assert list(cgroup_quotas("5:memory:/job\n4:cpu,cpuacct:/job", tmp_path)) == [(tmp_path / "cpu,cpuacct/job", 4)]


def test_free_memory_under_either_version(tmp_path):
    for folder, limit, used in (("job", "memory.max", "anon"), ("memory/job", "memory.limit_in_bytes", "total_rss")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / limit).write_text("1000\n")
        (tmp_path / folder / "memory.stat").write_text(f"{used} 300\nfile 600\nshmem 50\n")
    (tmp_path / "memory.max").write_text("max\n")
    limits = cgroup_memory("0::/job\n5:memory:/job\n4:cpu:/job", tmp_path)
    assert list(limits) == [
        (tmp_path / "job", 1000, 650),
        (tmp_path / "memory/job", 1000, 650),
    ]


def test_hardware_threads_share_a_physical_core(tmp_path):
    for cpu, siblings in enumerate(("0,2", "1,3", "0,2", "1,3")):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
    assert [physical_cores(cpus, tmp_path) for cpus in ({0, 1, 2, 3}, {0, 2}, {0, 9})] == [2, 1, 2]


@pytest.mark.parametrize(
    ("others", "cores"),
    [([range(8)], 4), ([range(8, 16)], 8), ([range(8), range(8, 16), range(8, 16)], 4), ([range(4)], 6)],
)
def test_a_core_is_divided_among_the_ranks_that_may_use_it(monkeypatch, others, cores):
    monkeypatch.setattr("audiobench.host.resources.affinity", lambda: set(range(8)))
    monkeypatch.setattr("audiobench.host.resources.cgroup_quotas", lambda *where: [])
    assert rank_budget([seat(cpus) for cpus in (range(8), *others)]).cores == cores


@pytest.mark.parametrize(
    ("others_limits", "sharers"),
    [([{"pod"}] * 7, 8), ([{"other pod"}] * 7, 1), ([{"pod"}] + [{"other pod"}] * 6, 2)],
)
def test_a_cgroups_limits_are_divided_only_among_the_ranks_inside_it(monkeypatch, others_limits, sharers):
    monkeypatch.setattr("audiobench.host.resources.affinity", lambda: set(range(128)))
    monkeypatch.setattr("audiobench.host.resources.cpu_quotas", lambda: {"pod": 12.0, "node": 120.0})
    monkeypatch.setattr("audiobench.host.resources.memory_limits", lambda: {"pod": (9000, 8000)})
    budget = rank_budget([seat(range(128), {"node", *limits}) for limits in ({"pod"}, *others_limits)])
    assert (budget.cores, budget.memory_bytes, budget.local_ranks) == (12 / sharers, 8000 / sharers, 8)


def test_ranks_share_the_host(monkeypatch):
    whole = rank_budget()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (rank_budget().cores, rank_budget().physical_cores) == (whole.cores / 4, whole.physical_cores / 4)
    assert rank_budget().memory_bytes < whole.memory_bytes / 2


@pytest.mark.parametrize(("limit_bytes", "is_cold"), [(1000, True), (10**9, False)])
def test_a_corpus_larger_than_the_cgroups_memory_is_read_cold(files, monkeypatch, limit_bytes, is_cold):
    monkeypatch.setattr("audiobench.host.resources.memory_limits", lambda: {"job": (limit_bytes, limit_bytes)})
    monkeypatch.setattr("audiobench.loader.memory.total_memory_bytes", lambda: 2**33)  # the loader itself fits
    assert audiobench.build_loader(f"data.path={files}", "device=cpu").measuring.is_cold == is_cold
