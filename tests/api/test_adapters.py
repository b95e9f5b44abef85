"""An adapted model is a model: it has the same promises, and its records name the adapter."""

import pickle
import shutil

import gguf
import lora_cases as cases
import numpy as np
import pytest
import tiny
from helpers import LEVELS, assert_same_bits, load_at, rewrite
from sae_cases import random_tensors, write_sae

import ember
from ember import EmberError, research
from ember.cli.main import main
from ember.experiments import Zero

IDS = cases.IDS
GGUF = tiny.FROZEN / "adapter-llama.gguf"
METRIC = research.logit_difference(7, 9)
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(tmp_path):
    return cases.write_case("llama", tmp_path / "lora")


def logits(model):
    return model.run(IDS, logits="all").logits


def outcome(model):
    alone = model.run(IDS, model.sites, "all")
    [_, batched] = model.run_batch([IDS[3:9], IDS], logits="all")
    assert_same_bits(batched.logits, alone.logits)
    context = model.context()
    context.decode(IDS[:-1])
    assert_same_bits(context.decode(IDS[-1:]), alone.logits[-1:])
    return [*alone.captures.values(), *model.gradients(IDS, METRIC, ["*:heads"]).captures.values()]


@pytest.mark.parametrize("name", ["gpt2", "kept_tied", "qwen35moe"])
def test_the_same_bits_on_every_level_and_when_packed(tiny_file, tmp_path, name):
    path, folder = tiny_file(cases.CASES[name][0]), cases.write_case(name, tmp_path)
    expected = outcome(ember.load(path, threads=1).with_adapter(folder))
    for base in [ember.load(path, packed=True), *(load_at(x, path, threads=3) for x in LEVELS)]:
        for pair in zip(outcome(base.with_adapter(folder)), expected, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("name", ["llama", "kept_tied"])
def test_the_same_bits_with_layers_on_a_device(model, device, tmp_path, name):
    folder = cases.write_case(name, tmp_path)
    offloaded = ember.load(model.path, n_gpu_layers=99, device=device)
    assert_same_bits(logits(offloaded.with_adapter(folder)), logits(model.with_adapter(folder)))


def test_strengths_scale_and_adapters_add_up(tiny_file, folder):
    base = ember.load(tiny_file("llama", "f32"))
    plain, half = logits(base), base.with_adapter(folder, 0.5)
    whole = logits(base.with_adapter(folder))
    np.testing.assert_allclose(logits(half.with_adapter(GGUF, 0.5)), whole, atol=1e-4)
    np.testing.assert_allclose(logits(half.with_adapter(folder, -0.5)), plain, atol=1e-4)
    assert np.abs(logits(half) - whole).max() > 0.05
    assert_same_bits(logits(base.with_adapter(folder, 0)), plain)
    assert_same_bits(logits(base), plain)
    assert (base.adapters, [each.strength for each in half.adapters]) == ((), [0.5])


@pytest.mark.parametrize("name", ["gpt2", "phi3", "tied_head", "own_head"])
def test_research_jobs_see_a_model_with_the_adapted_weights(tiny_file, tmp_path, name):
    path = tiny_file(cases.CASES[name][0], "f32")
    tuned = ember.load(path).with_adapter(cases.write_case(name, tmp_path))
    merged = ember.load(rewrite(path, tmp_path / "merged.gguf", tensors=dict(tuned.weights)))
    clean, corrupt = IDS[:6], IDS[6:12]

    def results(model):
        yield logits(model)
        yield research.direct_attribution(model, clean, METRIC).heads
        yield research.patch_sweep(model, clean, corrupt, "values", metric=METRIC).values
        circuit = research.find_circuit(model, clean, corrupt, metric=METRIC, method="eap")
        yield list(circuit.scores.values())
        yield research.path_patch(model, clean, corrupt, [("1:key", 0)], metric=METRIC).values
        yield model.unembed(
            np.ones((1, model.info.hidden_size)) * np.arange(model.info.hidden_size)
        )

    for found, expected in zip(results(tuned), results(merged), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)
    swept = research.sweep(tuned, [clean], [edit := Zero("0:heads", heads=[1])], METRIC)
    [row] = tuned.run(clean, experiment=edit).logits
    assert swept.values[0, 0] == row[7] - row[9]


def test_compare_blames_the_adapted_parts_alone(tiny_file, tmp_path):
    base = ember.load(tiny_file("qwen2", "f32"))
    tuned = base.with_adapter(cases.write_case("one_layer", tmp_path))
    found = research.compare(base, tuned, IDS, attribute=True)
    assert [part.part for part in found.parts if part.own_error] == ["layer 1 attention"]
    assert found.mean_kl > 0


def test_an_sae_reads_the_adapted_model_in_either_order(model, folder, tmp_path):
    sae = research.SAE.load(write_sae(tmp_path / "sae", random_tensors(96)))
    models = model.splice(sae).with_adapter(folder), model.with_adapter(folder).splice(sae)
    first, second, plain = (
        each.run(IDS, ["1:features"])["1:features"] for each in (*models, model.splice(sae))
    )
    assert_same_bits(first, second)
    assert (first != plain).any()
    assert_same_bits(logits(models[0].unspliced()), logits(model.with_adapter(folder)))


def test_a_manifest_names_the_adapter_and_replays(model, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBER_CACHE", str(tmp_path / "cache"))  # It knows where other copies are.
    (tmp_path / "moved").mkdir()
    path = tmp_path / "moved/run.json"
    model.with_adapter(folder, 0.7).complete(IDS, 3, record=True).manifest.save(path)
    assert research.replay(path).ok
    assert "had 1 adapter(s)" in research.replay(path, model).causes[0]
    assert "strength was 0.7" in research.replay(path, model.with_adapter(folder)).causes[0]
    other = cases.write_case("llama", tmp_path / "other", {"lora_alpha": 3})
    assert "config_sha256 was" in research.replay(path, adapters=[other]).causes[0]
    folder.rename(tmp_path / "elsewhere")
    with pytest.raises(EmberError, match="not on this machine"):
        research.replay(path)
    shutil.copytree(tmp_path / "elsewhere", tmp_path / "moved/lora")
    assert research.replay(path).ok


def test_another_vocabulary_does_not_excuse_another_adapter(model, folder, tmp_path):
    manifest = model.with_adapter(folder, 0).run(IDS, record=True).manifest
    *tokens, _ = gguf.GGUFReader(model.path).fields["tokenizer.ggml.tokens"].contents()
    keys = {"tokenizer.ggml.tokens": [*tokens, "<renamed>"], "general.name": "renamed"}
    renamed = ember.load(rewrite(model.path, tmp_path / "renamed.gguf", keys))
    assert research.replay(manifest, renamed.with_adapter(folder, 0)).ok
    other = cases.write_case("llama", tmp_path / "other", {"lora_alpha": 3})
    outcome = research.replay(manifest, renamed.with_adapter(other, 0))  # It has the same bits.
    assert not outcome.ok
    assert "another adapter" in outcome.causes[-1]


def test_saved_work_is_not_reused_for_another_adapter(model, folder, tmp_path):
    def save(model):
        context = model.context()
        context.decode(IDS)
        context.save(tmp_path / "cache")

    jobs = [
        lambda model: model.context().load(tmp_path / "cache"),
        lambda model: research.extract(model, [IDS], tmp_path / "run"),
        lambda model: research.ablation_sweep(
            model, IDS[:3], metric=METRIC, checkpoint=tmp_path / "checkpoint"
        ),
    ]
    save(tuned := model.with_adapter(folder))
    for job in jobs:
        job(tuned)
        for other in (model, model.with_adapter(folder, 2)):
            with pytest.raises(EmberError, match=r"another|adapter"):
                job(other)


def test_a_changed_file_stops_the_model_and_its_pickle(model, folder):
    tuned = model.with_adapter(folder, 2)
    pickled = pickle.dumps(tuned)
    assert_same_bits(logits(pickle.loads(pickled)), logits(tuned))
    with (folder / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    with pytest.raises(EmberError, match="changed"):
        logits(tuned)
    with pytest.raises(EmberError, match="another adapter"):
        pickle.loads(pickled)


def pair(module, n_in=96, n_out=96):
    shapes = {"A": (3, n_in), "B": (n_out, 3)}
    return {f"{module}.lora_{half}.weight": np.ones(shapes[half], np.float32) for half in shapes}


EVERYWHERE = {"target_modules": ".*"}


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, {}, "mlp.experts.down_proj"),
        ({"a_new_trick": 1}, {}, "a_new_trick"),
        ({"r": 4}, {}, "should have the rank 4"),
        ({"lora_alpha": "big"}, {}, "lora_alpha"),
        ({"target_modules": ["v_proj"]}, {}, "leave out"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "lora_B.weight' is missing"),
        ({}, {f"{QUERY}.lora_magnitude_vector": np.ones(96, np.float32)}, "no part of plain LoRA"),
        ({}, pair(QUERY, n_in=95), "another base model.*blk.0.attn_q"),
        ({}, pair(QUERY.replace(".0.", ".9.")), "has no model.layers.9"),
        (EVERYWHERE, pair("model.layers.0.mlp.experts.3.up_proj"), "experts.3.up_proj, but"),
        (EVERYWHERE, pair("model.vision_model.fc1"), "adapts no encoder"),
    ],
)
def test_a_peft_folder_that_cannot_be_applied(model, tmp_path, config, tensors, message):
    with pytest.raises(EmberError, match=message):
        model.with_adapter(cases.write_case("llama", tmp_path, config, tensors))


