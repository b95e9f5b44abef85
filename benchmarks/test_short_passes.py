"""What a few rows cost against one, and what packed weights gain. Alternated pass by pass."""

import time

import numpy as np
import pytest
from shapes import MIXES, model_file

import ember

ROWS = (*range(1, 11), 12, 13, 16, 17, 52)  # Both sides of each change of tile.


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("shape", ["Qwen3-0.6B", "Llama-3.2-1B"])
def test_short_passes(pytestconfig, report, shape, mix):
    path, threads = model_file(shape, mix), pytestconfig.getoption("threads")
    started = time.perf_counter()
    contexts = [ember.load(path, threads, packed=packed).context() for packed in (False, True)]
    report(f"{mix:7}{shape:14}packing takes {time.perf_counter() - started:.1f} s")
    seconds = np.zeros((5 * pytestconfig.getoption("rounds"), len(ROWS), 2))
    for turn, size, side in np.ndindex(seconds.shape):
        context = contexts[side := side ^ turn % 2]
        context.truncate(0)
        started = time.perf_counter()
        context.decode(range(ROWS[size]))
        seconds[turn, size, side] = time.perf_counter() - started
    costs = np.median(seconds[..., 0] / seconds[:, :1, 0], axis=0)
    gains = np.median(seconds[..., 0] / seconds[..., 1], axis=0)
    for n_rows, cost, gain in zip(ROWS, costs, gains, strict=True):
        figures = f"{cost:5.2f}x the time of one; packed, {gain:.2f}x as fast"
        report(f"{mix:7}{shape:14}{n_rows:2} rows: {figures}")
