"""One job at one size, in a process of its own.

python growth_jobs.py MODEL THREADS JOB SIZE      prints its seconds, and the peak memory it added
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import ember
from ember.experiments import ActivationStats, Edits, Scale

PROMPT = list(range(300, 316))


def prompt(model, size):
    model.run([300] * size)


def edited_prompt(model, size):
    model.run([300] * size, experiment=Edits(Scale("*:after_mlp", 0.5)))


def scored_text(model, size):
    model.score([300] * size, window=128)


def run_batch(model, size):
    model.run_batch([PROMPT] * size, capture=["4:after_mlp"], logits="none")


def complete_batch(model, size):
    model.complete_batch([PROMPT[:2]] * size, 4)


def activation_stats(model, size):
    with tempfile.TemporaryDirectory() as folder:
        stats = ActivationStats(Path(folder, "stats.json"))
        assert len(model.complete([300], size, experiment=stats).tokens) == size


def runs(model, size):
    for i in range(size):
        model.run(PROMPT[: 1 + i % 3], capture=[f"{i % 5}:heads"], logits="none")


def loads(model, size):
    for _ in range(size):
        ember.load(model.path).complete(PROMPT, 2)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


if __name__ == "__main__":
    path, threads, job, size = sys.argv[1:]
    model = ember.load(path, int(threads))
    model.run([1])
    before, started = peak_megabytes(), time.perf_counter()
    globals()[job](model, int(size))
    print(time.perf_counter() - started, peak_megabytes() - before)
