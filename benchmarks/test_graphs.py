"""Attribution graphs of a 15-token prompt in GPT-2, alternating with circuit-tracer.

The transcoders are random, and both tools read the same files. Each run is a new process.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
import pytest
import research_jobs as jobs
from safetensors.numpy import save_file
from test_research import file_of, spread

import ember

HERE = Path(__file__).parent
N_FEATURES, N_ACTIVE = 4096, 32
#: circuit-tracer's fastest on two cores, of the powers of 2 from 4 to 128. Its default is 512.
BATCH_SIZE = 16


def transcoders(folder, is_cross_layer, n_features=N_FEATURES, n_active=N_ACTIVE):
    """Float16, with about `n_active` active features for each token in each layer."""
    run = ember.load(file_of("GPT-2", "F32")).run(jobs.CLEAN[0], ["*:mlp_input"])
    normal = np.random.default_rng(0).standard_normal
    for layer, x in enumerate(run.captures.values()):
        encoder = normal((n_features, 768), np.float32) / np.linalg.norm(x[1:], axis=1).mean()
        bias = -np.quantile(x[1:] @ encoder.T, 1 - n_active / n_features)
        shape = n_features, *([12 - layer] if is_cross_layer else []), 768
        tensors = {"W_enc": encoder, "b_enc": np.full(n_features, bias), "b_dec": np.zeros(768)}
        tensors["W_dec"] = normal(shape, np.float32) * 0.3
        files = {f"layer_{layer}": tensors}
        if is_cross_layer:
            files = {f"W_dec_{layer}": {f"W_dec_{layer}": tensors.pop("W_dec")}}
            files[f"W_enc_{layer}"] = {f"{name}_{layer}": x for name, x in tensors.items()}
        for name, own in files.items():
            save_file(
                {k: x.astype(np.float16) for k, x in own.items()}, folder / f"{name}.safetensors"
            )
    kind = "cross_layer_transcoder" if is_cross_layer else "transcoder_set"
    hooks = "feature_input_hook: mlp.hook_in\nfeature_output_hook: hook_mlp_out"
    (folder / "config.yaml").write_text(f"model_kind: {kind}\n{hooks}\n")
    return folder


def measured(python, *arguments):
    own = [os.environ.get("PYTHONPATH", "")] if python == sys.executable else []
    path = os.pathsep.join(filter(None, [str(HERE), *own]))
    command = map(str, [python, "-P", HERE / "graph_jobs.py", *arguments])
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def summary(runs):
    seconds, whole, own = (
        median(x[k] for x in runs) for k in ("seconds", "megabytes", "own_megabytes")
    )
    nodes, edges, _ = runs[0]["result"]
    return (
        f"{seconds:.1f} s, {whole:.0f} MB ({own:.0f} its own), {nodes:.0f} nodes, {edges:.0f} edges"
    )


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_neurons(pytestconfig, report, kind):
    threads, rounds = map(pytestconfig.getoption, ("threads", "rounds"))
    runs = [
        measured(sys.executable, "ember", file_of("GPT-2", kind), threads) for _ in range(rounds)
    ]
    report(f"neurons {kind}: {summary(runs)}")


@pytest.mark.parametrize("name", ["per-layer", "cross-layer"])
def test_against_circuit_tracer(pytestconfig, report, tmp_path, name):
    python, threads, rounds = map(pytestconfig.getoption, ("tracer_python", "threads", "rounds"))
    tools = {kind: (sys.executable, "ember", file_of("GPT-2", kind)) for kind in ("F32", "Q8_0")}
    tools |= {"circuit-tracer": (python, "tracer", BATCH_SIZE)} if python else {}
    folder, runs = transcoders(tmp_path, name == "cross-layer"), {tool: [] for tool in tools}
    for _ in range(rounds):
        for tool, command in tools.items():
            runs[tool].append(measured(*command, threads, folder))
    for tool, own in runs.items():
        line = f"{name:12}{tool:15}{summary(own)}"
        if python and tool != "circuit-tracer":
            pairs = list(zip(own, runs["circuit-tracer"], strict=True))
            line += f" | speed {spread([b['seconds'] / a['seconds'] for a, b in pairs])}"
            line += f" | memory {spread([a['megabytes'] / b['megabytes'] for a, b in pairs])}"
        report(line)
    if python:
        ours, theirs = (runs[tool][0]["result"][2] for tool in ("F32", "circuit-tracer"))
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("more", ["none", "features", "both"])
@pytest.mark.parametrize("name", ["per-layer", "cross-layer"])
def test_ten_times_the_features(pytestconfig, report, tmp_path, name, more):
    """With as many active ones as before, or with ten times those too."""
    sizes = N_FEATURES * (1 if more == "none" else 10), N_ACTIVE * (10 if more == "both" else 1)
    folder, path = transcoders(tmp_path, name == "cross-layer", *sizes), file_of("GPT-2", "F32")
    run = measured(sys.executable, "ember", path, pytestconfig.getoption("threads"), folder)
    report(f"{name:12}{sizes[0]:,} features, {sizes[1]} active: {summary([run])}")
    for each in folder.iterdir():
        each.unlink()
