"""LFM's and Mixtral's files and sites. test_against_transformers.py checks their numbers."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember import research
from ember.experiments import Replace, Zero
from ember.formats.gguf_reader import open_gguf
from ember.models import check_model_header

IDS = tiny.IDS[:20]
NAMES = ["lfm2", "lfm2moe", "lfm3", "mixtral"]


def logits_of(path):
    return ember.load(path).run(IDS, logits="all").logits


def checkpoint(name, folder, config=None, change=dict):
    """`change` gets the tensors by name, and returns those to save."""
    tiny.write_checkpoint(name, folder, tiny.ALL_CONFIGS[name] | (config or {}))
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)
    return folder


def without(*parts):
    return lambda weights: {k: v for k, v in weights.items() if not any(x in k for x in parts)}


@pytest.mark.parametrize("name", NAMES)
def test_decode_has_the_bits_of_prefill_in_any_company(tiny_file, name):
    model = ember.load(tiny_file(name), threads=3)
    context, expected = model.context(), logits_of(model.path)
    assert_same_bits(np.concatenate([context.decode([token]) for token in IDS]), expected)
    runs = model.run_batch([IDS[:4], IDS[::-1], [*IDS[:9], 3], IDS], logits="all")
    assert_same_bits(runs[-1].logits, expected)


def as_published(weights):
    """transformers saves each expert by itself, and renames two things as it does so."""
    saved = {}
    for name, values in weights.items():
        name = name.replace(".mlp.", ".block_sparse_moe.").replace(".g_proj.", ".gate_proj.")
        stem, _, last = name.rpartition(".")
        if parts := {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(last):
            for expert, whole in enumerate(values):
                own = zip(parts, np.split(whole, len(parts)), strict=True)
                saved |= {f"{stem}.{expert}.{part}.weight": matrix for part, matrix in own}
        else:
            saved[name] = values
    return saved


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_checkpoint_with_its_published_names(tiny_file, tmp_path, name):
    found = logits_of(checkpoint(name, tmp_path, change=as_published))
    assert_same_bits(found, logits_of(tiny_file(name, "f32")))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "Bidirectional.* only causal"),
        ("lfm3", {"is_causal": False}, "is_causal"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("lfm2moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("lfm2moe", {"routed_scaling_factor": 0}, "routed_scaling_factor"),
        ("lfm2moe", {"use_expert_bias": False}, "no place for .*expert_bias"),
        ("lfm3", {"use_attention_gate": False}, "no place for .*g_proj"),
        ("lfm3", {"use_sandwich_norm": False}, "no place for .*post_"),
    ],
)
def test_configs_that_are_refused(tmp_path, name, config, message):
    with pytest.raises(ember.EmberError, match=message):
        ember.load(checkpoint(name, tmp_path, config))


@pytest.mark.parametrize(
    ("name", "part"), [("lfm2moe", "expert_bias"), ("lfm3", "g_proj"), ("lfm3", "post_")]
)
def test_a_checkpoint_that_lacks_a_part_is_not_taken_for_another_design(tmp_path, name, part):
    with pytest.raises(ember.EmberError, match="has no tensor for blk"):
        ember.load(checkpoint(name, tmp_path, change=without(part)))


def test_lfm3_without_its_gates_and_later_norms_is_lfm2(tiny_file, tmp_path):
    config = tiny.layout("lfm2")["config"] | {"model_type": "lfm3", "intermediate_size": 96}
    config |= {"head_dim": 16, "use_sandwich_norm": False, "use_attention_gate": False}
    config["rope_parameters"] = {"full_attention": config["rope_parameters"]}
    found = logits_of(checkpoint("lfm2", tmp_path, config))
    assert_same_bits(found, logits_of(tiny_file("lfm2", "f32")))


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("lfm2", {"lfm2.shortconv.l_cache": 17}, {}, "must be from 2 to 16"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 2]}, {}, "head_count_kv is"),
        ("lfm2moe", {"lfm2moe.expert_gating_func": 1}, {}, "routes by a sigmoid"),
        ("lfm2moe", {"lfm2moe.expert_weights_norm": False}, {}, "expert_weights_norm"),
        ("lfm3", {"lfm3.attention.sliding_window": None}, {}, "sliding_window is missing"),
        ("lfm3", {}, {"blk.2.attn_gate.weight": None}, "attn_gate.weight' is missing"),
        ("lfm3", {}, {"blk.0.post_ffw_norm.weight": None}, "post_ffw_norm.weight' is missing"),
        ("mixtral", {"llama.expert_weights_scale": 2.0}, {}, "expert_weights_scale"),
    ],
)
def test_files_that_are_refused(tiny_file, tmp_path, name, keys, tensors, message):
    with pytest.raises(ember.EmberError, match=message):
        ember.load(rewrite(tiny_file(name), tmp_path / "m.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("lfm2", {"lfm2.attention.causal": False}, {}, "only causal models"),
        ("lfm2", {"lfm2.pooling_type": 2}, {}, "pooled embeddings"),
        ("mixtral", {}, {"blk.0.ffn_gate.0.weight": np.ones(3, "f4")}, "a tensor for each expert"),
    ],
)
def test_what_the_header_alone_refuses(tiny_file, tmp_path, name, keys, tensors, message):
    path = rewrite(tiny_file(name), tmp_path / "m.gguf", keys, tensors)
    with pytest.raises(ember.EmberError, match=message):
        check_model_header(open_gguf(path))


def test_a_window_covers_lfm2s_attention(tiny_file, tmp_path):
    path = rewrite(tiny_file("lfm2"), tmp_path / "m.gguf", {"lfm2.attention.sliding_window": 4})
    pattern = ember.load(path).run(IDS, ["1:pattern"])["1:pattern"]
    assert np.flatnonzero(pattern[9, 0]).tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(("stage", "changed"), [("key", [5, 6, 7]), ("query", [5])])
def test_a_convolution_reaches_as_far_as_its_taps(tiny_file, stage, changed):
    model = ember.load(tiny_file("lfm2"))
    plain, edited = (
        model.run(IDS, ["0:heads"], experiment=edit)["0:heads"]
        for edit in (None, Zero(f"0:{stage}", positions=[5]))
    )
    assert np.flatnonzero((plain != edited).any(axis=(1, 2))).tolist() == changed


def test_a_site_that_a_layer_lacks_is_an_error_that_says_why(tiny_file):
    model = ember.load(tiny_file("lfm2moe"))
    with pytest.raises(ember.EmberError, match=r"only layers 0 have .* fixed taps"):
        research.attention_patterns(model, IDS, [1])
    with pytest.raises(ember.EmberError, match=r"only layers 1 have .* ordinary MLP"):
        model.run(IDS, ["0:router"])


def test_an_expert_with_the_largest_bias_can_be_banned(tiny_file, tmp_path):
    bias = {"blk.1.exp_probs_b.bias": 5 * np.eye(7, dtype="f4")[2]}
    model = ember.load(rewrite(tiny_file("lfm2moe"), tmp_path / "m.gguf", tensors=bias))
    site = "1:expert_weights"
    assert model.run(IDS, [site])[site][:, 2].all()
    banned = model.run(IDS, [site], experiment=Replace("1:router", -np.inf, neurons=[2]))[site]
    assert not banned[:, 2].any()
    assert (np.count_nonzero(banned, axis=1) == 3).all()
    np.testing.assert_allclose(banned.sum(axis=1), 2.5, rtol=1e-4)


def test_a_circuit_with_convolutions_is_saved_and_may_end_at_one(tiny_file, tmp_path):
    model, other = ember.load(tiny_file("lfm2", "f32")), [*IDS[:17], 3, *IDS[18:]]
    metric = research.activation("2:heads", (0, 5))
    circuit = research.find_circuit(model, IDS, other, metric=metric)
    assert [edge for edge in circuit.scores if edge.endswith("heads")] == ["a2.h0->2:heads"]
    np.testing.assert_allclose(circuit.run(list(circuit.scores)), circuit.clean, atol=1e-5)
    circuit.save(tmp_path / "c.json")
    assert dict(research.load_result(tmp_path / "c.json").scores) == dict(circuit.scores)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("lfm2", ["0.conv.in_proj", "0.conv.out_proj", "1.self_attn.out_proj"]),
        ("lfm3", ["1.self_attn.g_proj", "1.self_attn.q_proj", "2.feed_forward.w3"]),
        ("mixtral", ["0.self_attn.q_proj", "1.mlp.gate"]),
    ],
)
def test_a_peft_adapter_gives_the_merged_model(tiny_file, tmp_path, name, modules):
    shapes, halves, updates = tiny.layout(name)["shapes"], {}, {}
    for module in modules:
        n_out, n_in = shapes[own := f"model.layers.{module}.weight"]
        down, up = tiny.weight(f"{own}A", (2, n_in)), tiny.weight(f"{own}B", (n_out, 2))
        stem, updates[own] = f"base_model.model.model.layers.{module}.lora_", up @ down
        halves |= {f"{stem}A.weight": down, f"{stem}B.weight": up}
    (adapter := tmp_path / "adapter").mkdir()
    safetensors.numpy.save_file(halves, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    merged = checkpoint(
        name, tmp_path / "merged", change=lambda x: {k: x[k] + updates.get(k, 0) for k in x}
    )
    tuned = ember.load(tiny_file(name, "f32")).with_adapter(adapter)
    np.testing.assert_allclose(tuned.run(IDS, logits="all").logits, logits_of(merged), atol=1e-4)
