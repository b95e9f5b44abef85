import gguf
import kernel_bench
import numpy as np
import pytest
from helpers import LEVELS, assert_same_bits
from kernel_bench import against_a_guard_page, feed, run, tensor
from shapes import random_matrix

from ember.backends.cpu import packing
from ember.formats.tensors import TENSOR_TYPES
from ember.plan.ops.linear import Linear
from ember.plan.values import flat

Type = gguf.GGMLQuantizationType
EVERY_TYPE = pytest.mark.parametrize(
    "kind", list(map(Type, TENSOR_TYPES)), ids=lambda kind: kind.name
)
EVERY_QUANTIZED_TYPE = pytest.mark.parametrize(
    "kind", [Type(t.id) for t in TENSOR_TYPES.values() if t.quantized], ids=lambda kind: kind.name
)

TOP_LEVEL = {"high": 32512, "fast": 127}
EITHER_PRECISION = pytest.mark.parametrize("precision", TOP_LEVEL)


def matmul(x, weight, bias=None, tokens=None, precision="high"):
    source = feed(x)
    product = Linear((source.out,), flat(weight.shape[0]), weight, bias)
    return run([source, product], range(len(x)) if tokens is None else tokens, precision=precision)


def fma(a, b, c):
    """The product is exact in float64. Rounding the sum twice differs once in 2^29 cases."""
    return (a.astype(np.float64) * b + c).astype(np.float32)


@EITHER_PRECISION
@pytest.mark.parametrize("n_tokens", [*range(1, 14), 131, 139])
def test_q8_0_is_the_documented_formula_to_the_bit(n_tokens, precision):
    rng, top = np.random.default_rng(n_tokens), np.float32(TOP_LEVEL[precision])
    data = random_matrix(rng, Type.Q8_0, 37, 19 * 32, 1.0)
    x = (rng.standard_normal((n_tokens, 19, 32)) * 10 ** rng.uniform(-3, 3, (19, 1))).astype("f4")
    x[:, 0] = [top, *np.arange(31) - 15.5]  # Ties.
    data[0, 36:68], x[:, 1] = 0x80, -1  # The largest product there is.

    largest = np.abs(x).max(axis=2)
    levels = np.rint(x * (top / largest)[..., None]).astype(np.int64)
    blocks = data.reshape(37, 19, 34)
    scales = blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32)
    expected = np.zeros((n_tokens, 37), np.float32)
    for b in range(19):
        dot = levels[:, b] @ blocks[:, b, 2:].view(np.int8).T
        scale = np.outer(largest[:, b] / top, scales[:, b])
        expected = fma(dot.astype(np.float32), scale, expected)
    actual = matmul(x.reshape(n_tokens, -1), tensor(data, Type.Q8_0), precision=precision)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("width", "n_rows", "n_tokens"),
    [(1, 19, 8), (7, 19, 8), (8, 19, 8), (259, 19, 8), (513, 67, 9), (16, 150, 31), (9, 33, 270)],
)
def test_float_weights_are_summed_in_column_order(kind, width, n_rows, n_tokens):
    rng = np.random.default_rng(width)
    data = random_matrix(rng, kind, n_rows, width, 1.0)
    x = rng.standard_normal((n_tokens, width), "f4")
    assert_same_bits(matmul(x, tensor(data, kind)), in_column_order(x, data, kind))


def in_column_order(x, data, kind):
    weights, expected = gguf.quants.dequantize(data, kind), np.zeros((len(x), len(data)), "f4")
    for k in range(x.shape[1]):
        expected = fma(x[:, k, None], weights[:, k], expected)
    return expected


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_every_count_of_tokens_on_float_weights(kind):
    """Four groups of rows are three streams and one of neighbours. A part of a group is left."""
    rng = np.random.default_rng(0)
    data, bias = random_matrix(rng, kind, 69, 48, 1.0), rng.standard_normal(69, "f4")
    x = rng.standard_normal((14, 48), "f4")
    expected = in_column_order(x, data, kind) + bias
    for count in range(1, 15):
        found = matmul(x[:count], tensor(data, kind), against_a_guard_page(bias))
        assert_same_bits(found, expected[:count])


@pytest.mark.parametrize("kind", [Type.BF16, Type.Q8_0, Type.Q4_K], ids=lambda kind: kind.name)
@pytest.mark.parametrize("n_tokens", [17, 49, 140])
def test_tiles_that_are_cut_for_many_threads(kind, n_tokens, monkeypatch):
    """`run` compares the layouts. With 140 tokens, the last 12 are stored as a few are."""
    many = [(threads, packed, False, True) for threads, packed in ((16, False), (64, True))]
    monkeypatch.setattr(kernel_bench, "LAYOUTS", [(1, False, False, False), *many])
    rng = np.random.default_rng(n_tokens)
    data, x = random_matrix(rng, kind, 70, 256, 1.0), rng.standard_normal((n_tokens, 256), "f4")
    exact = x @ gguf.quants.dequantize(data, kind).astype(np.float64).T
    np.testing.assert_allclose(matmul(x, tensor(data, kind)), exact, atol=0.01)


