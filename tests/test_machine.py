from audiobench.machine import cgroup_quotas


def test_a_version_2_quota_on_a_parent_group(tmp_path):
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("250000 100000\n")
    (tmp_path / "job/task/cpu.max").write_text("max 100000\n")
    assert list(cgroup_quotas("0::/job/task", tmp_path)) == [2.5]


def test_a_version_1_quota(tmp_path):
    for group, quota in (("cpu,cpuacct", -1), ("cpu,cpuacct/job", 400000)):
        (tmp_path / group).mkdir()
        (tmp_path / group / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (tmp_path / group / "cpu.cfs_period_us").write_text("100000\n")
    assert list(cgroup_quotas("5:memory:/job\n4:cpu,cpuacct:/job", tmp_path)) == [4]
