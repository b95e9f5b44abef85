"""How the executor hands out tiles."""

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import feed

from ember.levels import choose_level
from ember.plan import ops
from ember.backends.lowering import Request
from ember.backends.cpu import kernels as cpu
from ember.backends.protocol import PassRows
from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.numa import Placement


@pytest.mark.parametrize("threads", [1, 2, 5, 64, 67])
@pytest.mark.parametrize("n_rows", [1, 4, 65, 333])
@pytest.mark.parametrize("fixed_rows", [False, True])
def test_every_tile_runs_once(threads, n_rows, fixed_rows):
    """Rows are doubled in place, in stages of their own, so a tile done twice or never shows."""
    values = np.random.default_rng(0).standard_normal((n_rows, 32), np.float32)
    identity = feed(np.eye(32)).table
    steps = [feed(values)]
    for _ in range(3):
        steps.append(ops.Linear((steps[-1].out,), ops.Value(32), identity, None))
        steps.append(ops.Elementwise((steps[-1].out,), ops.Value(32), "scale", 2.0))
    plan, tokens = ops.Plan(None, tuple(steps), steps[-1].out), np.arange(n_rows, dtype=np.int32)
    kernels = cpu.load_kernels(choose_level())
    session = NativeBackend(plan, kernels, threads, Placement(fixed_rows=fixed_rows)).session()
    rows = PassRows(tokens, tokens, np.zeros_like(tokens), np.ones(n_rows, bool))
    assert_same_bits(session.forward(rows, Request(frozenset(), True, False), None), values * 8)