def test_matrices_of_layers_that_share_keys_change_nothing(tiny_file, tmp_path):
    """Layers 3 to 5 share. Older releases of transformers gave them these matrices all the same."""
    base, module = ember.load(tiny_file("gemma4")), "model.layers.{}.self_attn.{}_proj".format

    def tuned(folder, tensors):
        return base.with_adapter(cases.write_case("gemma4", tmp_path / folder, tensors=tensors))

    unused = pair(module(3, "k"), n_out=16) | pair(module(5, "v"), n_out=48)
    assert "blk.3.attn_k.weight" not in base.weights
    assert_same_bits(logits(tuned("more", unused)), logits(tuned("plain", {})))
    with pytest.raises(EmberError, match=r"another base model.*blk\.3\.attn_k"):
        tuned("wider", pair(module(3, "k"), n_in=128, n_out=16))


def gguf_pair(name, *lead):
    shapes = {"a": (*lead, 3, 96), "b": (*lead, 96, 3)}
    return {f"{name}.weight.lora_{half}": np.ones(shapes[half], np.float32) for half in shapes}


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "base model of qwen2"),
        ({"adapter.type": "control"}, {}, "type 'control'"),
        ({"adapter.alora.invocation_tokens": [1]}, {}, "aLoRA"),
        ({}, {"blk.0.attn_q.weight.lora_b": None}, "no part of a pair"),
        ({}, gguf_pair("blk.0.ffn_up_exps", 5), "blk.0.ffn_up_exps.weight, but.*expert"),
        ({}, gguf_pair("blk.0.attn_norm"), "blk.0.attn_norm.weight, which ember cannot"),
    ],
)
def test_a_gguf_adapter_that_cannot_be_applied(model, tmp_path, keys, tensors, message):
    with pytest.raises(EmberError, match=message):
        model.with_adapter(rewrite(GGUF, tmp_path / "a.gguf", keys, tensors))


