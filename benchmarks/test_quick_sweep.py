"""The IOI head sweep on real GPT-2 at Q8_0 for compare_commits.py, on the API of 0.4.0."""

import numpy as np
from research_jobs import CLEAN, CORRUPT, GPT2, RIGHT, WRONG

import ember
from ember.cli.main import main
from ember.research import logit_difference, patch_sweep


def test_ioi_heads(benchmark, pytestconfig, tmp_path):
    path = tmp_path / "gpt2.gguf"  # Only the command can name the type in every release.
    assert main(["convert", GPT2, "--type", "q8_0", "-o", str(path)]) == 0
    model = ember.load(path, pytestconfig.getoption("threads"))
    model.run(CLEAN[0])
    arguments, options = (model, CLEAN, CORRUPT), {"metric": logit_difference(RIGHT, WRONG)}
    sweep = benchmark.pedantic(patch_sweep, arguments, options, rounds=1)
    assert np.unravel_index(sweep.recovered.argmin(), (12, 12)) == (10, 7)
