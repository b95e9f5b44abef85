"""The lens, direct attribution, attention and weights."""

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits
from tiny import IDS

import ember
from ember.experiments import Edits, Zero
from ember.research import (
    attention_patterns,
    direct_attribution,
    kl_divergence,
    logit_difference,
    logit_lens,
)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_last_row_of_the_lens_is_the_logits(tiny_file, name):
    model, edits = ember.load(tiny_file(name)), Edits(Zero("0:after_mlp"))
    lens = logit_lens(model, IDS, "all", edits)
    assert lens.logits.shape == (model.info.n_layers + 1, len(IDS), tiny.VOCAB_SIZE)
    assert_same_bits(lens.logits[-1], model.run(IDS, logits="all", experiment=edits).logits)


def test_each_layer_has_its_own_scale(model):
    lens, x = logit_lens(model, IDS, [3, 9]), model.run(IDS, ["0:after_layer"])["0:after_layer"]
    normed = (
        x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * model.weights["output_norm.weight"]
    )
    expected = normed[[3, 9]] @ model.weights["token_embd.weight"].T
    np.testing.assert_allclose(lens.logits[1], expected, atol=1e-3)
    best = [row.next_id for row in lens.top(3) if (row.site, row.position) == ("0:after_layer", 3)]
    assert best == np.argsort(-expected[0])[:3].tolist()
    with pytest.raises(ember.EmberError, match="no position 70"):
        logit_lens(model, IDS, 70)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_attribution_adds_up(tiny_file, name):
    model, prompts = ember.load(tiny_file(name, "f32")), [IDS[:9], IDS[30:34]]
    result = direct_attribution(model, prompts, logit_difference([3, 4], [5, 6]))
    logits = np.concatenate([run.logits for run in model.run_batch(prompts)]).astype(np.float64)
    if cap := tiny.CONFIGS[name].get("final_logit_softcapping"):
        logits = cap * np.arctanh(logits / cap)
    np.testing.assert_allclose(
        result.total, logits[[0, 1], [3, 4]] - logits[[0, 1], [5, 6]], atol=1e-3
    )


