"""The backward kernels at every CPU level, against their formulas."""

import math

import gguf
import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run, tensor
from shapes import random_matrix

from ember.formats.tensors import TENSOR_TYPES
from ember.plan.ops.attention import Scores, Softmax, Store
from ember.plan.ops.attention_gradients import (
    CapGradient,
    KeyDots,
    KeyedSum,
    OverKeys,
    OverQueries,
    SoftmaxGradient,
)
from ember.plan.ops.elementwise import EXACT_GELU, GELU, SILU, SOFTCAP, Elementwise
from ember.plan.ops.kept import Keep, Recall, Slot
from ember.plan.ops.linear import Transposed
from ember.plan.ops.norm import Norm, NormGradient
from ember.plan.ops.spread import Spread
from ember.plan.values import KEYS, Axis, Cache, Kept, Value, contents_of, flat, like

pytestmark = pytest.mark.cpu_only

Type = gguf.GGMLQuantizationType


@pytest.mark.parametrize("kind", list(map(Type, TENSOR_TYPES)), ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("n_tokens", "n_rows", "n_blocks"), [(1, 1, 1), (13, 70, 3), (16, 29, 19), (125, 131, 2)]
)
def test_the_transposed_matmul_is_one_chain_down_the_rows(kind, n_tokens, n_rows, n_blocks):
    rng, block = np.random.default_rng(n_tokens), gguf.GGML_QUANT_SIZES[kind][0]
    width = n_blocks * (block if block > 1 else 37)
    data, x = (
        random_matrix(rng, kind, n_rows, width, 1.0),
        rng.standard_normal((n_tokens, n_rows), "f4"),
    )
    weights, expected = gguf.quants.dequantize(data, kind), np.zeros((n_tokens, width), "f4")
    for row in range(n_rows):  # The product is exact in float64, so this is an fma.
        expected = (x[:, row, None].astype("f8") * weights[row] + expected).astype("f4")
    source, matrix = feed(x), tensor(data, kind)
    found = run([source, Transposed((source.out,), flat(width), matrix)], range(n_tokens))
    assert_same_bits(found, expected)


def test_every_float16_is_read_as_it_is():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 1)[::3]
    blocks = np.hstack([halves.view(np.uint8), np.ones((len(halves), 32), np.uint8)])
    source = feed([[1.0]])
    matrix = tensor(blocks.reshape(1, -1), Type.Q8_0)
    found = run([source, Transposed((source.out,), flat(32 * len(halves)), matrix)], [0])
    with np.errstate(invalid="ignore"):  # On Arm, widening a signalling NaN raises a flag.
        np.testing.assert_array_equal(found[0, ::32], halves[:, 0].astype("f4"))


def differences(function, x, step=1e-6):
    return (function(x + step) - function(x - step)) / (2 * step)


@pytest.mark.parametrize(
    "formula", [SILU, GELU, EXACT_GELU, SOFTCAP], ids=lambda formula: formula.name
)
def test_slopes_and_ratios(formula):
    x = np.linspace(-40, 40, 2002, dtype=np.float32).reshape(26, 77)
    gradient = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    function = {
        "silu": lambda v: v / (1 + np.exp(-v)),
        "gelu": lambda v: v / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3))),
        "exact_gelu": lambda v: v / 2 * np.vectorize(math.erfc)(-v / math.sqrt(2)),
        "softcap": lambda v: 5 * np.tanh(v / 5),
    }[formula.name]
    slope = differences(function, exact := x.astype(np.float64))
    ratio = slope if formula is SOFTCAP else function(exact) / exact
    for kernel, expected in zip(formula.slopes, (slope, ratio), strict=True):
        sources = feed(x), feed(gradient)
        op = Elementwise(tuple(each.out for each in sources), flat(77), kernel, 5.0)
        np.testing.assert_allclose(run([*sources, op], range(26)), gradient * expected, atol=1e-5)


