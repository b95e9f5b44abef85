"""The kernels of a mixture of experts, at every CPU level."""

import ctypes
import mmap
from dataclasses import replace
from itertools import product

import gguf
import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run, tensor
from shapes import random_matrix

from ember.plan.ops.clipped_swiglu import CLIPPED_GATE, CLIPPED_UP
from ember.plan.ops.elementwise import MULTIPLY, SILU, Elementwise
from ember.plan.ops.expert_steps import Combine, Pairs, Stack
from ember.plan.ops.experts import Experts, InputGradient, WeightsGradient
from ember.plan.ops.gain import Gain
from ember.plan.ops.linear import Linear
from ember.plan.ops.routing import Choose, ChooseBySigmoid, ChooseGradient
from ember.plan.values import flat, like

Type = gguf.GGMLQuantizationType
INF, NAN = np.inf, np.nan


def chosen(logits, count, normalized, *bias_and_eps):
    source, kind = feed(logits), ChooseBySigmoid if bias_and_eps else Choose
    choose = kind((source.out,), like(source.out), count, normalized, *bias_and_eps)
    return run([source, choose], range(len(logits))), choose


SIZES = [(1, 1), (7, 3), (37, 37), (130, 8)]


@pytest.fixture(params=list(product(SIZES, ["all", "chosen", "sigmoid"])), ids=str)
def routing(request):
    """Logits, the op's settings, and its formula with the choice held fixed."""
    (n_experts, count), kind = request.param
    rng = np.random.default_rng(count)
    logits = scores = 3 * rng.standard_normal((5, n_experts), np.float32)
    settings, share, eps = (count, kind != "all"), np.exp, 0
    if kind == "sigmoid":
        bias, eps = against_a_guard_page(rng.standard_normal(n_experts, np.float32) / 4), 0.01
        settings, share = (*settings, bias, eps), lambda x: 1 / (1 + np.exp(-x))
        scores = share(logits) + bias
    is_chosen = scores >= np.sort(scores)[:, -count, None]

    def weights(x):
        kept = share(x) * is_chosen
        return kept / ((share(x) if kind == "all" else kept).sum(axis=1, keepdims=True) + eps)

    return logits, settings, weights


def test_the_weights_of_the_chosen_experts(routing):
    logits, settings, weights = routing
    found, choose = chosen(logits, *settings)
    for each in (found, choose.reference(None, logits.astype("f8"))):
        np.testing.assert_allclose(each, weights(logits.astype("f8")), rtol=1e-5)


@pytest.mark.cpu_only
def test_the_gradient_of_the_weights(routing):
    logits, settings, weights = routing
    seed = 3 * np.random.default_rng(0).standard_normal(logits.shape, np.float32)
    x, y, (_, choose) = feed(logits), feed(seed), chosen(logits, *settings)
    op = ChooseGradient((x.out, y.out), like(x.out), choose)
    nudges = 1e-6 * np.eye(logits.shape[1])
    slopes = [(weights(logits + h) - weights(logits - h)) / 2e-6 for h in nudges]
    for found in (run([x, y, op], range(5)), op.reference(None, logits.astype("f8"), seed)):
        np.testing.assert_allclose(found, np.einsum("ire,re->ri", slopes, seed), atol=1e-5)


def test_ties_go_to_the_lower_number_and_a_nan_shows():
    logits = np.array(
        [
            [1, 2, 2, 0, 2],
            [-0.0, -1, 0, -0.0, 0],
            [-INF, -INF, 5, -INF, -INF],
            [3, 2, 1, NAN, 0],
            [-INF] * 5,
        ]
    )
    expected = [[0, 0.5, 0.5, 0, 0], [0.5, 0, 0.5, 0, 0], [0, 0, 1, 0, 0]]
    expected += [[NAN, 0, 0, NAN, 0], [NAN, NAN, 0, 0, 0]]
    found, choose = chosen(logits, 2, True)
    np.testing.assert_array_equal(found, expected)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(choose.reference(None, logits), expected)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([-INF, 50, 60, 70, 55], [0, 0, 0.5, 0.5, 0]),  # The sigmoids are all 1.
        ([-INF, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0]),  # The bias does not undo a ban.
        ([0, 0, 0, 0, 0], [0.5, 0.5, 0, 0, 0]),
        ([-INF, -INF, -INF, 0, -INF], [0, 0, 0, 1, 0]),
        ([0, 1, 2, NAN, 3], [NAN, 0, 0, NAN, 0]),
    ],
)
def test_sigmoids_that_round_alike_go_by_their_logits_and_minus_infinity_bans(logits, expected):
    logits, bias = np.array([logits], float), np.array([2, 0, 0, 0, 0], np.float32)
    found, choose = chosen(logits, 2, True, bias, 1e-20)
    np.testing.assert_array_equal([found[0], choose.reference(None, logits)[0]], [expected] * 2)


