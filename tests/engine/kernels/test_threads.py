"""The C kernels' pool of threads, and how large it is."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftwire_engine.kernels.cpu import _native
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.platform import cpu_info


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (
            "2:cpuset:/\n1:cpu,cpuacct:/docker/1",  # A container sees its own cgroup at the top.
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_of_either_version_of_cgroups(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_info.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("quota", "variable", "expected"),
    [(1.5, "", 2), (0.2, "", 1), (math.inf, "", 64), (2, "64", 64)],
)
def test_threads_follow_the_quota_unless_they_are_set(monkeypatch, quota, variable, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(cpu_info, "cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert cpu_info.usable_threads() == expected


def test_more_threads_than_cores_and_several_callers_lose_no_task():
    ops = CpuOps()
    matrix, xs = ops.pack([torch.randn(2048, 256).bfloat16()]), torch.randn(3, 5, 256)
    expected = [ops.linear(x, matrix) for x in xs]

    def agrees(index):
        return all(torch.equal(ops.linear(xs[index], matrix), expected[index]) for _ in range(300))

    _native.set_thread_count(7)
    try:
        with ThreadPoolExecutor(3) as callers:
            assert all(callers.map(agrees, range(3)))
    finally:
        _native.set_thread_count(ops.threads)
