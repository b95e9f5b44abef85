"""The kernels for streams and n-grams at every CPU level, against their formulas."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run, tensor

from ember.plan.ops.ngrams import SIGNED_ROOT, EmbedNgrams, Root
from ember.plan.ops.streams import Constant, Outer, StreamDots, WeightedSum
from ember.plan.values import Recurrence, flat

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


def test_the_signed_root_and_its_slope():
    x = np.array([[-9, -1e-7, 0, 1e-7, 0.25, 4]], "f4")
    source, gradient = feed(x), feed(np.full_like(x, 3))
    found = run([source, Root((source.out,), flat(6), SIGNED_ROOT)], [0])
    np.testing.assert_allclose(found, [[-3, -1e-3, 0, 1e-3, 0.5, 2]], 1e-6)
    slope = Root((source.out, gradient.out), flat(6), SIGNED_ROOT.slopes[0])
    np.testing.assert_allclose(run([source, gradient, slope], [0]), [[0.5, 0, 0, 0, 3, 0.75]], 1e-6)


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0])
def test_ngrams_are_hashed_and_end_at_an_eos(kind):
    stored = gguf.quants.quantize(np.random.default_rng(0).standard_normal((60, 32), "f4"), kind)
    eos, multipliers = 9, [2**55 + 1, 3**33, 5**21]
    sizes, firsts = [11, 13, 17, 19], [0, 11, 24, 41]
    hashing = against_a_guard_page(np.array([eos, *multipliers, *sizes, *firsts]))
    op = EmbedNgrams((), flat(128), tensor(stored, kind), hashing, carries=Recurrence(1, 1, 2))
    seen = [(4, 9, 9), (0, 4, 9), (7, 0, 4), (9, 7, 0), (5, 9, 9), (6, 5, 9)]
    rows = []
    for ids in seen:
        a, b, c = (token * factor for token, factor in zip(ids, multipliers, strict=True))
        hashes = a ^ b, a ^ b, a ^ b ^ c, a ^ b ^ c
        rows += [first + each % n for each, n, first in zip(hashes, sizes, firsts, strict=True)]
    found = run([op], [ids[0] for ids in seen], range(len(seen)))
    assert_same_bits(found, gguf.quants.dequantize(stored, kind)[rows].reshape(found.shape))
