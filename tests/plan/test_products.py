import math

import numpy as np
import pytest

from ember.plan.products import repeatable_product


@pytest.mark.parametrize("size", [1, 63, 64, 5000])
def test_no_order_of_summation_changes_a_bit_and_the_error_is_tiny(size):
    draw = np.random.RandomState(size)
    a, b = draw.standard_normal((4, size)), draw.standard_normal((size, 3))
    a[0], a[1], b[:, 0] = 0, 1 - draw.random_sample(size) / 99, 1 - draw.random_sample(size) / 99
    a[2] *= 1e-30
    product, order = repeatable_product(a, b), draw.permutation(size)
    assert product.tobytes() == repeatable_product(a[:, order], b[order]).tobytes()
    assert product[3].tobytes() == repeatable_product(a[3:], b).tobytes()
    for row, column in np.ndindex(product.shape):
        # Each term loses less than 2^-38 of the product of the two largest values.
        bound = size * 2.0**-38 * abs(a[row]).max() * abs(b[:, column]).max()
        assert abs(product[row, column] - math.fsum(a[row] * b[:, column])) <= bound
