"""Matmuls in which each row uses one part of the matrix, against those of the whole matrix."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from helpers import assert_same_bits
from kernel_bench import against_a_guard_page, feed, run, tensor
from shapes import random_matrix

from ember.formats.tensors import TENSOR_TYPES
from ember.plan.ops.embed import Embed
from ember.plan.ops.linear import Linear, Transposed
from ember.plan.ops.own_part import ByOwnPart
from ember.plan.values import Rows, flat

Type = gguf.GGMLQuantizationType
N_PARTS = 3

pytestmark = pytest.mark.cpu_only


@pytest.fixture(params=list(map(Type, TENSOR_TYPES)), ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.fixture(params=[(0, 0, 1), (2, 0, 9), (1, 19, 3)], ids=str)
def parts(request):
    return np.repeat(np.arange(N_PARTS), request.param)


def matrix(kind, n_rows, width):
    rng = np.random.default_rng(n_rows)
    weight = tensor(random_matrix(rng, kind, n_rows, width, 1.0), kind)
    if kind == Type.NVFP4:  # These rows are the second matrix of a stored tensor.
        weight = replace(weight, first_row=n_rows, scaled_by=(np.float32([9, 0.3]), n_rows))
    return weight, against_a_guard_page(rng.standard_normal(n_rows, np.float32))


def both(whole_of, x, wide, parts, width):
    """The results of the op on `x`, and of the whole matmul on `wide`."""
    narrow, source = feed(x), feed(wide)
    narrow = Embed((), narrow.out, narrow.table, "position")
    whole = whole_of((source.out,))
    op = ByOwnPart((narrow.out,), flat(width), whole, N_PARTS)
    found = run([narrow, op], parts, range(len(x)))
    exact = op.reference(Rows(parts, None, None, None), x.astype("f8"))
    np.testing.assert_allclose(found, exact, atol=1e-3 * np.abs(exact).max())
    return found, run([source, whole], range(len(x)))


def among_zeros(x, parts):
    wide = np.zeros((len(x), N_PARTS, x.shape[1]), np.float32)
    wide[range(len(x)), parts] = x
    return wide.reshape(len(x), -1)


def values(parts, width):
    return np.random.default_rng(width).standard_normal((len(parts), width), np.float32)


def test_some_rows_of_the_matrix(kind, parts):
    (weight, bias), x = matrix(kind, N_PARTS * 20, 256), values(parts, 256)
    found, whole = both(lambda x: Linear(x, flat(N_PARTS * 20), weight, bias), x, x, parts, 20)
    assert_same_bits(found, whole.reshape(len(x), N_PARTS, 20)[range(len(x)), parts])


def test_some_rows_backwards(kind, parts):
    (weight, _), x = matrix(kind, N_PARTS * 20, 256), values(parts, 20)
    wide = among_zeros(x, parts)
    assert_same_bits(*both(lambda x: Transposed(x, flat(256), weight), x, wide, parts, 256))


def test_some_columns(kind, parts):
    size = max(16, TENSOR_TYPES[kind].block_values)
    (weight, bias), x = matrix(kind, 48, N_PARTS * size), values(parts, size)
    wide = among_zeros(x, parts)
    assert_same_bits(*both(lambda x: Linear(x, flat(48), weight, bias), x, wide, parts, 48))
