import json
import shutil
from pathlib import Path

import gguf
import pytest
import tiny
from helpers import LEVELS, Probe, rewrite

import ember
from ember.experiments import ZeroLayerOutput
from ember.research import replay

RUN = ["-p", "in the rain", "-n", 6, "--top-k", 50, "--top-p", 0.9, "--seed", 3]


@pytest.fixture
def recorded(cli):
    """A sampled run with an intervention, on two threads at the best level, in run.json."""
    flags = [
        "--zero-layer-output",
        "0:attention",
        "--threads",
        2,
        "--write-run-manifest",
        "run.json",
    ]
    assert cli(*RUN, *flags)[0] == 0
    return ember.Manifest.load("run.json")


def test_replay_on_one_thread_at_the_portable_level(cli, recorded, monkeypatch):
    assert recorded.data["runtime"]["cpu_level"] == LEVELS[-1]
    assert recorded.data["execution"]["experiment"]["intervention_count"] == 6
    monkeypatch.setenv("EMBER_ISA", "portable")
    outcome = cli("replay", "run.json", "--threads", 1, prefix=())
    assert outcome == (0, "identical: every hash of 6 step(s) agrees\n", "")


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-t", 0],
        ["-n", 0],
        ["--activation-stats", "stats.json"],
        ["--dump-logits", "x.npy"],
        ["--backend", "reference"],
    ],
    ids=str,
)
def test_every_kind_of_run_replays_and_writes_nothing(cli, flags):
    assert cli("--write-run-manifest", "run.json", *flags)[0] == 0
    Path("stats.json").unlink(missing_ok=True)
    assert replay("run.json").causes == []
    assert not Path("stats.json").exists()


def test_library_runs_replay(model):
    chain = (
        ember.SamplerChain(5)
        .penalties(9, 1.2, 0.1, 0.1)
        .logit_bias({3: 1, 4: float("-inf")})
        .min_p(0.01, 2)
        .temperature(1.5)
    )
    stop = model.complete("a", 30, chain).text[9]
    done = model.complete("a", 30, chain, stop, record=True)
    assert done.stop_reason == "stop_string"
    runs = [model.run(tiny.IDS, logits=logits, record=True) for logits in ("last", "all", "none")]
    assert all(replay(each.manifest, model) for each in (done, *runs))


def flip_a_bit(source, tensor, byte):
    data = bytearray(source.read_bytes())
    [start] = (t.data_offset for t in gguf.GGUFReader(source).tensors if t.name == tensor)
    data[start + byte] ^= 1
    Path("flipped.gguf").write_bytes(data)


def test_one_flipped_bit_in_the_model_is_located(cli, recorded, model):
    flip_a_bit(model.path, "blk.1.ffn_up.weight", 5)
    code, out, err = cli("replay", "run.json", "--model", "flipped.gguf", prefix=())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "another model file" in err
    assert "tensor blk.1.ffn_up.weight" in err
    assert "step 0 (prefill), at layer 1" in err


def test_a_flipped_bit_that_the_run_never_reads_is_caught_too(recorded, model):
    flip_a_bit(model.path, "blk.0.attn_output.weight", 5)  # Its output was zeroed.
    result = replay(recorded, "flipped.gguf")
    assert (result.ok, result.step) == (False, None)
    assert "tensor blk.0.attn_output.weight" in result.causes[0]


