"""A batch whose prompts start alike, against one that has as many distinct rows."""

import time
from statistics import median

import numpy as np
import pytest
from shapes import model_file

import ember


def seconds(model, prompts):
    started = time.perf_counter()
    model.run_batch(prompts)
    return time.perf_counter() - started


@pytest.mark.parametrize("shape", ["SmolLM2-135M", "Qwen3-0.6B"])
def test_a_shared_start_costs_its_rows_once(pytestconfig, report, shape):
    model = ember.load(model_file(shape, "Q8_0"), pytestconfig.getoption("threads"))
    ids = np.random.default_rng(0).permutation(10_000)[: 120 + 32 * 8].tolist()
    ends = [ids[first : first + 8] for first in range(120, len(ids), 8)]
    shared, distinct = [ids[:120] + end for end in ends], [ids[:128], *ends[1:]]
    seconds(model, shared)
    rounds = range(pytestconfig.getoption("rounds"))
    ratios = [seconds(model, shared) / seconds(model, distinct) for _ in rounds]
    report(
        f"{shape}: 32 prompts that share 120 of 128 tokens take {median(ratios):.2f} times as long "
        f"as their distinct rows ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    assert median(ratios) < 1.3
