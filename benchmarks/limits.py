"""Measures this machine's limits with limits.c, and counts what a job asks of them."""

import ctypes
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

from ember.levels import choose_level
from ember.plan import ops
from ember.plan.lowering import Request, Rows, lower

HERE = Path(__file__).parent


@cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-O2",
            "-march=native",
            "-fopenmp",
            "-shared",
            "-fPIC",
            f"-I{HERE.parent / 'ember'}",
        ]
        flags += [f'-DLEVEL_HEADER="simd/{choose_level()}.h"', "-o", f"{folder}/limits.so"]
        subprocess.run(["cc", *flags, HERE / "limits.c"], check=True)
        library = ctypes.CDLL(f"{folder}/limits.so")
    library.multiply_add.restype = ctypes.c_int64
    return library


def bytes_a_second(model, threads):
    """Reading the model's own mapping, up to a gigabyte of it."""
    data, rates = np.frombuffer(model._parts.file.mappings[0].data, np.uint8)[-(1 << 30) :], []
    size, read_all = data.size >> 22 << 22, _library().read_all
    for _ in range(5):
        started = time.perf_counter()
        read_all(ctypes.c_void_p(data.ctypes.data), ctypes.c_int64(size), threads)
        rates.append(size / (time.perf_counter() - started))
    return np.median(rates)


def products_a_second(threads):
    multiply_add, started = _library().multiply_add, time.perf_counter()
    return multiply_add(ctypes.c_int64(100_000_000), threads) / (time.perf_counter() - started)


def matmul_work(model, n_rows):
    """The bytes of weights that a pass reads, and the products that its matmuls take."""
    segments = lower(model._backend.plan, Request(frozenset(), True, True)).segments
    steps = [step for segment in segments for stage in segment.stages for step in stage]
    weights = [(op.weight, rows) for op, rows in steps if isinstance(op, ops.Linear)]
    products = sum(np.prod(w.shape) * (n_rows if rows is Rows.ALL else 1) for w, rows in weights)
    return sum(weight.data.size for weight, _ in weights), products
