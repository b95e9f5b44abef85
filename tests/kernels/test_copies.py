import numpy as np
import pytest
from kernel_bench import against_a_guard_page

from ember._copies import add_arrays, address, are_finite, copy_arrays, copy_ranges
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
    copy_ranges([(target, source)], ranges, team)
    for to, start, size in ranges:
        expected[to : to + size] = source[start : start + size]
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("bad", [[0, 1, 8], [1, 0, 8], [-1, 0, 1], [0, 0, -1]])
def test_nothing_is_copied_outside_an_array(bad):
    with pytest.raises(ValueError, match="outside"):
        copy_ranges([(np.zeros(8, np.uint8), np.zeros(8, np.uint8))], np.array([bad]), None)
    with pytest.raises(ValueError, match="size"):
        copy_arrays([(np.zeros(2), np.zeros(3))], None)


def test_addresses():
    view = np.zeros((4, 4))[1:, ::2]
    assert (address(view), address(None)) == (view.ctypes.data, 0)


def test_ranges_count_the_rows_of_each_array(team):
    sources = [np.arange(6 * width, dtype=np.float32).reshape(6, width) for width in (1, 70_000)]
    targets = list(map(np.zeros_like, sources))
    copy_ranges(list(zip(targets, sources, strict=True)), np.array([[0, 4, 2], [2, 0, 4]]), team)
    assert [x.tobytes() for x in targets] == [np.roll(x, 2, axis=0).tobytes() for x in sources]


@pytest.mark.parametrize("seed", range(4))
def test_terms_are_added_in_their_order(team, seed):
    rng, sums = np.random.default_rng(seed), []
    for size in rng.choice([0, 1, 4095, 4096, 4097, 70_001], 6):
        scales = 10 ** rng.uniform(-4, 4, rng.integers(1, 7))
        terms = [against_a_guard_page((x * rng.standard_normal(size)).astype("f4")) for x in scales]
        sums.append((against_a_guard_page(np.full(size, np.nan, "f4")), terms))
    add_arrays(sums, team)
    for target, (first, *others) in sums:
        assert target.tobytes() == sum(others, first).tobytes()


def test_a_sum_needs_terms_of_its_size():
    with pytest.raises(ValueError, match="size"):
        add_arrays([(np.zeros(2, "f4"), [np.zeros(2, "f4"), np.zeros(3, "f4")])], None)
    with pytest.raises(ValueError, match="no terms"):
        add_arrays([(np.zeros(2, "f4"), [])], None)


def test_which_arrays_are_finite(team):
    largest, arrays = np.finfo(np.float32).max, [np.zeros(0, np.float32)]
    for value in (largest, -largest, -1e-45, np.inf, -np.inf, np.nan, -np.nan):
        for place in (0, 20_000, -1):
            arrays.append(np.full(40_003, -2.5, np.float32))
            arrays[-1][place] = value
    assert are_finite(arrays, team) == [bool(np.isfinite(each).all()) for each in arrays]
