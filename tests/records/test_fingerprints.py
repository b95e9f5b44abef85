import numpy as np
import pytest
from helpers import summary


def test_the_fingerprints_of_ember_0_1():
    assert summary(np.array([3, 4], np.float32))["fingerprint"] == 1793966071118510769
    ramp = np.asfortranarray(np.arange(130, dtype=np.float32).reshape(2, 65))
    assert summary(ramp)["fingerprint"] == 14306989276963080217


@pytest.mark.parametrize("size", [1, 15, 16, 17, 100])
def test_norm_and_maximum(size):
    values = np.random.default_rng(size).standard_normal(size, np.float32) * 2**100
    assert summary(values)["l2_norm"] == pytest.approx(np.linalg.norm(values.astype(float)), 1e-14)
    for at in range(size):
        spoiled = np.where(np.arange(size) == at, np.float32("nan"), values)
        assert summary(spoiled)["abs_max"] == np.abs(np.delete(values, at)).max(initial=0)
