"""With too many threads, beside a busy process, and when interrupted."""

import signal
import subprocess
import sys
import time
from statistics import median

import numpy as np
import pytest
from shapes import model_file

import ember
from ember.experiments import ZeroLayerOutput

_JOB = """
import sys, time, ember
context = ember.load(sys.argv[1], int(sys.argv[2])).context()
context.decode(range(52))
for calls in ([range(52)] * 4, [[1]] * 32):
    started = time.perf_counter()
    for call in calls:
        context.truncate(0)
        context.decode(call)
    print(time.perf_counter() - started)
"""


def seconds(threads):
    command = [sys.executable, "-Pc", _JOB, model_file("SmolLM2-135M", "Q8_0"), str(threads)]
    return np.array(subprocess.check_output(command).split(), float)


def seconds_beside_a_busy_process(threads):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return seconds(threads)
        finally:
            neighbour.kill()


CASES = {
    "four threads a core": lambda threads: seconds(4 * threads),
    "one busy neighbour": seconds_beside_a_busy_process,
}


@pytest.mark.parametrize("case", CASES)
def test_too_few_cores(pytestconfig, report, case):
    threads, rounds = map(pytestconfig.getoption, ("threads", "rounds"))
    ratios = [CASES[case](threads) / seconds(threads) for _ in range(rounds)]
    prefill, decode = np.median(ratios, axis=0)
    report(
        f"Q8_0   SmolLM2-135M  {case}: {prefill:.2f}x the time in prefill, {decode:.2f}x in decode"
    )


@pytest.mark.parametrize("experiment", [None, ZeroLayerOutput("15:layer")], ids=["plain", "hooked"])
def test_ctrl_c(pytestconfig, report, experiment):
    model = ember.load(model_file("Llama-3.2-1B", "Q8_0"), pytestconfig.getoption("threads"))
    before, waits = signal.signal(signal.SIGALRM, signal.default_int_handler), []
    for delay in np.linspace(0.5, 1.5, 2 * pytestconfig.getoption("rounds")):
        sent = time.perf_counter() + delay
        signal.setitimer(signal.ITIMER_REAL, delay)
        with pytest.raises(KeyboardInterrupt):
            model.run([1] * 8000, experiment=experiment)
        waits.append(time.perf_counter() - sent)
    signal.signal(signal.SIGALRM, before)
    kind = "one pass" if experiment else "a prefill"
    report(
        f"Q8_0   Llama-3.2-1B  Ctrl-C ends {kind} of 8,000 tokens in {median(waits):.2f} s, "
        f"{max(waits):.2f} at most"
    )
    assert max(waits) < 1
