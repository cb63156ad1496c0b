"""Worker counts and executors as arguments."""

import math
import os

import pytest

from ckptds import Dataset
from ckptds.parallel import cpus


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000\n", "job/step/cpu.max": "max 100000\n"}, 2),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "300000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 3),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_counts(membership, files, quota, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.cpu_quota(tmp_path / "membership", tmp_path) == quota


@pytest.mark.parametrize(("allowed", "quota", "usable"), [(3, math.inf, 3), (64, 1.5, 2), (64, 0.1, 1)])
def test_autotune_follows_affinity_and_quota(allowed, quota, usable, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(cpus, "cpu_quota", lambda: quota)
    assert cpus.usable_cpus() == usable


def test_bad_arguments_are_refused_at_the_call():
    ds = Dataset.range(3)
    with pytest.raises(ValueError, match="'thread', 'process' or"):
        ds.map(abs, executor="processes")
    with pytest.raises(TypeError, match="Executor"):
        ds.map(abs, executor=4)
    with pytest.raises(ValueError, match="buffer_size"):
        ds.prefetch(-2)