def mixture(kind, n_rows, n_experts=5):
    """Ops that feed x and the weights, and the op. Expert 1 has every row, and expert 3 none."""
    rng, block = np.random.default_rng(n_rows), gguf.GGML_QUANT_SIZES[kind][0]
    hidden, width = (45, 19) if block == 1 else (block, max(block, 96))

    def stack(n_out, n_in):
        rows = tensor(random_matrix(rng, kind, n_experts * n_out, n_in, n_in**-0.5), kind)
        bias = against_a_guard_page(rng.standard_normal((n_experts, n_out), np.float32))
        return Stack("test", rows, n_out, n_out, bias)

    weights = rng.standard_normal((n_rows, n_experts)) * (rng.random((n_rows, n_experts)) < 0.4)
    weights[:, 1], weights[:, 3] = 0.7, -0.0
    x, w = feed(rng.standard_normal((n_rows, hidden))), feed(weights)
    stacks = stack(width, hidden), stack(width, hidden), stack(hidden, width)
    return x, w, Experts((x.out, w.out), like(x.out), *stacks, SILU, n_experts - 1)


def fed(op):
    return op.table.dequantize(slice(None)).astype(np.float64)


def dense_mlp(x, op, expert):
    def linear(x, stack):
        return Linear((x.out,), flat(stack.n_rows), stack.matrix(expert), stack.bias[expert])

    gate, up = linear(x, op.gate), linear(x, op.up)
    active = Elementwise((gate.out,), like(gate.out), SILU)
    neurons = Elementwise((active.out, up.out), like(up.out), MULTIPLY)
    return [x, gate, up, active, neurons, linear(neurons, op.down)]


@pytest.mark.parametrize(
    ("kind", "n_rows", "precision"),
    [
        *((Type.Q8_0, n_rows, "high") for n_rows in (1, 2, 14, 139)),
        (Type.Q4_K, 1, "high"),
        (Type.Q6_K, 9, "fast"),
        (Type.MXFP4, 6, "high"),
        (Type.F16, 133, "high"),
    ],
)
def test_the_sum_is_a_chain_over_dense_mlps_in_the_order_of_the_experts(kind, n_rows, precision):
    x, w, op = mixture(kind, n_rows)
    expected = np.zeros((n_rows, x.out.width), np.float32)
    for expert in (0, 1, 2, 4):  # The product is exact in float64, so this is an fma.
        result = run(dense_mlp(x, op, expert), range(n_rows), precision=precision)
        expected = (fed(w)[:, expert, None] * result + expected).astype(np.float32)
    assert_same_bits(run([x, w, op], range(n_rows), precision=precision), expected)


def test_steps_that_come_from_no_op_have_their_scratch_memory():
    """A device's self-test builds such steps. The last 3 of 19 rows are padded in that memory."""
    x, w, op = mixture(Type.F16, 3)
    pairs = Pairs(w.out, slots=4)
    combine = Combine((pairs.times(x.out, op.gate), pairs.table), flat(19))
    matrices = op.gate.rows.dequantize(slice(None)).reshape(5, 19, 45)
    expected = np.einsum("re,eoi,ri->ro", fed(w), matrices, fed(x)) + fed(w) @ op.gate.bias
    np.testing.assert_allclose(run([x, w, *pairs.ops, combine], range(3)), expected, atol=1e-5)


