import numpy as np
import pytest
from kernel_bench import against_a_guard_page

from ember._copies import address, copy_arrays, copy_ranges
from ember.backends.cpu.kernels import load_kernels
from ember.copies import copies_of, joined


@pytest.fixture(params=[None, 3, 64])
def team(request):
    return request.param and load_kernels("portable").team(request.param, None)


@pytest.mark.parametrize("seed", range(4))
def test_arrays_of_any_sizes(team, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 0, 1, 3, 1024, 8191, 30_000], rng.integers(1, 30))
    arrays = [rng.random((length, 16), np.float32)[:, ::2] for length in lengths]
    assert joined(arrays, team).tobytes() == np.concatenate(arrays).tobytes()
    assert [x.tobytes() for x in copies_of(arrays, team)] == [x.tobytes() for x in arrays]


def test_ranges_and_nothing_between_them(team):
    source = against_a_guard_page(np.random.default_rng(0).integers(1, 256, 900_000, np.uint8))
    target, expected = against_a_guard_page(source * 0), source * 0
    ranges = np.array([[5, 899_990, 10], [20, 3, 0], [100, 7, 700_001], [899_999, 0, 1]])
    copy_ranges(target, source, ranges, team)
    for to, start, size in ranges:
        expected[to : to + size] = source[start : start + size]
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("bad", [[0, 1, 8], [1, 0, 8], [-1, 0, 1], [0, 0, -1]])
def test_nothing_is_copied_outside_an_array(bad):
    with pytest.raises(ValueError, match="outside"):
        copy_ranges(np.zeros(8, np.uint8), np.zeros(8, np.uint8), np.array([bad]), None)
    with pytest.raises(ValueError, match="size"):
        copy_arrays([(np.zeros(2), np.zeros(3))], None)


def test_addresses():
    view = np.zeros((4, 4))[1:, ::2]
    assert (address(view), address(None)) == (view.ctypes.data, 0)
