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


def converted(folder):
    convert(find_checkpoint(str(folder)), folder / "out.gguf", "q8_0")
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
        ("gemma4_moe", {"top_k_experts": None}),
    ],
)
def test_settings_are_refused_by_name(tmp_path, name, change):
    with pytest.raises(ember.EmberError, match=min(change)):
        converted(tiny.write_checkpoint(name, tmp_path, tiny.ALL_CONFIGS[name] | change))


def test_mxfp4_is_refused_by_name(tmp_path):
    config = tiny.CONFIGS["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}}
    with pytest.raises(ember.EmberError, match="experts stored as MXFP4"):
        converted(tiny.write_checkpoint("gpt_oss", tmp_path, config))