@pytest.mark.parametrize(
    ("group", "groups", "centered"), [(5, 3, False), (48, 1, False), (27, 1, True), (100, 1, True)]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_norms_gradient(group, groups, centered, frozen):
    rng = np.random.default_rng(group)
    x, gradient = rng.normal(1, 2, (2, 4, groups, group)).astype(np.float32)
    weight = against_a_guard_page(rng.standard_normal(group, np.float32))

    def scale(v):
        v = v - centered * v.mean(axis=-1, keepdims=True)
        return v, np.sqrt((v**2).mean(axis=-1, keepdims=True) + 0.01)

    def total(v):
        own, size = scale(v)
        return (own / (scale(exact)[1] if frozen else size) * weight * gradient).sum(axis=-1)

    exact = x.astype(np.float64)
    moves = 1e-6 * np.eye(group)
    expected = np.stack([(total(exact + e) - total(exact - e)) / 2e-6 for e in moves], axis=-1)
    sources, width = (feed(x.reshape(4, -1)), feed(gradient.reshape(4, -1))), groups * group
    norm = Norm((), flat(width), group, 0.01, centered, weight, None)
    op = NormGradient(tuple(each.out for each in sources), flat(width), norm, frozen)
    np.testing.assert_allclose(run([*sources, op], range(4)), expected.reshape(4, -1), atol=2e-6)


@pytest.mark.parametrize("seed", range(9))
def test_attentions_gradients(seed):
    rng = np.random.default_rng(seed)
    n, d, window = int(rng.integers(1, 70)), int(rng.integers(1, 40)), int(rng.choice([0, 1, 9]))
    if seed >= 6:  # Heads of whole groups have tiles of their own.
        n, d, window = [(37, 16, 9), (35, 80, 0), (66, 64, 2)][seed - 6]
    kv_heads, sharing = int(rng.integers(1, 3)), int(rng.integers(1, 4))
    q, z = rng.standard_normal((2, n, kv_heads * sharing, d), np.float32)
    k, v = rng.standard_normal((2, n, kv_heads, d), np.float32)
    keys, values = (x.repeat(sharing, axis=1).astype(np.float64) for x in (k, v))
    behind = np.subtract.outer(range(n), range(n))[:, None]
    p = np.exp(0.4 * np.einsum("phd,khd->phk", q, keys)) * (behind >= 0) * (behind < (window or n))
    p /= p.sum(axis=2, keepdims=True)
    of_pattern = np.einsum("phd,khd->phk", z, values)
    of_scores = p * (of_pattern - (p * of_pattern).sum(axis=2, keepdims=True))

    cache, by_key = Cache(kv_heads, d), Value((Axis("head", kv_heads * sharing), KEYS))
    ops = [feed(x.reshape(n, -1)) for x in (q, k, v, z)]
    query, key, value, heads = (op.out for op in ops)
    stored, pattern, dots, scores = contents_of(cache), like(by_key), like(by_key), like(by_key)
    ops += [
        Store((key, value, contents_of(cache)), stored),
        Scores((query, stored), by_key, window, 0.4),
        Softmax((by_key, stored), pattern, window),
        KeyDots((heads, value), dots, cache, window),
        SoftmaxGradient((pattern, dots), scores, cache, window),
    ]
    for last, expected in (
        (
            OverKeys((scores, key), like(query), cache, window, 0.4),
            0.4 * np.einsum("phk,khd->phd", of_scores, keys),
        ),
        (
            OverQueries((scores, query), like(key), cache, window, 0.4),
            0.4 * np.einsum("phk,phd->khd", of_scores, q),
        ),
        (
            OverQueries((pattern, heads), like(value), cache, window),
            np.einsum("phk,phd->khd", p, z),
        ),
    ):
        expected = expected.reshape(n, last.out.width // d, -1, d).sum(axis=2).reshape(n, -1)
        np.testing.assert_allclose(run([*ops, last], range(n)), expected, atol=5e-5)

    slope = np.cosh(0.4 * np.einsum("phd,khd->phk", q, keys) / 1.5) ** -2
    capped = CapGradient((by_key, scores), like(by_key), cache, window, cap=1.5)
    found = run([*ops, capped], range(n)).reshape(slope.shape)
    np.testing.assert_allclose(found, of_scores * slope, atol=5e-5)


def test_spreading_keeps_the_chosen_rows():
    source = feed(x := np.arange(12, dtype=np.float32).reshape(3, 4))
    assert_same_bits(run([source, Spread((source.out,), flat(4))], range(3)), x)


@pytest.mark.parametrize("width", [1, 37])
def test_a_tape_gives_back_what_was_kept_and_sums_it(width):
    """The scores have -inf for unseen keys. Those are not kept, and come back as 0."""
    n, rng = 7, np.random.default_rng(width)
    q, cache = feed(rng.standard_normal((n, 2 * width))), Cache(2, width)
    store = Store((q.out, q.out, contents_of(cache)), contents_of(cache))
    scores = Scores((q.out, store.out), Value((Axis("head", 2), KEYS)), 0)
    slots = {q.out: Slot(0, 0), scores.out: Slot(2 * width, 0)}
    ends = np.cumsum([0, *(2 * width + 2 * (np.arange(n) + 1))])
    kept = Kept(against_a_guard_page(np.zeros(ends[-1], "f4")), ends[:-1])
    keeps = [Keep((x,), flat(0), slot, False) for x, slot in slots.items()]
    expected = run([q, store, scores, *keeps, Spread((q.out,), like(q.out))], range(n), kept=kept)
    recalled = [Recall((), like(x), slot) for x, slot in slots.items()]
    assert_same_bits(run(recalled[:1], range(n), kept=kept), expected)
    doubled = KeyedSum((recalled[1].out,) * 2, like(scores.out))
    seen = np.nan_to_num(run([q, store, scores], range(n)), neginf=0)
    assert_same_bits(run([recalled[1], doubled], range(n), kept=kept), 2 * seen)
