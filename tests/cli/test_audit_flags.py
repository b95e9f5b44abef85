import hashlib
import json
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import pytest
from helpers import assert_same_bits, rewrite

import ember
from ember.audit import dumps
from ember.experiments import ZeroLayerOutput
from ember.text.sampling import Sampler

SIDECAR = {"model_path", "architecture", "tokenizer_path", "tokenizer_sha256", "model_sha256"}
SIDECAR |= {"model_file_size_bytes", "gguf_metadata", "output_path", "context_limit", "prompt"}
SIDECAR |= {"run_manifest", "logits_shape", "token_audit"}


def read(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3", "gemma3", "gemma4"])
def test_dumps_under_an_experiment(cli, tiny_file, name):
    model, flags = ember.load(tiny_file(name)), ["--dump-logits", "x.npy", "--dump-layers", "x.bin"]
    code, out, _ = cli("-m", model.path, "-p", "é the", "--zero-layer-output", "0:mlp", *flags)
    assert (code, out) == (0, "")
    run = model.run("é the", ["*:after_layer"], experiment=ZeroLayerOutput("0:mlp"))
    layers = np.stack([run[f"{i}:after_layer"][-1] for i in range(model.info.n_layers)])
    assert_same_bits(np.load("x.npy"), run.logits)
    assert_same_bits(np.fromfile("x.bin", np.float32), layers.ravel())
    assert read("x.bin_metadata.json")["layers_shape"] == list(layers.shape)

    sidecar = read("x_metadata.json")
    assert sidecar.keys() >= SIDECAR
    assert sidecar["experiment"]["name"] == read("x.bin_metadata.json")["experiment"]["name"]
    assert (sidecar["experiment"]["layer"], sidecar["experiment"]["stage"]) == (0, "mlp")
    audit = sidecar["token_audit"]
    assert (audit["token_ids"], audit["encode_with_offsets_matches_encode"]) == (run.tokens, True)
    assert audit["offsets"] == [[0, 0]] * name.startswith("gemma") + [[0, 2], [0, 2], [2, 6]]


def test_gguf_metadata_is_whole_and_sorted_and_generation_still_runs(cli, model):
    assert cli("-t", 0, "--dump-gguf-metadata", "keys.json")[1] == cli("-t", 0)[1]
    fields = gguf.GGUFReader(model.path).fields
    expected = {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."}
    assert list(read("keys.json").items()) == sorted(expected.items())


def test_trace_flags(cli, model):
    flags = ["--trace", "ops", "--trace-out", "t.json", "--trace-chrome", "c.json"]
    flags += ["--trace-values", "summary", "--trace-run-metadata", "--record-model-sha256"]
    _, out, err = cli("-t", 0, "-n", 2, *flags)
    assert out == cli("-t", 0, "-n", 2)[1]
    for text in (
        "prefill, ",
        "decode, ",
        "lm_head",
        "cpu: ",
        hashlib.sha256(model.path.read_bytes()).hexdigest(),
    ):
        assert text in err
    assert all("output_fingerprint" in event for event in read("t.json"))
    assert len(read("c.json")["traceEvents"]) == len(read("t.json")) + 1


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_interrupted_run_spoils_no_earlier_file(cli, monkeypatch):
    generating = ["--write-run-manifest", "m", "--trace-out", "t", "--activation-stats", "s"]
    dumping = ["--dump-logits", "x.npy", "--dump-layers", "y", "--write-run-manifest", "m"]
    assert cli(*generating)[0] == cli(*dumping)[0] == 0
    earlier = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(Sampler, "_next_draw", interrupt)
    monkeypatch.setattr(dumps.np, "stack", interrupt)
    assert cli("-p", "other", "-t", 0, *generating)[0] == cli("-p", "other", *dumping)[0] == 130
    assert {path: path.read_bytes() for path in Path().iterdir()} == earlier


def test_bench_decode(cli, model):
    command = [
        "bench-decode",
        "-m",
        model.path,
        "--arch",
        "llama",
        "-n",
        4,
        "-r",
        3,
        "--threads",
        1,
    ]
    code, out, _ = cli(*command, prefix=())
    report = json.loads(out)
    assert (code, report["tokens"], report["warmups"], report["threads"]) == (0, 4, 2, 1)
    assert len(report["samples_ns"]) == 3
    assert report["median_ns"] == median(report["samples_ns"])
    assert report["samples_tokens_per_second"] == [4e9 / ns for ns in report["samples_ns"]]
    assert "context of 3" in cli(*command, "--max-seq-len", 3, prefix=())[2]
    assert "outside the vocabulary" in cli(*command, "--token-id", 999, prefix=())[2]


def test_a_run_that_ends_in_nan_keeps_its_trace_and_statistics(cli, model):
    tensors = {"blk.1.ffn_norm.weight": np.full(96, np.nan, np.float32)}
    broken = rewrite(model.path, Path("m.gguf"), tensors=tensors)
    code, _, err = cli("-m", broken, "--activation-stats", "s", "--trace-out", "t")
    assert (code, len(read("s")["records"]), read("t")[-1]["name"]) == (1, 10, "hook_after_logits")
    assert "first bad site is 1:mlp_input" in err.splitlines()[-1]
    assert "not finite" in cli("-m", broken, "--dump-logits", "x.npy")[2]