def flipped(digest):
    return f"{int(digest, 16) ^ 1:0{len(digest)}x}"


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (("result", "steps", 3, "layers_sha256", 1), flipped, "step 3 (decode), at layer 1"),
        (("result", "steps", 5, "logits_sha256"), flipped, "step 5 (decode), at the logits"),
        (("model", "sha256"), flipped, "model.sha256 is"),
        (("model", "tensor_crc32", "output_norm.weight"), flipped, "damaged at output_norm.weight"),
        (("tokenizer", "sha256"), flipped, "tokenizer.sha256 is"),
        (("runtime", "arithmetic_version"), lambda n: n + 1, "another arithmetic version"),
        (("execution", "seed"), lambda n: n + 1, "(decode), at layer 0"),
        (("execution", "experiment", "intervention_count"), lambda n: n + 1, "intervention_count"),
        (("execution", "experiment", "parameters", "layer"), lambda n: 1, "sites[0] is"),
        (("result", "generated_token_ids", 5), lambda n: n + 1, "generated_token_ids"),
        (("execution", "prompt"), lambda text: text + "!", "execution.prompt is not the text"),
        (("execution", "temperature"), lambda t: 0, "execution.temperature is 0"),
        (("result", "steps", 1, "start_position"), lambda n: 77, "steps[1].start_position is 77"),
        (("result", "text"), lambda text: text + "!", "result.text"),
        (("result", "steps"), lambda steps: steps[:-1], "has 5 steps"),
        (("result", "steps"), lambda steps: [], "has 0 steps"),
        (
            ("result", "steps", 0, "layers_sha256"),
            lambda hashes: [],
            "step 0 (prefill), at layer 0",
        ),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_a_changed_record_is_caught_and_located(recorded, path, change, cause):
    holder = recorded.data
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = change(holder[path[-1]])
    result = replay(recorded)
    assert not result
    assert cause in result.causes[0]


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("result", {"prompt_token_ids": [999]}, "result.prompt_token_ids cannot be used"),
        ("execution", {"sampler": [{"step": "top_k", "q": 1}]}, "execution.sampler"),
        ("execution", {"seed": None}, "execution.seed cannot be used"),
        ("model", {"path": "owner/repo"}, "is not on this machine"),
    ],
)
def test_fields_that_cannot_be_used_are_named(recorded, part, change, cause):
    recorded.data[part].update(change)
    with pytest.raises(ember.EmberError, match=cause):
        replay(recorded)


def test_a_users_experiment_replays_only_when_passed(cli, model):
    class Impostor(ZeroLayerOutput):
        def on_site(self, event, values):
            values *= 0.5

    model.complete("a", 3, experiment=Impostor("1:mlp"), record=True).manifest.save("run.json")
    code, _, err = cli("replay", "run.json", prefix=())
    assert code == 1
    assert "from Python: ember.research.replay(" in err
    assert replay("run.json", experiment=Impostor("1:mlp"))
    wrong = replay("run.json", experiment=ZeroLayerOutput("1:mlp"))
    assert (wrong.step, wrong.site) == (0, "1:after_layer")
    assert "name is 'zero-layer-output'" in replay("run.json", experiment=Probe([])).causes[0]


def test_a_folder_of_model_tokenizer_and_manifest_can_be_moved(cli, model):
    Path("a").mkdir()
    shutil.copy(model.path, "a/m.gguf")
    tiny.make_tokenizer("qwen3")[0].save("a/t.json")
    cli(*RUN, "-m", "a/m.gguf", "--tokenizer", "a/t.json", "--write-run-manifest", "a/run.json")
    Path("a").rename("b")
    resaved = json.dumps(
        json.loads(Path("b/run.json").read_text()), indent="\t", ensure_ascii=False
    )
    Path("b/run.json").write_text(resaved, "utf-8-sig", newline="\r\n")
    assert replay("b/run.json").causes == []


@pytest.mark.parametrize(
    ("keys", "agrees"),
    [
        ({"tokenizer.chat_template.tool_use": "new"}, True),
        ({"tokenizer.ggml.add_bos_token": True}, True),
        ({"llama.rope.freq_base": 123.0}, False),
    ],
)
def test_a_file_that_differs_only_in_its_metadata(cli, model, tmp_path, keys, agrees):
    manifest = model.complete("in the rain", 3, record=True).manifest
    manifest.save(tmp_path / "run.json")
    other = rewrite(model.path, tmp_path / "other.gguf", keys)
    code, out, err = cli("replay", "run.json", "-m", other, prefix=())
    assert (code, "identical" in out) == (int(not agrees), agrees)
    assert next(iter(keys)) in err
    assert bool(replay(manifest, other).notes) == agrees


def test_files_cannot_be_named_beside_a_loaded_model(model):
    with pytest.raises(ember.EmberError, match="already loaded: give tokenizer, mmproj and type"):
        replay(model.run([1], record=True).manifest, model, type="f32")
