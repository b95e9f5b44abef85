"""What recording a manifest adds to decoding. Hashing the model, once, is left out."""

import time
from itertools import product
from statistics import median

import numpy as np
import pytest
from shapes import model_file

import ember


@pytest.mark.parametrize("shape", ["SmolLM2-135M", "Qwen3-0.6B"])
def test_recording(benchmark, pytestconfig, report, shape):
    model = ember.load(model_file(shape, "Q8_0"), threads=pytestconfig.getoption("threads"))
    ratios = []

    def alternate_token_by_token():
        streams = [model.stream([1], 64, record=record) for record in (False, True)]
        seconds = np.zeros((65, 2))
        for step, i in product(range(65), (0, 1)):
            i ^= step % 2
            started = time.perf_counter()
            next(streams[i], None)  # Without a vocabulary, each token is one piece.
            seconds[step, i] = time.perf_counter() - started
        assert streams[1].completion.manifest
        seconds = seconds[1:-1] + seconds[-1] / 63  # The last call builds the manifest.
        ratios.extend(seconds[:, 1] / seconds[:, 0])

    benchmark.pedantic(alternate_token_by_token, rounds=pytestconfig.getoption("rounds"))
    report(f"Q8_0   {shape:14}recording adds {median(ratios) - 1:.1%} to a decode step")
