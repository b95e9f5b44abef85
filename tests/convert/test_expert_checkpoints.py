"""The layouts in which checkpoints hold their experts, and the settings that GGUF cannot hold."""

import re

import gguf
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.writer import convert

FIRST = "model.layers.0.mlp.experts"


def converted(folder, kind="q8_0"):
    convert(find_checkpoint(str(folder)), folder / "out.gguf", kind)
    return folder / "out.gguf"


def contents(path):
    return {t.name: (t.tensor_type.name, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def one_by_one(folder, changes=()):
    """The tiny qwen3moe as published checkpoints are stored, with a tensor for each expert."""
    path, weights = tiny.write_checkpoint("qwen3moe", folder) / "model.safetensors", {}
    for name, stacked in load_file(path).items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(.*)_proj", name)):
            weights[name] = stacked
            continue
        parts = found[2].split("_")
        for expert, whole in enumerate(stacked):
            for part, matrix in zip(parts, np.split(whole, len(parts)), strict=True):
                weights[f"{found[1]}.{expert}.{part}_proj.weight"] = matrix
    save_file({k: v for k, v in (weights | dict(changes)).items() if v is not None}, path)
    return folder


def test_both_layouts_give_the_same_tensors_and_a_float_router(tiny_file, tmp_path):
    found = contents(converted(one_by_one(tmp_path)))
    assert found == contents(tiny_file("qwen3moe"))
    assert found["blk.1.ffn_gate_inp.weight"][0] == "F32"
    assert found["blk.1.ffn_down_exps.weight"][0] == "Q8_0"


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        (f"{FIRST}.4.up_proj.weight", None, "no tensor for expert 4 of blk.0.ffn_up_exps"),
        (f"{FIRST}.4.up_proj.weight", (96, 32), r"config.json implies \(32, 96\)"),
        (f"{FIRST}.7.up_proj.weight", (32, 96), "experts.7.up_proj.weight' has no place"),
        (f"{FIRST}.down_proj", (7, 96, 32), "expert 0 of blk.0.ffn_down_exps.weight twice"),
        ("model.layers.0.mlp.gate.weight", None, "no tensor for blk.0.ffn_gate_inp"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, shape, cause):
    with pytest.raises(ember.EmberError, match=cause):
        converted(one_by_one(tmp_path, {name: shape and np.ones(shape, np.float32)}))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3moe", {"norm_topk_prob": False}),
        ("qwen3moe", {"mlp_only_layers": [1]}),
        ("qwen3moe", {"decoder_sparse_step": 2}),
        ("qwen3moe", {"num_experts_per_tok": 8}),
        ("olmoe", {"norm_topk_prob": True}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("gpt_oss", {"swiglu_limit": 10.0}),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}),
        ("gemma4_moe", {"top_k_experts": None}),
    ],
)
def test_settings_are_refused_by_name(tmp_path, name, change):
    with pytest.raises(ember.EmberError, match=min(change)):
        converted(tiny.write_checkpoint(name, tmp_path, tiny.ALL_CONFIGS[name] | change))


def gpt_oss_twins(folder, changes=()):
    """A gpt-oss with MXFP4 experts as published, and the same values as floats."""
    rng, packed, plain = np.random.default_rng(0), {}, {}
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    resized = {42: 64, 53: 96, 2 * 53: 2 * 96}
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1
    for name, shape in tiny.layout("gpt_oss")["shapes"].items():
        shape = [resized.get(n, n) for n in shape]
        if not re.search(r"experts\..*_proj$", name):
            packed[name] = plain[name] = tiny.weight(name, shape)
            continue
        n_experts, n_in, n_out = shape
        codes = rng.integers(0, 16, (n_experts, n_out, n_in // 32, 32), np.uint8)
        scales = rng.integers(120, 124, codes.shape[:-1], np.uint8)
        packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = scales
        values = (
            np.where(codes < 8, 1, -1) * magnitudes[codes % 8] * 2 ** (scales[..., None] - 127.0)
        )
        plain[name] = (
            values.reshape(n_experts, n_out, n_in).swapaxes(1, 2).astype(np.float32, order="C")
        )
    config, mxfp4 = tiny.CONFIGS["gpt_oss"] | sizes, {"quant_method": "mxfp4"}
    for kind, weights, more in (
        ("packed", packed | dict(changes), {"quantization_config": mxfp4}),
        ("plain", plain, {}),
    ):
        tiny.write_checkpoint("gpt_oss", folder / kind, config | more)
        kept = {name: array for name, array in weights.items() if array is not None}
        save_file(kept, folder / kind / "model.safetensors")
    return folder / "packed", folder / "plain"


def test_mxfp4_experts_keep_their_type_and_their_values(tmp_path):
    paths = [converted(folder, "auto") for folder in gpt_oss_twins(tmp_path)]
    packed, plain = ({t.name: t for t in gguf.GGUFReader(path).tensors} for path in paths)
    assert packed.keys() == plain.keys()
    for name, tensor in packed.items():
        assert tensor.tensor_type.name == ("MXFP4" if name.endswith("exps.weight") else "F32")
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(values, plain[name].data)
    # Only the packed experts round their activations, to 16 bits.
    found, expected = (ember.load(path).run(tiny.IDS, logits="all").logits for path in paths)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("down_proj_scales", None, "no tensor for expert 0 of blk.0.ffn_down_exps.scales"),
        ("down_proj_scales", np.ones((5, 64, 3), np.float32), "type F32, and must have U8"),
        ("down_proj_blocks", np.ones((5, 64, 48), np.uint8), r"implies \(5, 64, 3, 16\)"),
        ("down_proj", np.ones((5, 96, 64), np.float32), "down_proj' has no place"),
    ],
)
def test_a_wrong_mxfp4_tensor_is_named(tmp_path, name, array, cause):
    with pytest.raises(ember.EmberError, match=cause):
        converted(gpt_oss_twins(tmp_path, {f"{FIRST}.{name}": array})[0])
