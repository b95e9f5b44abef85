"""A float64 matrix product that has the same bits with every BLAS, CPU and thread count.

BLAS chooses its own order of summation. Here each factor is cut into two parts of whole numbers,
which are so small that every sum of their products is exact, in whatever order it is taken.
"""

import numpy as np

from ember.plan.values import Doubles

_DOUBLE_BITS = 53


def _in_parts(matrix: Doubles, axis: int, bits: int) -> tuple[Doubles, Doubles, Doubles]:
    """`high`, `low` and `unit`, where `matrix` is nearly (high + low / 2^bits) * unit.

    The unit is a power of two, one for each line along `axis`.
    """
    _, exponents = np.frexp(np.abs(matrix).max(axis=axis, keepdims=True, initial=2.0**-900))
    unit = np.ldexp(1.0, exponents - bits)
    scaled = matrix / unit
    high = np.rint(scaled)
    scaled -= high
    scaled *= 2.0**bits
    return high, np.rint(scaled, out=scaled), unit


def repeatable_product(a: Doubles, b: Doubles) -> Doubles:
    """`a @ b`. A term keeps about 40 bits, relative to the largest in its row and column."""
    bits = (_DOUBLE_BITS - len(b).bit_length()) // 2
    with np.errstate(invalid="ignore"):  # An infinity gives NaN.
        a_high, a_low, a_unit = _in_parts(a, 1, bits)
        b_high, b_low, b_unit = _in_parts(b, 0, bits)
        small = (a_high @ b_low + a_low @ b_high) / 2.0**bits
        # Adding 0 turns -0 into 0, since the sign of an exact zero does depend on the order.
        product: Doubles = (a_high @ b_high + small) * a_unit * b_unit + 0.0
    return product
