"""Time and memory at ten times the size, against what the job itself needs. For Linux."""

import subprocess
import sys

import growth_jobs
import pytest
from shapes import SHAPES, model_file

S = SHAPES["SmolLM2-135M"]
CACHE = S.layers * S.kv_heads * S.head_dim * 8 / 1e6  # MB a position
# For each job: the usual size, and the MB that each further unit must take.
JOBS = {
    "prompt": (400, CACHE),
    "edited_prompt": (400, CACHE + 4 * (8 * S.hidden + 3 * S.ffn) / 1e6),  # It is one pass.
    "scored_text": (400, 0),
    "run_batch": (40, 16 * S.hidden * 4 / 1e6),
    "complete_batch": (64, 0),
    "activation_stats": (300, CACHE),
    "runs": (1000, 0),
    "loads": (10, 0),
}


def multiply_adds(n_tokens):
    """Of one layer, for one sequence. Attention's are floats, which take twice as long."""
    width = S.heads * S.head_dim
    weights = S.hidden * (2 * width + 2 * S.kv_heads * S.head_dim + 3 * S.ffn)
    return n_tokens * weights + 2 * n_tokens**2 * width


@pytest.mark.parametrize("job", JOBS)
def test_ten_times_the_size(pytestconfig, report, job):
    (size, needed), threads = JOBS[job], pytestconfig.getoption("threads")
    command = [sys.executable, "-P", growth_jobs.__file__, model_file("SmolLM2-135M", "Q8_0")]
    (seconds, megabytes), (more_seconds, more_megabytes) = (
        map(float, subprocess.check_output([*command, str(threads), job, str(n)]).split())
        for n in (size, 10 * size)
    )
    attends = job in ("prompt", "edited_prompt", "activation_stats")
    work = multiply_adds(10 * size) / multiply_adds(size) if attends else 10
    report(
        f"{job:17}{size:5} to {10 * size:5}: {more_seconds / seconds:4.1f}x the time, "
        f"for {work:.1f}x the work; {megabytes:.0f} to {more_megabytes:.0f} MB, "
        f"where {9 * size * needed:.0f} more are needed"
    )
    assert more_seconds / seconds < 2 * work
    assert more_megabytes - megabytes < 1.1 * 9 * size * needed + 16
