"""Memory and start-up, each in a fresh process. Memory is read from Linux's /proc."""

import subprocess
import sys
from functools import partial
from statistics import median

import pytest
from shapes import MIXES, MIXTURES, SHAPES, model_file

_MEMORY = """
import sys, ember
context = ember.load(sys.argv[1], threads=int(sys.argv[2])).context()
context.decode(range(512))
for token in range(16):
    context.decode([token])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("RssAnon")))
"""
_START = """
import sys, time, ember
started = time.perf_counter()
model = ember.load(sys.argv[1], threads=int(sys.argv[2]))
opened = time.perf_counter()
model.run([2, 300, 301])
print(opened - started, time.perf_counter() - started)
"""


def run_fresh(script, path, pytestconfig):
    command = [sys.executable, "-P", "-c", script, path, str(pytestconfig.getoption("threads"))]
    return [float(word) for word in subprocess.check_output(command).split()]


@pytest.mark.parametrize("shape", SHAPES | MIXTURES)
@pytest.mark.parametrize("mix", MIXES)
def test_private_memory(pytestconfig, report, mix, shape):
    s, path = (SHAPES | MIXTURES)[shape], model_file(shape, mix)
    keys = 12 * 256 + 3 * 512 if shape == "Gemma-4-E2B" else s.layers * s.kv_heads * s.head_dim
    cache = 528 * keys * 2 * 4 / 1e6
    if s.architecture == "qwen35":  # A fourth of the layers, and the states around one step.
        cache = cache / 4 + 2 * 18 * (16 * 128 * 128 + 3 * 6144) * 4 / 1e6
    if s.architecture == "lfm2":  # 6 layers of 16. The convolutions' states are tiny.
        cache *= 6 / 16
    rest = run_fresh(_MEMORY, path, pytestconfig)[0] * 1024 / 1e6 - cache
    report(
        f"{mix:7}{shape:14}528 tokens: {rest:.0f} MB private + {cache:.0f} MB of cache, "
        f"for a file of {path.stat().st_size / 1e6:.0f} MB"
    )
    assert rest < 200


@pytest.mark.parametrize("mix", MIXES)
def test_start_up(benchmark, pytestconfig, report, mix):
    path, times = model_file("Gemma-4-E2B", mix), []
    benchmark.pedantic(
        lambda: times.append(run_fresh(_START, path, pytestconfig)),
        rounds=pytestconfig.getoption("rounds"),
    )
    opened, ran = map(median, zip(*times, strict=True))
    report(f"{mix:7}Gemma-4-E2B   262,144 tokens: open {opened:.2f} s, and run 3 ids {ran:.2f} s")


def test_cold_command(benchmark, report):
    """A new process, with the model converted and in the page cache."""
    command = [
        sys.executable,
        "-Pm",
        "ember",
        "-p",
        "The capital of France is",
        "-n",
        "4",
        "-t",
        "0",
    ]
    run = partial(subprocess.run, command, capture_output=True, check=True)
    benchmark.pedantic(run, rounds=20, warmup_rounds=1)
    seconds = benchmark.stats.stats
    report(
        f"Q8_0   SmolLM2-135M  `ember` to four tokens: {seconds.median:.2f} s "
        f"({seconds.min:.2f} to {seconds.max:.2f})"
    )


_GRADIENT = """
import sys, ember
from ember.research import log_probability
model = ember.load(sys.argv[1], threads=int(sys.argv[2]))

def megabytes(name):
    return next(int(row.split()[1]) for row in open("/proc/self/status") if name in row) / 976.5625

model.run(range(52))
before = megabytes("VmHWM")
model.gradients(range(52), log_probability([5]), ["0:before_layer", "*:heads"])
print(megabytes("VmHWM") - before)
"""


def test_a_gradients_memory(pytestconfig, report):
    [added] = run_fresh(_GRADIENT, model_file("Llama-3.2-1B", "Q8_0"), pytestconfig)
    report(f"Q8_0   Llama-3.2-1B  a gradient of 52 tokens adds {added:.0f} MB to a run's peak")
    assert added < 300