def attention_bias(model, layer):
    """What a layer's attention adds to the stream whatever it attends to."""
    weights, block = model.weights, f"blk.{layer}"
    value_bias = weights.get(f"{block}.attn_v.bias")
    if f"{block}.attn_qkv.bias" in weights:
        value_bias = weights[f"{block}.attn_qkv.bias"][-model.info.hidden_size :]
    if f"{block}.attn_sinks.weight" in weights:  # A head may attend to nothing.
        return weights[f"{block}.attn_output.bias"]
    if value_bias is None:
        return np.zeros(model.info.hidden_size)
    by_head = value_bias.reshape(model.site_shape(f"{layer}:value"))
    heads = np.repeat(by_head, model.info.n_heads // len(by_head), axis=0).reshape(-1)
    output_bias = weights.get(f"{block}.attn_output.bias", 0)
    return weights[f"{block}.attn_output.weight"] @ heads + output_bias


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_each_part_is_what_it_wrote_to_the_stream(tiny_file, name):
    model = ember.load(tiny_file(name, "f32"))
    weights, n_layers = model.weights, model.info.n_layers
    result = direct_attribution(model, IDS[:9], logit_difference(3, 5))
    last = {site: rows[-1] for site, rows in model.run(IDS[:9], model.sites).captures.items()}

    table = weights.get("output.weight", weights["token_embd.weight"]).astype(np.float64)
    answer, final = table[3] - table[5], last[f"{n_layers - 1}:after_layer"]
    direction = answer * weights[f"{'token_embd' if name == 'lfm2' else 'output'}_norm.weight"]
    if is_centered := name in ("gpt2", "gptneox"):
        direction, final = direction - direction.mean(), final - final.mean()
    direction /= np.sqrt((final**2).mean() + 1e-5)
    other = answer @ weights["output_norm.bias"] if is_centered else 0
    for layer in reversed(range(n_layers)):
        scale = weights.get(f"blk.{layer}.layer_output_scale.weight", [1])[0]
        direction, bias = direction * scale, attention_bias(model, layer)
        before, attention, mlp, output = (
            last[f"{layer}:{stage}"]
            for stage in ("before_layer", "after_attention", "after_mlp", "after_layer")
        )
        per_layer_input = output / scale - (before + attention) - mlp  # Only Gemma 4 has one.
        other += direction @ (bias + per_layer_input)
        own, absent = np.split(result.heads[0, layer], [len(last[f"{layer}:heads"])])
        assert own.sum() == pytest.approx(direction @ (attention - bias), abs=1e-5)
        assert np.isnan(absent).all()
        assert result.mlps[0, layer] == pytest.approx(direction @ mlp, abs=1e-5)
    assert result.embedding[0] == pytest.approx(direction @ last["0:before_layer"], abs=1e-5)
    assert result.other[0] == pytest.approx(other, abs=1e-5)
    with_other = "gpt2", "gptneox", "llama2_linear", "qwen2", "gemma4", "gpt_oss"
    assert (abs(other) > 1e-3) == (name in with_other)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2"])
def test_a_heads_share_is_what_removing_it_takes_from_the_residual(tiny_file, name):
    model = ember.load(tiny_file(name, "f32"))
    metric, captured = logit_difference(3, 5), ["1:after_attention", "1:after_layer"]
    # With its values at their bias, the head has nothing of its own left to add.
    bias = model.weights.get("blk.1.attn_v.bias", np.zeros(32))
    if name == "gpt2":
        bias = model.weights["blk.1.attn_qkv.bias"][-96:]
    whole = model.run(IDS[:9], [*captured, "1:heads", "1:value"])
    by_head = bias[: whole["1:value"][0].size].reshape(whole["1:value"].shape[1:])
    blank = ember.experiments.Replace("1:heads", by_head[-1], heads=model.info.n_heads - 1)
    removed = (
        whole[captured[0]][-1]
        - model.run(IDS[:9], captured, experiment=Edits(blank))[captured[0]][-1]
    )
    final = whole["1:after_layer"][-1]
    if name == "gpt2":
        removed, final = removed - removed.mean(), final - final.mean()
    table = model.weights.get("output.weight", model.weights["token_embd.weight"])
    scaled = removed * model.weights["output_norm.weight"] / np.sqrt((final**2).mean() + 1e-5)
    actual = direct_attribution(model, IDS[:9], metric).heads[0, 1, -1]
    assert actual == pytest.approx(scaled @ (table[3] - table[5]), rel=1e-3)
    with pytest.raises(ember.EmberError, match="only a logit_difference"):
        direct_attribution(model, IDS, kl_divergence())


def test_patterns(model):
    result = attention_patterns(model, "xyz", [(1, 4), 0])
    assert list(result.patterns) == [(1, 4), *((0, head) for head in range(6))]
    assert result.labels == ["x", "y", "z"]
    assert_same_bits(
        result.patterns[1, 4], model.run("xyz", ["1:pattern"])["1:pattern"][:, 4].copy()
    )
    with pytest.raises(ember.EmberError, match="no head 6"):
        attention_patterns(model, "xyz", [(0, 6)])


def test_weights_are_the_files_and_cannot_be_changed(model):
    for tensor in gguf.GGUFReader(model.path).tensors:
        values = model.weights[tensor.name]
        assert_same_bits(values, gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        assert not values.flags.writeable
    table = "token_embd.weight"
    assert_same_bits(model.weights.rows(table, [7, 2]), model.weights[table][[7, 2]])
    with pytest.raises(ember.EmberError, match="no weight 'W_U'"):
        model.weights["W_U"]
    with pytest.raises(ember.EmberError, match="rows 0 to 306"):
        model.weights.rows(table, [307])
