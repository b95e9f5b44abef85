"""What a manifest, or activation statistics, add to decoding. Hashing the model is left out."""

import time
from itertools import product
from statistics import median

import numpy as np
import pytest
from shapes import model_file

import ember
from ember.experiments import ActivationStats


@pytest.mark.parametrize("shape", ["SmolLM2-135M", "Qwen3-0.6B", "Llama-3.2-1B"])
@pytest.mark.parametrize("listener", ["recording", "activation-stats"])
def test_listening(pytestconfig, report, tmp_path, listener, shape):
    model = ember.load(model_file(shape, "Q8_0"), threads=pytestconfig.getoption("threads"))
    stats = ActivationStats(tmp_path / "stats.json")
    options = {"record": True} if listener == "recording" else {"experiment": stats}
    ratios, endings = [], []
    for _ in range(pytestconfig.getoption("rounds")):
        streams = [model.stream([1], 64), model.stream([1], 64, **options)]
        seconds = np.zeros((65, 2))
        for step, i in product(range(65), (0, 1)):
            i ^= step % 2
            started = time.perf_counter()
            next(streams[i], None)  # Without a vocabulary, each token is one piece.
            seconds[step, i] = time.perf_counter() - started
        assert streams[1].completion.manifest or stats.records
        ratios.extend(seconds[1:-1, 1] / seconds[1:-1, 0])
        endings.append(seconds[-1, 1] / seconds[:, 0].sum())
    report(
        f"Q8_0   {shape:14}{listener} adds {median(ratios) - 1:.1%} to a decode step, "
        f"and {median(endings):.1%} at the end for its result"
    )
