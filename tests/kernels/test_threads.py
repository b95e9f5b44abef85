"""How the executor hands out tiles."""

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import feed, output_of

from ember.backends.cpu import kernels as cpu
from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.numa import Placement
from ember.backends.cpu.program import CpuSettings
from ember.levels import choose_level
from ember.plan.ops.elementwise import SCALE, Elementwise
from ember.plan.ops.linear import Linear
from ember.plan.plan import Plan
from ember.plan.values import Rows, flat


@pytest.mark.parametrize("threads", [1, 2, 5, 64, 260])
@pytest.mark.parametrize("n_rows", [1, 4, 65, 333])
@pytest.mark.parametrize("fixed_rows", [False, True])
def test_every_tile_runs_once(threads, n_rows, fixed_rows):
    """Rows are doubled in place, in stages of their own, so a tile done twice or never shows."""
    values = np.random.default_rng(0).standard_normal((n_rows, 32), np.float32)
    identity = feed(np.eye(32)).table
    steps = [feed(values)]
    for _ in range(3):
        steps.append(Linear((steps[-1].out,), flat(32), identity, None))
        steps.append(Elementwise((steps[-1].out,), flat(32), SCALE, 2.0))
    plan, tokens = Plan(None, tuple(steps), steps[-1].out), np.arange(n_rows, dtype=np.int32)
    kernels = cpu.load_kernels(choose_level())
    backend = NativeBackend(plan, CpuSettings(kernels, threads, Placement(fixed_rows=fixed_rows)))
    rows = Rows(tokens, tokens, np.zeros_like(tokens), np.ones(n_rows, bool))
    assert_same_bits(output_of(backend, rows), values * 8)
