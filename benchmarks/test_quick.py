"""Short jobs for compare_commits.py, on the API that every release has."""

import subprocess
import sys

import pytest
from shapes import model_file

import ember


@pytest.mark.parametrize("job", ["prefill", "decode"])
def test_quick(benchmark, pytestconfig, job):
    model = ember.load(model_file("SmolLM2-135M", "Q8_0"), pytestconfig.getoption("threads"))
    calls = [range(52)] if job == "prefill" else [[token] for token in range(8)]

    def work():
        context = model.context()
        return [context.decode(call) for call in calls][-1]

    assert benchmark.pedantic(work, rounds=6, warmup_rounds=1).any()


def test_start_up(benchmark):
    """A new process that loads the model and reads one token."""
    script = "import sys, ember; ember.load(sys.argv[1]).run([1])"
    command = [sys.executable, "-Pc", script, model_file("SmolLM2-135M", "Q8_0")]
    assert benchmark.pedantic(subprocess.call, [command], rounds=3, warmup_rounds=1) == 0
