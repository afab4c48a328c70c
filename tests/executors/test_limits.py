import os

import pytest

from mmprep.executors import base


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
        ({"memory/memory.limit_in_bytes": "8192"}, 64, 8192),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, 64, None),
    ],
)
def test_a_containers_limits_count_under_cgroup_v2_and_v1(files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    unlimited = base.usable_memory()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (base.usable_cores(), base.usable_memory()) == (cores, memory or unlimited)
