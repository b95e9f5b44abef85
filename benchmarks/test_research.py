"""Patching, circuits and extraction on real GPT-2, alternating with the PyTorch tools."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
import pytest


def run_job(python, *arguments):
    command = [python, "-P", Path(__file__).with_name("research_jobs.py"), *map(str, arguments)]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    ("job", "peer", "sizes"),
    [
        ("sweep", "transformer_lens", []),
        ("estimate", "transformers", []),
        ("circuit", "transformer_lens", []),
        ("extract", "transformers", [2000]),
    ],
)
def test_job(pytestconfig, report, job, peer, sizes):
    python, threads, rounds = map(pytestconfig.getoption, ("torch_python", "threads", "rounds"))
    runs = {"ember": []} | ({peer: []} if python else {})
    for _ in range(rounds):
        for tool, results in runs.items():
            program = sys.executable if tool == "ember" else python
            results.append(run_job(program, f"{tool}_{job}", threads, *sizes))
    for tool, results in runs.items():
        seconds, megabytes = (median(r[key] for r in results) for key in ("seconds", "megabytes"))
        report(f"{job:9}{tool:18}{seconds:6.1f} s {megabytes:6.0f} MB at most")
    if python:
        ratios = [b["seconds"] / a["seconds"] for a, b in zip(*runs.values(), strict=True)]
        report(f"{job:9}{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        ours, theirs = (np.array(results[0]["result"]) for results in runs.values())
        assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def test_extraction_memory_is_flat(pytestconfig, report):
    """Of the first two layers, which keeps it short."""
    threads = pytestconfig.getoption("threads")
    few, many = (run_job(sys.executable, "ember_extract", threads, n, 2) for n in (2000, 20_000))
    for count, run in (("2,000", few), ("20,000", many)):
        report(f"extract  {count:>6} prompts: {run['seconds']:.0f} s, {run['megabytes']:.0f} MB")
    assert many["megabytes"] < 1.1 * few["megabytes"]
