import os
from pathlib import Path

import pytest

import ember
from ember import _cpu
from ember.levels import choose_level
from ember.runtime import cpu


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_level_follows_the_kernels_cpu_flags(monkeypatch):
    monkeypatch.delenv("EMBER_ISA", raising=False)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avx2": {"avx2", "fma", "f16c"},
        "neon": {"asimddp"},
        "portable": set(),
    }
    assert choose_level() == next(level for level in needs if needs[level] <= flags)


def test_a_level_that_the_cpu_lacks_is_an_error(monkeypatch, tiny_file):
    monkeypatch.setattr(_cpu, "supported_levels", lambda: ["portable"])
    monkeypatch.setenv("EMBER_ISA", "avx2")
    with pytest.raises(ember.EmberError, match="EMBER_ISA=avx2 is not available"):
        ember.load(tiny_file())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu.max": "250000 100000"}, 2),
        ({"a/cpu.max": "50000 100000", "a/b/cpu.max": "300000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_default_threads_on_a_made_up_machine(tmp_path, monkeypatch, files, expected):
    """Eight CPUs on four cores, of which this process may use six."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree["proc/self/cgroup"] = "0::/a/b"
    for i in range(8):
        tree[f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list"] = (
            f"{i % 4},{i % 4 + 4}"
        )
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu.default_threads(tmp_path) == expected
