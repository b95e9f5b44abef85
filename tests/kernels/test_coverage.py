"""Emulated CPUs run only this folder and the pinned runs, so no kernel may be missing from it."""

import pytest
from helpers import LEVELS

from ember.backends.cpu.kernels import load_kernels


@pytest.mark.parametrize("level", LEVELS)
def test_every_kernel_has_run(kernels_run, level):
    table = load_kernels(level).addresses
    assert [name for name, (address, _) in table.items() if address not in kernels_run] == []
