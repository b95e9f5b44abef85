"""What recording a manifest adds to decoding. Hashing the model, once, is left out."""

import time
from statistics import median

import pytest
from shapes import model_file

import ember


@pytest.mark.parametrize("shape", ["SmolLM2-135M", "Qwen3-0.6B"])
def test_recording(benchmark, pytestconfig, report, shape):
    model = ember.load(model_file(shape, "Q8_0"), threads=pytestconfig.getoption("threads"))
    ratios = []

    def alternate_token_by_token():
        streams = [model.stream([1], 65, record=record) for record in (False, True)]
        for step in range(65):
            seconds = {}
            for i in (step % 2, 1 - step % 2):
                started = time.perf_counter()
                next(streams[i])  # Without a vocabulary, each token is one piece.
                seconds[i] = time.perf_counter() - started
            ratios.append(seconds[1] / seconds[0])

    benchmark.pedantic(alternate_token_by_token, rounds=pytestconfig.getoption("rounds"))
    report(f"Q8_0   {shape:14}recording adds {median(ratios) - 1:.1%} to a decode step")
