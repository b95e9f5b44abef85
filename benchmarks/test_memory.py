"""Peak memory of large jobs, at one size and at ten times that, each in a process under a cap.

A job either finishes within the cap or is refused with an EmberError before any work. To add one,
write a function of a size and a folder that returns the work to measure, and list it in CASES.

python test_memory.py JOB SIZE CAP_MB      runs one job, and prints what happened as JSON
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file
from shapes import model_file

import ember
from ember import research
from ember.experiments import Add, Noise, Patch, Zero

DIFFERENCE = research.logit_difference(5, 6)


def tokens(size, seed=0):
    return np.random.default_rng(seed).integers(0, 1000, size).tolist()


def load(shape):
    return ember.load(model_file(shape, "Q8_0"), threads=2)


def feature_sweep(size, folder):
    """An SAE with 65,536 features, of which 40 are active in each row."""
    rng, width = np.random.default_rng(0), 65536
    decoder = rng.standard_normal((width, 64), np.float32)
    biases = {"b_enc": np.zeros(width, np.float32), "b_dec": np.zeros(64, np.float32)}
    tensors = {"W_enc": decoder.T.copy(), "W_dec": decoder} | biases
    save_file(tensors, folder / "sae_weights.safetensors")
    settings = {"hook_name": "blocks.1.hook_resid_pre", "architecture": "topk", "k": 40}
    (folder / "cfg.json").write_text(json.dumps(settings))
    model = load("many-logits").splice(research.SAE.load(folder))
    pair = tokens(size), tokens(size, seed=1)
    return lambda: research.patch_sweep(model, *pair, "features", metric=DIFFERENCE, positions=-1)


def loss_sweep(size, folder):
    """128,000 logits. The first variants change every row, and the others only the last few."""
    model = load("many-logits")
    variants = [Zero("1:heads", heads=0, positions=at) for at in (0, 1, *[-2] * 64)]
    if size > 100:
        variants = variants[:4]  # Each loss takes a second at this size.
    return lambda: research.sweep(model, [tokens(size)], variants, research.loss())


def loss_gradients(size, folder):
    model = load("many-logits")
    return lambda: model.gradients(tokens(size), research.loss(), ["0:before_layer"])


def neuron_gradients(size, folder):
    """32 layers of 14,336 neurons. At 150 tokens, the result has 550 MB."""
    model, sites = load("many-neurons"), ["*:neurons"]
    return lambda: model.gradients_batch([tokens(size)], DIFFERENCE, sites, capture=sites)


def causal_tracing(size, folder):
    """The manual's recipe on GPT-2's sizes. Only the last 12 positions are swept and saved."""
    model, prompt = load("GPT-2-stream"), tokens(size)

    def work():
        clean, noise = model.run(prompt, ["*:after_layer"]), Noise("0:before_layer", 1, positions=1)
        variants = [Patch(at, clean, positions=i) for i in range(size) for at in clean.captures]
        sweep = research.sweep(model, [prompt], variants[-144:], DIFFERENCE, experiment=noise)
        sweep.save(folder / "trace.json")

    return work


def estimates(size, folder, n_pairs=1):
    """The same neurons. At 150 tokens, one capture of them has 275 MB."""
    model = load("many-neurons")
    pairs = ([tokens(size, seed + side) for seed in range(n_pairs)] for side in (0, 100))
    return lambda: research.attribution_patching(model, *pairs, "neurons", metric=DIFFERENCE)


def estimates_of_pairs(size, folder):
    return estimates(150, folder, size)


def circuit(size, folder, n_pairs=None):
    """`size` is in millions of edges. A model with 32 layers of 32 heads has 1.6 million."""
    model = load("many-edges" if size < 10 else "ten-times-the-edges")
    n_pairs = n_pairs or (24 if size < 10 else 4)
    pairs = ([tokens(4, seed + side) for seed in range(n_pairs)] for side in (0, 100))
    return lambda: research.find_circuit(model, *pairs, metric=DIFFERENCE, method="eap")


def circuit_files(size, folder):
    found = circuit(size, folder, n_pairs=1)()
    writers = {"c.json": found.save, "c.csv": found.to_csv, "graph.json": found.save_graph}
    return lambda: [write(folder / name) for name, write in writers.items()]


def sweep_files(size, folder):
    """`size` pairs, with 459,000 neurons each."""
    found = estimates(4, folder, size)()
    return lambda: (found.save(folder / "sweep.json"), found.to_csv(folder / "sweep.csv"))


def lens_file(size, folder):
    """At 100 tokens, the lens has 154 MB."""
    lens = research.logit_lens(load("many-logits"), tokens(size), "all")
    return lambda: lens.save(folder / "lens.json")


def fit_of_prompts(size, folder, steps=10):
    """`size` prompts of 128 tokens, whose streams at the edit have 0.6 MB each."""
    model, prompts = load("SmolLM2-135M"), [tokens(128, seed) for seed in range(size)]
    edit = Add("28:after_layer", np.zeros(model.info.hidden_size))
    return lambda: research.fit(model, prompts, edit, DIFFERENCE, steps, batch_size=4)


def fit_of_steps(size, folder):
    return fit_of_prompts(4, folder, size)


def seeds(size, folder):
    """`size` seeds on 128 tokens, in stacks of 16."""
    model, stack = load("SmolLM2-135M"), np.ones((16, 128, 576), np.float32)

    def work():
        tape = model.linearize(tokens(128))
        for _ in range(size // len(stack)):
            tape.vjp({"29:after_layer": stack}, ["26:after_layer"])

    return work


def long_tape(size, folder):
    model = load("SmolLM2-135M")
    return lambda: model.linearize(tokens(size))


class Case(NamedTuple):
    job: str
    #: In tokens, unless the job says otherwise.
    size: int
    #: The memory that the job may add to the process, in MB.
    cap: int
    fits: bool = True


CASES = [
    Case("feature_sweep", 300, 700),
    Case("feature_sweep", 3000, 4000),
    Case("loss_sweep", 100, 600),
    Case("loss_sweep", 1000, 3500),
    Case("loss_sweep", 1000, 600, fits=False),
    Case("loss_gradients", 100, 400),
    Case("loss_gradients", 1000, 4000),
    Case("loss_gradients", 1000, 600, fits=False),
    Case("neuron_gradients", 150, 800),
    Case("neuron_gradients", 1500, 7000),
    Case("neuron_gradients", 1500, 3000, fits=False),
    Case("causal_tracing", 150, 200),
    Case("causal_tracing", 1500, 600),
    Case("estimates", 150, 1200),
    Case("estimates", 1500, 11000),
    Case("estimates", 1500, 3000, fits=False),
    Case("estimates_of_pairs", 2, 1200),
    Case("estimates_of_pairs", 20, 1400),
    Case("circuit", 2, 600),
    Case("circuit", 16, 1250),
    Case("circuit", 16, 300, fits=False),
    Case("circuit_files", 2, 200),
    Case("circuit_files", 16, 1000),
    Case("sweep_files", 2, 100),
    Case("sweep_files", 20, 400),
    Case("lens_file", 100, 150),
    Case("lens_file", 1000, 150),
    Case("fit_of_prompts", 64, 200),
    Case("fit_of_prompts", 640, 200),
    Case("fit_of_steps", 100, 200),
    Case("fit_of_steps", 1000, 200),
    Case("seeds", 32, 400),
    Case("seeds", 320, 400),
    Case("long_tape", 2000, 1000, fits=False),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[:3])))
def test_memory(report, case):
    command = [sys.executable, __file__, *map(str, case[:3])]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONSAFEPATH": ""}))
    report(
        f"{case.job:19}{case.size:5}, cap {case.cap:5} MB: {found['outcome']:8} "
        f"in {found['seconds']:4.1f} s, peak {found['peak']:5.0f} MB, {found['left']:4.0f} MB left"
    )
    assert found["outcome"] == ("finished" if case.fits else "refused")
    assert case.fits or found["seconds"] < 2


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5625


def measure(work, cap):
    """`peak` is the most memory that the work added, and `left` what stays without its result."""
    limit = int(1e6 * (megabytes("VmData") + cap))
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    before, mapped = megabytes("RssAnon"), megabytes("VmRSS") - megabytes("RssAnon")
    outcome, started = "finished", time.perf_counter()
    try:
        work()
    except ember.EmberError as error:
        if "not enough memory" not in str(error):
            raise
        outcome = "refused"
    seconds, now = time.perf_counter() - started, megabytes("RssAnon")
    mapped = max(mapped, megabytes("VmRSS") - now)  # The model's file is no part of the job.
    peak = max(0, megabytes("VmHWM") - mapped - before)
    return {"outcome": outcome, "seconds": seconds, "peak": peak, "left": now - before}


if __name__ == "__main__":
    job, size, cap = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(globals()[job](int(size), Path(scratch)), int(cap))))
