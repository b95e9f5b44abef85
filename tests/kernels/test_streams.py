"""The kernels for several residual streams at every CPU level, against their formulas."""

import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run

from ember.plan.ops.streams import Constant, Outer, StreamDots, WeightedSum
from ember.plan.values import flat

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("n", "width"), [(1, 5), (3, 37)])
def test_products_of_streams(n, width):
    rng = np.random.default_rng(width)
    x, w, v = (rng.standard_normal((2, *shape), "f4") for shape in [(n, width), (n,), (width,)])
    streams, weights, vector = feed(x.reshape(2, -1)), feed(w), feed(v)

    found = run([vector, weights, Outer((vector.out, weights.out), flat(n * width))], [0, 1])
    assert_same_bits(found.reshape(x.shape), w[..., None] * v[:, None])

    expected = np.zeros_like(v)
    for s in range(n):
        expected = (np.float64(x[:, s]) * w[:, s, None] + expected).astype("f4")
    op = WeightedSum((streams.out, weights.out), flat(width))
    assert_same_bits(run([streams, weights, op], [0, 1]), expected)

    fixed = Constant((), flat(width), against_a_guard_page(v[0]))
    for other, values in (vector, v), (fixed, v[[0, 0]]):
        found = run([streams, other, StreamDots((streams.out, other.out), flat(n))], [0, 1])
        np.testing.assert_allclose(found, (np.float64(x) * values[:, None]).sum(2), atol=2e-6)
