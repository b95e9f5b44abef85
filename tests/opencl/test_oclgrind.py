"""Runs every kernel under Oclgrind, which reports races and accesses out of bounds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Oclgrind divides as the CPU does but does not say so. It is given a GPU's work groups.
_START = """
import sys, numpy as np, ember
from ember.formats.tensors import TENSOR_TYPES
from ember.backends.opencl import device, offload, selftest
from ember.backends.opencl.launches import Launch, at_once
del device._NEEDED["correctly rounded division"]
oclgrind = device.open_device("oclgrind")
oclgrind.is_cpu = False
"""
_PARTS = {
    "few rows of every type": """
for kind in TENSOR_TYPES.values():
    for size in (0,) if kind.coded else (0, 1):
        selftest._compare(oclgrind, "high", selftest._matmul_trial(kind, size))
""",
    # The two sizes of panel have one source, and a type changes only how a block is read.
    "many rows, and experts": """
selftest._try_routing(oclgrind, "high")
for kind in TENSOR_TYPES.values():
    if kind.name in ("F16", "Q8_0"):
        selftest._compare(oclgrind, "high", selftest._matmul_trial(kind, 2))
        selftest._try_experts(oclgrind, kind, "high")
""",
    "rows and attention": 'selftest._try_rows_and_attention(oclgrind, "high")',
    "whole models": """
offload.require_same_bits = lambda *_: None  # The other parts are the self-test.
ember.load(sys.argv[2], n_gpu_layers=1, device="oclgrind").run_batch([range(11), [3]])
context = ember.load(sys.argv[1], precision="fast", n_gpu_layers=1, device="oclgrind").context()
context.decode(range(9))
context.decode(ember.Batch([7, 8], sequences=[0, context.fork()]))
""",
}
_PLANTED = """
cache, pairs = oclgrind.allocate(64, "pages"), oclgrind.allocate(24, "pairs")
oclgrind.write([device.Transfer(np.array([0, 1, 1, 2, 3, 9], np.int32), pairs)])
kernel = oclgrind.kernel("copy_pages", 1, ["pages"], ITEMS=1)
oclgrind.run(at_once([Launch(kernel, (1, 3, 1), [cache.handle, pairs.handle], [1])]))
"""


@pytest.fixture
def findings(tmp_path):
    library = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
    if not library.exists() and not os.environ.get("CI"):
        pytest.skip("Oclgrind is not installed")
    (tmp_path / "oclgrind.icd").write_text(str(library))
    log = tmp_path / "log"
    settings = {"OCL_ICD_VENDORS": str(tmp_path), "OCLGRIND_LOG": str(log)}
    settings |= dict.fromkeys(["OCLGRIND_DATA_RACES", "OCLGRIND_UNIFORM_WRITES"], "1")

    def of(script, *arguments):
        command = [sys.executable, "-Pc", _START + script, *arguments]
        subprocess.run(command, env=os.environ | settings | {"PYOPENCL_NO_CACHE": "1"}, check=True)
        return log.read_text()

    return of


@pytest.mark.oclgrind
@pytest.mark.parametrize("part", _PARTS)
def test_the_kernels_are_clean(findings, tiny_file, part):
    assert findings(_PARTS[part], tiny_file("gemma4"), tiny_file("qwen3", "f16")) == ""


@pytest.mark.oclgrind
def test_a_planted_race_and_a_stray_read_are_found(findings):
    log = findings(_PLANTED)
    assert "data race" in log
    assert "Invalid read" in log
