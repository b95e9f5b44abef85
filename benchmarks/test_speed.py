"""Prefill and decode, doing what llama-bench does: random ids, an empty cache, no sampling."""

import json
import subprocess
from statistics import median

import numpy as np
import pytest
from shapes import MIXES, SHAPES, model_file

import ember

REPEATS = 2  # in each round, for both engines, after a warm-up
JOBS = {"prefill16": 16, "prefill52": 52, "prefill512": 512, "decode": 32}


def peer_seconds(program, path, threads, job):
    sizes = ("0", str(JOBS[job])) if job == "decode" else (str(JOBS[job]), "0")
    command = [program, "-m", path, "-t", str(threads), "-p", sizes[0], "-n", sizes[1]]
    command += ["-fa", "1", "-r", str(REPEATS), "-o", "json"]
    [result] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return sum(result["samples_ns"]) / 1e9


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mix", MIXES)
def test_speed(benchmark, pytestconfig, report, mix, shape, job):
    program, threads, rounds = map(pytestconfig.getoption, ("llama_bench", "threads", "rounds"))
    path = model_file(shape, mix)
    model = ember.load(path, threads=threads)
    ids = np.random.default_rng(0).integers(0, model.info.vocab_size, JOBS[job]).tolist()
    calls = [[token] for token in ids] if job == "decode" else [ids]
    peer = []

    def other_engine_then_warm_up():
        if program:
            peer.append(peer_seconds(program, path, threads, job))
        model.context().decode(calls[0][:16])

    def work():
        for _ in range(REPEATS):
            context = model.context()
            for call in calls:
                logits = context.decode(call)
        return logits

    logits = benchmark.pedantic(work, setup=other_engine_then_warm_up, rounds=rounds)
    assert np.isfinite(logits).all()
    own, tokens = benchmark.stats.stats.data, REPEATS * len(ids)
    line = f"{mix:7}{shape:14}{job:11}{tokens / median(own):7.1f} tokens/s"
    if program:
        ratios = [theirs / ours for theirs, ours in zip(peer, own, strict=True)]
        benchmark.extra_info["ratios"] = ratios
        line += f", peer {tokens / median(peer):7.1f}: {median(ratios):.2f}x"
        line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    report(line)
