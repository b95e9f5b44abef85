from pathlib import Path

import pytest

import ember
from ember import _cpu
from ember.levels import choose_level


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_level_follows_the_kernels_cpu_flags(monkeypatch):
    monkeypatch.delenv("EMBER_ISA", raising=False)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avxvnni": {"avx2", "fma", "f16c", "avx_vnni"},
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