@pytest.mark.cpu_only
def test_an_expert_that_no_row_uses_is_never_read():
    x, w, op = mixture(Type.Q8_0, 20)
    expected, stacks = run([x, w, op], range(20)), {}
    for name in ("gate", "up", "down"):
        stack, row_bytes = getattr(op, name), getattr(op, name).rows.data.shape[1]
        spread = np.zeros((5, mmap.PAGESIZE, row_bytes), np.uint8)  # Whole pages for each.
        spread[:, : stack.n_rows] = stack.rows.data.reshape(5, stack.n_rows, row_bytes)
        rows = tensor(spread.reshape(-1, row_bytes), Type.Q8_0)
        start = ctypes.c_void_p(rows.data[3 * mmap.PAGESIZE].ctypes.data)
        assert ctypes.CDLL(None).mprotect(start, spread[3].nbytes, 0) == 0
        stacks[name] = stack._replace(rows=rows, stride=mmap.PAGESIZE)
    assert_same_bits(run([x, w, replace(op, **stacks)], range(20)), expected)


def test_more_pairs_than_were_reserved_give_nan_and_overrun_nothing():
    x, w, op = mixture(Type.Q8_0, 20)
    assert np.isnan(run([x, w, replace(op, n_used=1)], range(20))).all()


@pytest.mark.cpu_only
@pytest.mark.parametrize(("kind", "n_rows"), [(Type.F32, 125), (Type.Q8_0, 3)])
def test_gradients_are_the_slopes_of_the_reference(kind, n_rows):
    x, w, op = mixture(kind, n_rows)
    rng = np.random.default_rng(0)
    seed = feed(rng.standard_normal((n_rows, x.out.width)))

    def slope(along_x, along_w):
        ahead, behind = (
            op.reference(None, fed(x) + h * along_x, fed(w) + h * along_w) for h in (1e-6, -1e-6)
        )
        return ((ahead - behind) * fed(seed)).sum(axis=1) / 2e-6

    def gradient(kind, source, flag):
        backward = kind((x.out, w.out, seed.out), like(source.out), op, flag)
        return run([x, w, seed, backward], range(n_rows))

    along = rng.standard_normal((n_rows, x.out.width))
    found = (gradient(InputGradient, x, False) * along).sum(axis=1)
    np.testing.assert_allclose(found, slope(along, 0), atol=5e-3)
    of_all = gradient(WeightsGradient, w, True)
    np.testing.assert_allclose(of_all.T, [slope(0, one) for one in np.eye(5)], atol=5e-3)
    assert_same_bits(gradient(WeightsGradient, w, False), np.where(fed(w) != 0, of_all, 0))


def test_gain():
    values = np.random.default_rng(0).standard_normal((4, 37), np.float32)
    source, weight = feed(values), against_a_guard_page(values[0])
    found = run([source, Gain((source.out,), like(source.out), weight)], range(4))
    assert_same_bits(found, values * weight)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("formula", "function", "bias"),
    [
        (CLIPPED_GATE, lambda x: np.minimum(x, 7) / (1 + np.exp(-1.702 * np.minimum(x, 7))), 0),
        (CLIPPED_UP, lambda x: np.clip(x, -7, 7) + 1, 1),
    ],
    ids=["gate", "up"],
)
def test_the_clipped_factors_with_their_slopes_and_ratios(formula, function, bias):
    x, y = feed(np.linspace(-30, 30, 222).reshape(6, 37)), feed(np.arange(222).reshape(6, 37) / 99)
    slope = (function(fed(x) + 1e-6) - function(fed(x) - 1e-6)) / 2e-6
    expected = function(fed(x)), slope * fed(y), (function(fed(x)) - bias) / fed(x) * fed(y)
    for each, wanted in zip((formula, *formula.slopes), expected, strict=True):
        op = Elementwise((x.out, y.out)[: each.n_inputs], like(x.out), each)
        np.testing.assert_allclose(run([x, y, op], range(6)), wanted, rtol=1e-5, atol=1e-6)