@EVERY_TYPE
@EITHER_PRECISION
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_against_dequantized_weights(kind, seed, precision):
    rng, top = np.random.default_rng(seed), TOP_LEVEL[precision]
    block = gguf.GGML_QUANT_SIZES[kind][0]
    width = block * int(rng.integers(1, 1400 // block))
    n_rows, n_tokens = [1, 16, 33, 70][seed], int(rng.integers(2, 14))
    data = random_matrix(rng, kind, n_rows, width, 1.0)
    # Whole numbers that reach the top level in every block, so that quantizing loses nothing.
    x = rng.integers(-top, top + 1, (n_tokens, width)).astype(np.float32)
    x[:, ::32] = top
    bias = against_a_guard_page(rng.standard_normal(n_rows, np.float32) * 1e4)

    weights = gguf.quants.dequantize(data, kind).astype(np.float64)
    together = matmul(x, tensor(data, kind), bias, precision=precision)
    rounding = 2**-21 * (np.abs(x) @ np.abs(weights).T + np.abs(bias))
    assert (np.abs(together - (x @ weights.T + bias)) <= rounding).all()
    for few in ([1], [1, 0, 1]):
        assert_same_bits(matmul(x, tensor(data, kind), bias, few, precision), together[few])


@EVERY_QUANTIZED_TYPE
@EITHER_PRECISION
def test_every_count_of_tokens_gives_the_bits_of_many(kind, precision):
    """Each count has a tile of its own, in the file and in a packed copy. The rows are 16 blocks,
    which fill a panel, and a few more; there are three whole groups of them, and a part of one."""
    rng, span = np.random.default_rng(1), gguf.GGML_QUANT_SIZES[kind][0]
    width = 512 + -(-96 // span) * span
    data = random_matrix(rng, kind, 53, width, 1.0)
    x, bias = rng.standard_normal((16, width), "f4"), rng.standard_normal(53, "f4")
    many = matmul(x, tensor(data, kind), bias, precision=precision)
    exact = x @ gguf.quants.dequantize(data, kind).astype(np.float64).T + bias
    # A level is off by half a step at most, and the largest magnitude is below 5.
    assert np.abs(many - exact).max() < 5 / TOP_LEVEL[precision] * 2 * width**0.5
    for count in range(1, 16):
        few = matmul(x[:count], tensor(data, kind), bias, precision=precision)
        assert_same_bits(few, many[:count])


@pytest.mark.skipif("avx512" not in LEVELS, reason="only AVX-512 has twin panels")
@pytest.mark.parametrize(  # One for each form of a panel.
    "kind",
    [Type.Q8_0, Type.Q4_0, Type.Q4_K, Type.Q5_0, Type.Q5_K, Type.Q6_K, Type.Q2_K, Type.IQ2_XS],
    ids=lambda kind: kind.name,
)
@EITHER_PRECISION
@pytest.mark.parametrize(
    ("n_rows", "n_tokens"), [(256, 13), (272, 14), (277, 15), (261, 16), (160, 139)]
)
def test_twin_panels_give_the_bits_of_single_ones(kind, precision, n_rows, n_tokens, monkeypatch):
    """There are enough rows for two threads to take twins. The last of them is a whole pair, a
    single group, a group and a part of one, or that part alone. Their tile gets 1 to 4 tokens."""
    single, twins = (1, False, False, False), [(2, packed, False, True) for packed in (False, True)]
    monkeypatch.setattr(kernel_bench, "LEVELS", ["avx512"])
    monkeypatch.setattr(kernel_bench, "LAYOUTS", [single, *twins])
    rng = np.random.default_rng(n_rows)
    width = 512 + max(gguf.GGML_QUANT_SIZES[kind][0], 96)
    data = random_matrix(rng, kind, n_rows, width, 1.0)
    x, bias = rng.standard_normal((n_tokens, width), "f4"), rng.standard_normal(n_rows, "f4")
    actual = matmul(x, tensor(data, kind), against_a_guard_page(bias), precision=precision)
    exact = x @ gguf.quants.dequantize(data, kind).astype(np.float64).T + bias
    assert np.abs(actual - exact).max() < 5 / TOP_LEVEL[precision] * 2 * width**0.5


@EVERY_QUANTIZED_TYPE
@EITHER_PRECISION
def test_no_tile_reads_past_the_last_row(kind, precision):
    """Whole groups of rows are read in place, and a guard page follows them."""
    rng = np.random.default_rng(3)
    weight = tensor(random_matrix(rng, kind, 32, 256, 1.0), kind)
    x = rng.standard_normal((13, 256), "f4")
    many = matmul(x, weight, precision=precision)
    for count in range(1, 13):
        assert_same_bits(matmul(x[:count], weight, precision=precision), many[:count])


@pytest.mark.parametrize(
    "kind",
    [Type(t.id) for t in TENSOR_TYPES.values() if t.quantized and not t.coded],
    ids=lambda kind: kind.name,
)
@pytest.mark.parametrize("n_tokens", [1, 9])
def test_a_packed_copy_of_any_plain_type_is_read(kind, n_tokens, monkeypatch):
    """It is made in pieces here. Zeros in its place must then change the result."""
    rng = np.random.default_rng(2)
    weight = tensor(random_matrix(rng, kind, 80, 256, 1.0), kind)
    x = rng.standard_normal((n_tokens, 256), "f4")
    monkeypatch.setattr(packing, "_ROWS_AT_ONCE", 32)
    matmul(x, weight)
    if (kind, n_tokens) != (Type.Q8_0, 1):  # Most levels read that from the file, in streams.
        monkeypatch.setattr(packing, "_pack", lambda matrix: np.zeros_like(matrix.data))
        with pytest.raises(AssertionError):
            matmul(x, weight)


@EVERY_QUANTIZED_TYPE
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@EITHER_PRECISION
def test_extreme_blocks_do_not_overflow(kind, fill, precision):
    data = np.full((3, gguf.quant_shape_to_byte_shape([256], kind)[0]), fill, np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Type.MXFP4:
        blocks[:, 0] = 126
    elif kind == Type.NVFP4:
        blocks[:, :4] = 0x7E
    elif kind == Type.IQ1_M:
        blocks[:, -1] = blocks[:, -1] & 15 | 0x30
    else:
        last = {Type.Q6_K: -1, Type.Q3_K: -1, Type.Q2_K: slice(-2, None)}
        blocks.view("f2")[:, last.get(kind, slice(2 if kind.name[-1] in "1K" else 1))] = 0.25
    x = np.array([[1], [-1]], np.float32).repeat(256, axis=1)
    expected = x @ gguf.quants.dequantize(data, kind).astype(np.float64).T
    for tokens in ([0, 1], [1], [0, 1] * 5, [0, 1] * 7):
        actual = matmul(x, tensor(data, kind), None, tokens, precision)
        np.testing.assert_allclose(actual, expected[tokens], rtol=1e-6)


@EVERY_TYPE
def test_looking_up_rows_equals_dequantizing(kind):
    width = 768 if gguf.GGML_QUANT_SIZES[kind][0] > 1 else 301
    data = random_matrix(np.random.default_rng(0), kind, 5, width, 1.0)
    rows = run([feed(tensor(data, kind))], [4, 0, 2])
    assert_same_bits(rows, gguf.quants.dequantize(data, kind)[[4, 0, 2]])


def test_every_scale_of_mxfp4_is_read_exactly():
    data = np.full((256, 17), 0x91, np.uint8)  # The nibbles stand for 1 and -1.
    data[:, 0] = range(256)
    expected = np.outer(2.0 ** np.arange(-128, 128), [1] * 16 + [-1] * 16).astype(np.float32)
    weight, x = tensor(data, Type.MXFP4), np.eye(32, dtype=np.float32) * 32512
    assert_same_bits(run([feed(weight)], range(256)), expected)
    for tokens in ([0], range(8, 24)):  # The largest scales overflow.
        assert_same_bits(matmul(x, weight, None, tokens)[:, :240], (x @ expected[:240].T)[tokens])


def test_every_float16_is_read_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    np.testing.assert_array_equal(run([feed(tensor(halves, Type.F16))], range(256)), halves)


@EVERY_TYPE
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@EITHER_PRECISION
def test_a_value_that_is_not_finite_survives_and_spoils_only_its_row(kind, bad, precision):
    rng = np.random.default_rng(0)
    weight = tensor(random_matrix(rng, kind, 9, 256, 1.0), kind)
    x = rng.standard_normal((3, 256), np.float32)
    x[1, 77], x[2] = bad, 0
    result = matmul(x, weight, precision=precision)
    assert np.isfinite(result[0]).all()
    assert not np.isfinite(result[1]).any()
    assert not np.isfinite(matmul(x, weight, None, [1], precision)).any()
    assert not result[2].any()