def test_other_mistakes(model, folder, tmp_path):
    for source in (GGUF, folder):
        with pytest.raises(EmberError, match="is an adapter"):
            ember.load(source)
    with pytest.raises(EmberError, match="is no adapter"):
        model.with_adapter(model.path)
    with pytest.raises(EmberError, match="strength"):
        model.with_adapter(folder, float("nan"))
    copy = {"base_model.model.model.embed_tokens.base_layer.weight": np.ones((tiny.VOCAB_SIZE, 96))}
    with pytest.raises(EmberError, match="embeddings of its own"):
        model.with_adapter(cases.write_case("kept_tied", tmp_path / "trained", tensors=copy))
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(EmberError, match="is a pickle"):
        model.with_adapter(folder)


def test_a_recurrent_model_with_an_adapter_and_an_sae_rewinds_exactly(tiny_file, tmp_path):
    base = ember.load(tiny_file("qwen35moe"))
    sae = research.SAE.load(write_sae(tmp_path / "sae", random_tensors(32)))
    model = base.with_adapter(cases.write_case("qwen35moe", tmp_path)).splice(sae)
    edit = Zero("1:features", positions=[2, 4])
    context = model.context()
    context.decode(IDS, experiment=edit)
    context.truncate(7)
    expected = model.run(IDS[:8], experiment=edit).logits
    assert_same_bits(context.decode(IDS[7:8]), expected)
    assert (expected != model.run(IDS[:8]).logits).any()


def test_an_adapter_that_names_another_base(model, tmp_path):
    def trained_on(name):
        return cases.write_case("llama", tmp_path / name, {"base_model_name_or_path": f"o/{name}"})

    path = rewrite(model.path, tmp_path / "m.gguf", {"general.name": "Maker Tiny 1B Instruct"})
    tuned, of_the_base = ember.load(path), trained_on("tiny-1b")
    expected = tuned.with_adapter(trained_on("Tiny-1B-Instruct-bnb-4bit")).run(IDS).logits
    with pytest.raises(EmberError, match=r"trained on o/tiny-1b.*any_base=True"):
        tuned.with_adapter(of_the_base)
    assert_same_bits(tuned.with_adapter(of_the_base, any_base=True).run(IDS).logits, expected)
    with pytest.raises(EmberError, match=r"trained on o/other.*any_base=True"):
        tuned.with_adapter(other := trained_on("other"))
    assert_same_bits(tuned.with_adapter(other, any_base=True).run(IDS).logits, expected)
    renamed = trained_on("Meta-Tiny-1B-Instruct")
    assert_same_bits(tuned.with_adapter(renamed).run(IDS).logits, expected)
    versioned = rewrite(model.path, tmp_path / "tiny-7b-instruct-v0.1.Q4_0.gguf")
    for name in ("Tiny-7B-v0.1", "Tiny-7B-Instruct-v0.2", "Tiny-7B-Instruct-2507"):
        with pytest.raises(EmberError, match=rf"trained on o/{name}.*any_base=True"):
            ember.load(versioned).with_adapter(trained_on(name))
    command = ["score", "-m", str(path), "-p", "the rain", "--lora", str(of_the_base)]
    assert main(command) != 0
    assert main([*command, "--lora-any-base"]) == 0
