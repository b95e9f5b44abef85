"""`fit_lens` on GPT-2, alternating with TransformerLens's fit of the same prompt."""

import sys
from statistics import median

import numpy as np
import pytest
import research_jobs as jobs
from test_research import file_of, gpt2, spread, worker  # noqa: F401 (a fixture)

TEXT = "<|endoftext|>" + jobs.QUESTION + "".join(jobs.SENTENCES) + " ".join(jobs.CLEAN)
#: How far the matrices may be from TransformerLens's, relative to their norm.
TOLERANCES = {"F32": 1e-4, "Q8_0": 0.1}


@pytest.mark.parametrize("n_tokens", [32, 128])
def test_fit_lens(pytestconfig, report, worker, tmp_path, n_tokens):  # noqa: F811
    python, threads, rounds = map(pytestconfig.getoption, ("torch_python", "threads", "rounds"))
    sources = {kind: (sys.executable, "ember", file_of("GPT-2", kind)) for kind in TOLERANCES}
    sources |= {"peer": (python, "peer", jobs.GPT2)} if python else {}
    ids, runs = gpt2().tokenize(TEXT)[:n_tokens], {name: [] for name in sources}
    assert len(ids) == n_tokens
    for _ in range(rounds):
        for name, (interpreter, tool, source) in sources.items():
            ask = worker(interpreter, "lens_jobs.py", source, threads)
            runs[name].append(ask(tool, {"prompts": [ids]}, out=str(tmp_path / f"{name}.npy")))
    for kind in TOLERANCES:
        seconds = median(x["seconds"] for x in runs[kind])
        line = f"fit_lens {kind:5}{n_tokens:4} tokens {seconds:6.1f} s"
        if python:
            for key in ("seconds", "cpu_seconds"):
                each = zip(runs[kind], runs["peer"], strict=True)
                line += f" | {spread([b[key] / a[key] for a, b in each])} by {key}"
            ours, theirs = (np.load(tmp_path / f"{name}.npy") for name in (kind, "peer"))
            errors = np.linalg.norm(ours - theirs, axis=(1, 2)) / np.linalg.norm(
                theirs, axis=(1, 2)
            )
            line += f" | off by {errors.max():.1e}"
        report(line)
        assert not python or errors.max() < TOLERANCES[kind]
