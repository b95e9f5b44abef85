"""Research jobs through the library and the command, alternating with the PyTorch tools."""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import pytest
import research_jobs as jobs
from shapes import SHAPES, model_file

import ember

REPOSITORIES = {"GPT-2": jobs.GPT2, "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MODELS = [*REPOSITORIES, "Qwen3-0.6B"]
PEER_TYPES = {"F32": "float32", "Q8_0": "bfloat16"}
#: These peers are TransformerLens's, and run GPT-2 in float32 against either type.
IN_LENS = "head_sweep", "circuit", "composition"
#: These have no peer, or are set against another job of ember's.
ALONE = {"kl_sweep": None, "knockout_sweep": "head_sweep", "knockout_all": "head_ablation"}
ALONE |= {"validation": None}
MANY_THREADS = 16, 64
SHORT = range(6, 19)
# Without this, a thread that waits for work would count as busy.
PASSIVE = {"OMP_WAIT_POLICY": "passive"}


@cache
def gpt2():
    return ember.load(jobs.GPT2, type="q8_0")


def pairs(count):
    """GPT-2's ids, of which only its BOS is too large for the other models."""
    return jobs.pairs(count, lambda text: [min(token, 49151) for token in gpt2().tokenize(text)])


#: For each job, its inputs at a small size and at a large one.
JOBS = {
    "short_run": lambda large: jobs.texts(1, 64 if large else 16),
    "activations": lambda large: jobs.texts(16, 128) if large else jobs.texts(4, 32),
    "perplexity": lambda large: jobs.texts(8, 128) if large else jobs.texts(2, 64),
    "long_prompt": lambda large: jobs.texts(1, 1000 if large else 250),
    "lens": lambda large: jobs.texts(1, 40 if large else 20),
    "hooked_decode": lambda large: jobs.texts(1, 8) | {"n_tokens": 64 if large else 16},
    "rollouts": lambda large: jobs.texts(1, 16) | {"count": 32 if large else 8, "n_tokens": 24},
    "resampling": lambda large: {"count": 100 if large else 10, "n_tokens": 32},
    "many_seeds": lambda large: jobs.texts(1, 64 if large else 15),
    "fit": lambda large: pairs(8 if large else 1),
    "head_sweep": lambda large: pairs(8 if large else 1),
    "knockout_sweep": lambda large: pairs(8 if large else 1),
    "knockout_all": lambda large: pairs(8 if large else 1),
    "kl_sweep": lambda large: pairs(8 if large else 1),
    "attribution": lambda large: pairs(8 if large else 1),
    "circuit": lambda large: pairs(8 if large else 1),
    "validation": lambda large: pairs(8 if large else 1),
    "composition": lambda large: {},
    "extraction": lambda large: jobs.texts(500 if large else 50, SHORT) | {"position": "all"},
}


@cache
def file_of(model, kind):
    if model in SHAPES:
        return model_file(model, kind)
    return ember.load(REPOSITORIES[model], type=kind.lower()).path


def inputs_for(model, name, size):
    """With random weights, a pair's answers are swapped where the corrupt prompt would lead."""
    inputs = JOBS[name](size == "large")
    if name == "resampling":  # Samples agree more after real text, so each model reads its own ids.
        reader = ember.load(file_of(model, "Q8_0")) if model in REPOSITORIES else gpt2()
        inputs |= jobs.sentence_prefixes(reader.tokenize)
    if "clean" in inputs and model != "GPT-2":
        run = ember.load(file_of(model, "Q8_0")).run
        for number, (clean, corrupt, *answers) in enumerate(zip(*inputs.values(), strict=True)):
            change = run(clean).logits[0] - run(corrupt).logits[0]
            inputs["wrong"][number], inputs["right"][number] = sorted(answers, key=change.item)
    return inputs


def name_for_torch(model):
    if model in REPOSITORIES:
        return REPOSITORIES[model]
    shape = SHAPES[model]
    sizes = {"hidden_size": shape.hidden, "intermediate_size": shape.ffn, "vocab_size": shape.vocab}
    sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    sizes |= {"num_hidden_layers": shape.layers, "head_dim": shape.head_dim}
    return json.dumps(sizes | {"model_type": shape.architecture, "tie_word_embeddings": True})


@pytest.fixture(scope="module")
def worker():
    """Gives a function that times a job in a process, which lasts until other ones are needed."""
    running = {}

    def get(python, script, *arguments, **environment):
        command = python, "-P", str(Path(__file__).with_name(script)), *map(str, arguments)
        key = script, *environment
        if key in running and (running[key].args != command or running[key].poll() is not None):
            running.pop(key).communicate()
        if key not in running:
            path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
            running[key] = stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | environment | {"PYTHONPATH": path.rstrip(os.pathsep)},
                )
            )

        def ask(name, inputs, process=running[key], **more):
            request = json.dumps({"name": name, "inputs": inputs} | more)
            print(request, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return ask

    with ExitStack() as stack:
        yield get


def share_on_one_thread(seconds, cpu_seconds, threads):
    return max(0, (threads - cpu_seconds / seconds) / max(1, threads - 1))


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("kind", PEER_TYPES)
@pytest.mark.parametrize("model", MODELS)
def test_library(pytestconfig, report, worker, model, kind, name, size):
    python, threads, rounds = map(pytestconfig.getoption, ("torch_python", "threads", "rounds"))
    inputs = inputs_for(model, name, size)
    own = sys.executable, "ember_jobs.py", file_of(model, kind), threads
    tools = {"ember": worker(*own), "passive": worker(*own, **PASSIVE)}
    dtype = (
        "float32" if name in IN_LENS else pytestconfig.getoption("peer_type") or PEER_TYPES[kind]
    )
    if other := ALONE.get(name):
        tools["other"] = lambda _, inputs: tools["ember"](other, inputs)
    if python and name not in ALONE and (model == "GPT-2" or name not in IN_LENS):
        tools["peer"] = worker(python, "torch_jobs.py", name_for_torch(model), dtype, threads)
    tiles = tools["ember"](name, inputs, tiles_at=MANY_THREADS)
    for tool in tools.keys() - {"ember"} if name not in IN_LENS else ["passive"]:
        tools[tool](name, inputs)  # A warm-up, as counting the tiles was.
    runs = {tool: [] for tool in tools}
    for _ in range(rounds):
        for tool, ask in tools.items():
            runs[tool].append(ask(name, inputs))
    shares = [share_on_one_thread(x["seconds"], x["cpu_seconds"], threads) for x in runs["passive"]]
    line = (
        f"{model:11}{kind:5}{name:15}{size:6}{median(x['seconds'] for x in runs['ember']):7.3f} s"
    )
    line += f" | {median(shares):3.0%} on one thread | {'/'.join(map(str, tiles.values()))} tiles"
    for tool in runs.keys() & {"peer", "other"}:
        each = zip(runs["ember"], runs[tool], strict=True)
        line += f" | {spread([b['seconds'] / a['seconds'] for a, b in each])} of {other or dtype}"
    report(line)
    if (
        "peer" in runs
        and model in REPOSITORIES
        and dtype == "float32"
        and (kind == "F32" or name in IN_LENS)
    ):
        ours, theirs = (np.array(runs[tool][0]["result"]) for tool in ("ember", "peer"))
        assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def command_for(model, name, inputs, folder):
    if name == "fit":
        each = zip(inputs["clean"], inputs["wrong"], strict=True)
        rows = [{"prompt": ids, "right": [answer]} for ids, answer in each]
    elif "clean" in inputs:
        rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
        rows = [{k: row[k] for k in ("clean", "corrupt")} for row in rows] if "kl" in name else rows
    else:
        rows = [{"tokens": ids} for ids in inputs["prompts"]]
    (listed := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokens = [token for ids in inputs.get("prompts", ()) for token in ids]
    prompt, sizes = ["--ids", "-p", json.dumps(tokens)], ",".join(map(str, jobs.SIZES))
    layer = jobs.steered_layer(ember.load(file_of(model, "Q8_0")).info.n_layers)
    steering = ["--learn", f"vector {layer}:after_layer", "--metric", "log-probability"]
    steering += ["--steps", jobs.FIT_STEPS, "--rate", jobs.FIT_RATE]
    return {
        "perplexity": ["score", *prompt, "--summary"],
        "lens": ["lens", *prompt, "--positions", f"0-{len(tokens) - 1}"],
        "head_sweep": ["patch", "--input", listed],
        "kl_sweep": ["patch", "--input", listed, "--metric", "kl"],
        "attribution": ["attribution-patch", "--input", listed, "--rule", "exact", "--verify", 0],
        "circuit": ["circuit", "--input", listed, "--sizes", sizes],
        "fit": ["fit", "--input", listed, *steering],
        "extraction": ["extract", "--samples", listed, "--token-position", "all", "--out"],
    }[name]


COMMANDS = "perplexity", "lens", "head_sweep", "kl_sweep", "attribution", "circuit", "extraction"
COMMANDS += ("fit",)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("model", ["GPT-2", "Qwen3-0.6B"])
def test_command(pytestconfig, report, tmp_path, model, name, size):
    """The jobs that have a command, at Q8_0. The time includes starting Python, and loading."""
    threads, rounds = map(pytestconfig.getoption, ("threads", "rounds"))
    arguments = command_for(model, name, inputs_for(model, name, size), tmp_path)
    times, shares = [], []
    for number in range(rounds):
        out = [tmp_path / f"out{number}"] if arguments[-1] == "--out" else []
        command = [sys.executable, "-Pm", "ember", *arguments, *out]
        command += ["-m", file_of(model, "Q8_0"), "--threads", threads]
        started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run(map(str, command), capture_output=True, env=os.environ | PASSIVE)
        assert done.returncode == 0, done.stderr.decode()
        times.append(time.perf_counter() - started)
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        shares.append(share_on_one_thread(times[-1], used, threads))
    line = f"{model:11}Q8_0 {name:15}{size:6}{median(times):7.3f} s as a command"
    report(f"{line} | {median(shares):3.0%} on one thread")


def test_extraction_memory_is_flat(pytestconfig, report, worker):
    """Of the first two layers' last rows, which keeps it short."""
    peaks = []
    for count in (2000, 20_000):
        own = file_of("GPT-2", "Q8_0"), pytestconfig.getoption("threads"), count
        inputs = jobs.texts(count, SHORT) | {"position": "prompt_final", "depth": 2}
        run = worker(sys.executable, "ember_jobs.py", *own)("extraction", inputs)
        report(f"extract  {count:6,} prompts: {run['seconds']:.0f} s, {run['megabytes']:.0f} MB")
        peaks.append(run["megabytes"])
    assert peaks[1] < 1.1 * peaks[0]
