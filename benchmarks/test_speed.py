"""The peer table. It does what llama-bench does: random ids, no sampling, an empty cache."""

import json
import shlex
import subprocess
import time
from collections import defaultdict
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np
import pytest
from shapes import LARGE_SHAPES, MIXES, MIXTURES, SHAPES, model_file

import ember
from ember.audit.speed import CpuLimits


class Job(NamedTuple):
    n_tokens: int
    decode: bool
    repeats: int  # in each round, for every engine, after a warm-up
    depth: int = 0


JOBS = {
    **{f"prefill{n}": Job(n, False, 12) for n in (2, 4, 8)},
    "prefill16": Job(16, False, 4),
    "prefill52": Job(52, False, 2),
    "prefill512": Job(512, False, 1),
    "decode": Job(32, True, 1),
    "depth2048": Job(32, True, 2, depth=2048),
}
FLOATS = "BF16", "F16", "F32"
CASES = [("Q8_0", shape, job) for shape in SHAPES for job in JOBS]
FOUR_BIT_JOBS = ("prefill2", "prefill4", "prefill8", "prefill52", "decode")
CASES += [("Q4_K_M", shape, job) for shape in SHAPES for job in FOUR_BIT_JOBS]
CASES += [("Q4_K_M", shape, job) for shape in LARGE_SHAPES for job in ("prefill52", "decode")]
CASES += [("IQ4_XS", shape, job) for shape in ("Qwen3-0.6B",) for job in ("prefill52", "decode")]
MAIN_JOBS = ("prefill52", "prefill512", "decode")
CODED = "IQ3_S", "IQ2_XS"
CASES += product(CODED, ("Qwen3-0.6B", "Llama-3.2-1B"), ("prefill4", *MAIN_JOBS))
CASES += [(mix, shape, job) for mix in MIXES for shape in MIXTURES for job in MAIN_JOBS]
FLOAT_JOBS = ("prefill2", "prefill4", "prefill8", "prefill52", "prefill512", "decode")
CASES += product(FLOATS, ("Qwen3-0.6B", "Llama-3.2-1B"), FLOAT_JOBS)


def peer_rate(command, path, threads, job):
    """None if this llama-bench cannot start at a depth."""
    command = shlex.split(command)
    if job.depth:
        if (
            "--n-depth"
            not in subprocess.run([*command, "-h"], capture_output=True, text=True).stdout
        ):
            return None
        command += ["-d", job.depth]
    command += ["-p", job.n_tokens * (not job.decode), "-n", job.n_tokens * job.decode]
    command += [] if "-fa" in command else ["-fa", 1]
    command += ["-m", path, "-t", threads, "-r", job.repeats, "-o", "json"]
    output = subprocess.run(list(map(str, command)), capture_output=True, check=True, text=True)
    [result] = json.loads(output.stdout[output.stdout.index("[\n") :])
    return job.repeats * job.n_tokens * 1e9 / sum(result["samples_ns"])


def own_rate(model, job):
    """A function that times the job once more."""
    ids = (
        np.random.default_rng(0)
        .integers(0, model.info.vocab_size, job.depth + job.n_tokens)
        .tolist()
    )
    calls = [[token] for token in ids[job.depth :]] if job.decode else [ids]
    context = model.context()
    if job.depth:
        context.decode(ids[: job.depth])

    def measure():
        model.run(ids[:16])
        started = time.perf_counter()
        for _ in range(job.repeats):
            context.truncate(job.depth)
            for call in calls:
                logits = context.decode(call)
        assert np.isfinite(logits).all()
        return job.repeats * job.n_tokens / (time.perf_counter() - started)

    return measure


def spread(numerators, denominators):
    ratios = np.divide(numerators, denominators)
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


@pytest.mark.parametrize(("mix", "shape", "name"), CASES)
def test_speed(pytestconfig, report, mix, shape, name):
    commands, threads, rounds = map(pytestconfig.getoption, ("llama_bench", "threads", "rounds"))
    path, job = model_file(shape, mix), JOBS[name]
    models = {"high": ember.load(path, threads)}
    if mix not in FLOATS:
        models["fast"] = ember.load(path, threads, "fast")
        if job.decode and mix not in CODED:
            models["packed"] = ember.load(path, threads, packed=True)
    measures = {precision: own_rate(model, job) for precision, model in models.items()}
    limits = {precision: CpuLimits(model) for precision, model in models.items()}
    rates, best = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for number, command in enumerate(commands, 1):
            if rate := peer_rate(command, path, threads, job):
                rates[f"peer {number}"].append(rate)
        for precision, measure in measures.items():
            rates[precision].append(measure())
        for precision, limit in limits.items() if not job.depth else ():
            best[precision].append(
                limit.bytes_a_second() / limit.bytes_read()
                if job.decode
                else job.n_tokens / limit.least_seconds(job.n_tokens)
            )
    for precision in models:
        line = f"{mix:7}{shape:14}{name:11}{precision:7}{median(rates[precision]):7.1f} tokens/s"
        for other in rates:
            if other not in models:
                line += f" | {other}: {spread(rates[precision], rates[other])}"
        if best:
            kind = "read bandwidth" if job.decode else "multiply-add peak"
            line += f" | {median(np.divide(rates[precision], best[precision])):.0%} of {kind}"
        report(line)
