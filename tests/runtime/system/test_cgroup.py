import os
import sys

import pytest

from modelpool.runtime.system.cgroup import cpu_budget, memory_limit, memory_pressure
from support.server import eventually, serving

V1, V2 = "3:cpu,cpuacct:/pod\n4:memory:/pod", "0::/pod/box"


def tree(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        (V2, {"cpu.max": "200000 100000"}, 2),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "9900000 100000"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "-1", "cpu/pod/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_budget_is_the_least_of_affinity_and_quota(tmp_path, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert cpu_budget(tree(tmp_path, membership, files)) == cpus


@pytest.mark.parametrize(
    ("membership", "files", "limit", "pressure"),
    [
        (V2, {"pod/box/memory.max": "max"}, None, 0),
        (
            V2,
            {"pod/memory.max": "1000", "pod/memory.current": "900", "pod/memory.stat": "inactive_file 400"},
            1000,
            0.5,
        ),
        (V1, {"memory/memory.limit_in_bytes": "9223372036854771712"}, None, 0),
        (
            V1,
            {"memory/memory.stat": "hierarchical_memory_limit 1000", "memory/memory.usage_in_bytes": "500"},
            1000,
            0.5,
        ),
        (V1, {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "900"}, 1000, 0.9),
    ],
)
def test_the_memory_limit_and_its_use(tmp_path, membership, files, limit, pressure):
    root = tree(tmp_path, membership, files)
    assert (memory_limit(root), memory_pressure(root)) == (limit, pressure)


def test_a_server_sizes_itself_and_shrinks_near_its_limit(tmp_path):
    tree(tmp_path, V2, {"cpu.max": "100000 100000", "memory.max": "1000000000", "memory.current": "0"})
    script = f"""if True:
        from modelpool.runtime.system import cgroup
        for reader in (cgroup.cpu_budget, cgroup.memory_limit, cgroup.memory_pressure):
            reader.__defaults__ = (cgroup.Path({str(tmp_path)!r}),)
        import modelpool.service.__main__
    """
    with serving("--idle-shrink", 0, command=[sys.executable, "-c", script]) as server:
        assert server.meta("digits")["pool"]["clones"] == 1
        server.outputs("digits", [[0] * 64])
        assert server.metric("modelpool_shrinks_total") == 0
        tree(tmp_path, V2, {"memory.current": "900000000"})
        eventually(lambda: server.metric("modelpool_shrinks_total"))
