import hashlib
import json

import jsonschema
import numpy as np
import pytest
import tiny
from helpers import Probe, rewrite

import ember
from ember.experiments import ZeroLayerOutput
from ember.records.manifest import SCHEMA_PATH

# What scripts written for ember 0.1 read.
ORIGINAL = {
    "source": {"git_commit"},
    "compiler": {"rustc_version_verbose"},
    "runtime": {"rayon_num_threads_env", "rayon_current_num_threads", "cpu_features_detected"},
    "model": {"path", "sha256", "file_size_bytes", "architecture", "gguf_metadata"},
    "tokenizer": {"path", "sha256"},
    "execution": {"max_seq_len", "max_tokens", "temperature", "top_k", "top_p", "experiment"},
}


def sha256(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


@pytest.mark.parametrize("name", ["gpt2", "gemma4"])
def test_a_manifest_holds_the_run(tiny_file, tmp_path, name):
    model, prompt = (
        ember.load(tiny_file(name), threads=2),
        tiny.IDS * 4,
    )  # Two passes unless hooked.
    chain = ember.SamplerChain().temperature(0.7).top_k(9).penalties(8, 1.1)
    zero = Probe(["after_logits"], lambda _, logits: logits.put(list(model.tokenizer.end_ids), -99))
    done = model.complete(prompt, 3, chain, experiment=zero, record=True)
    done.manifest.save(tmp_path / "run.json")
    data = json.loads((tmp_path / "run.json").read_text())

    schema = json.loads(SCHEMA_PATH.read_text())
    jsonschema.validate(data, schema)
    assert data == ember.Manifest.load(tmp_path / "run.json").data == done.manifest.data
    optional = {"projector", "adapters", "saes", "command_argv"}
    assert list(data) == sorted(schema["properties"].keys() - optional)
    assert all(keys <= data[part].keys() for part, keys in ORIGINAL.items())
    assert data["model"]["sha256"] == hashlib.sha256(model.path.read_bytes()).hexdigest()
    assert data["model"]["gguf_metadata"]["tokenizer.ggml.tokens"] == {"length": 307}
    execution = data["execution"]
    assert (execution["seed"], execution["temperature"], execution["top_k"]) == (done.seed, 0.7, 9)
    assert (execution["modified"], execution["experiment"]["intervention_count"]) == (True, 3)
    assert (data["result"]["prompt_token_ids"], data["result"]["generated_token_ids"]) == (
        prompt,
        done.tokens,
    )

    run, start = model.run(prompt + done.tokens, ["*:after_layer"], "all"), 0
    run.logits[:, list(model.tokenizer.end_ids)] = -99
    for step, end in zip(data["result"]["steps"], (280, 281, 282), strict=True):
        assert (step["start_position"], step["input_token_count"]) == (start, end - start)
        assert step["layers_sha256"] == [
            sha256(layer[start:end]) for layer in run.captures.values()
        ]
        assert step["logits_sha256"] == sha256(run.logits[end - 1])
        start = end
    unhooked = model.run(prompt, record=True).manifest.data["result"]["steps"]
    assert unhooked[0]["layers_sha256"] == data["result"]["steps"][0]["layers_sha256"]


def test_an_observer_is_recorded_but_modifies_nothing(model):
    execution = model.run([1], experiment=Probe(["0:key"]), record=True).manifest.data["execution"]
    assert not execution["modified"]
    assert execution["experiment"] == {
        "name": "probe",
        "built_in": False,
        "modifies_execution": False,
        "parameters": {},
        "sites": ["0:key"],
        "intervention_count": 0,
    }


def test_a_layer_is_hashed_before_the_next_layers_hook_edits_it(model):
    erase = Probe(["1:before_layer"], lambda _, values: values.fill(0))
    clean, edited = (
        model.run([1, 2], ["0:after_layer"], experiment=e, record=True) for e in (None, erase)
    )
    first, second = (
        run.manifest.data["result"]["steps"][0]["layers_sha256"] for run in (clean, edited)
    )
    assert first[0] == second[0] == sha256(edited["0:after_layer"])
    assert first[1] != second[1]


def test_every_nan_hashes_alike(model):
    def steps(bits):
        spoil = Probe(["0:after_layer"], lambda _, values: values.view(np.uint32).fill(bits))
        return model.run([1], experiment=spoil, record=True).manifest.data["result"]["steps"]

    assert steps(0x7FC00000) == steps(0xFFC00123) != steps(0)


def test_a_split_file_is_hashed_whole(tiny_file, tmp_path):
    rewrite(tiny_file(), tmp_path / "m.gguf", split_max_tensors=12)
    parts = sorted(tmp_path.iterdir())
    joined = b"".join(part.read_bytes() for part in parts)
    assert ember.load(parts[0]).sha256 == hashlib.sha256(joined).hexdigest()


def test_parameters_that_json_cannot_hold_fail_before_the_run(model):
    probe = Probe(["0:key"])
    probe.parameters = lambda: {"vector": np.ones(3)}
    with pytest.raises(ember.EmberError, match="cannot be recorded"):
        model.run([1], experiment=probe, record=True)
    assert not probe.seen


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d: d.update(schema_version=3), "schema_version is 3.*upgrade"),
        (lambda d: d.pop("result"), "top level: 'result' is a required"),
        (lambda d: (d.pop("result"), d.update(runtime={})), "ember 0.1"),
        (lambda d: d["model"].update(sha256="abc"), "at model.sha256"),
        (lambda d: d["execution"].update(seed="1"), "at execution.seed"),
        (lambda d: d["execution"].update(sampler=[{"step": "__init__"}]), r"sampler\[0\].step"),
        (lambda d: d["execution"]["experiment"].pop("name"), "execution.experiment: 'name'"),
        (
            lambda d: d["result"]["steps"][1].update(layers_sha256=[1]),
            r"steps\[1\].layers_sha256\[0\]",
        ),
    ],
)
def test_a_damaged_manifest_names_the_field(model, tmp_path, damage, cause):
    manifest = model.complete("a", 2, experiment=ZeroLayerOutput("0:mlp"), record=True).manifest
    damage(manifest.data)
    manifest.save(tmp_path / "run.json")
    with pytest.raises(ember.EmberError, match=cause):
        ember.Manifest.load(tmp_path / "run.json")
