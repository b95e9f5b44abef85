"""Adapted models against PEFT and autograd, frozen by frozen/regenerate_adapters.py."""

from functools import cache
from itertools import product

import lora_cases as cases
import numpy as np
import pytest
import tiny
from helpers import rewrite

import ember

FROZEN = cache(tiny.frozen)


def assert_like_peft(base, source, name, tolerance=1e-4):
    tuned, logits = base.with_adapter(source), FROZEN("adapters")[f"{name}.logits"]
    found = tuned.run(cases.IDS, logits="all").logits[::4, ::5]
    np.testing.assert_allclose(found, logits, rtol=0, atol=tolerance)
    assert np.abs(base.run(cases.IDS, logits="all").logits[::4, ::5] - logits).max() > 0.05

    # OLMo 2 has no norm before its MLP, so PEFT's gradient there is that of the stream.
    site = "0:mid_layer" if name == "olmo2" else "0:mlp_input"
    slope = tuned.gradients(cases.IDS, np.eye(1, tiny.VOCAB_SIZE)[0], [site])[site][::4]
    expected = FROZEN("adapters")[f"{name}.gradient"]
    np.testing.assert_allclose(slope, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", cases.CASES)
def test_a_peft_folder(tiny_file, tmp_path, name, backend):
    base = ember.load(tiny_file(cases.CASES[name][0], "f32"), backend=backend)
    assert_like_peft(base, cases.write_case(name, tmp_path), name)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("patterns", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        (
            "qwen35",
            {
                "attn_qkv_gate": ["attn_qkv", "attn_gate"],
                "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
            },
        ),
    ],
)
def test_a_file_that_fuses_what_the_adapter_names_apart(tiny_file, tmp_path, name, layouts):
    base, tensors = ember.load(tiny_file(cases.CASES[name][0], "f32")), {}
    for layer, (whole, parts) in product(range(base.info.n_layers), layouts.items()):
        names = [f"blk.{layer}.{part}.weight" for part in parts]
        if names[0] in base.weights:
            tensors[f"blk.{layer}.{whole}.weight"] = np.vstack([base.weights[x] for x in names])
            tensors |= dict.fromkeys(names)
    assert tensors
    fused = ember.load(rewrite(base.path, tmp_path / "fused.gguf", tensors=tensors))
    assert_like_peft(fused, cases.write_case(name, tmp_path), name)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("llama", 1e-4), ("own_head", 5e-3), ("gptneox", 5e-3)]
)
def test_a_file_of_llama_cpps_converter(tiny_file, name, tolerance):
    """The last two were rounded to float16."""
    base = ember.load(tiny_file(cases.CASES[name][0], "f32"))
    assert_like_peft(base, tiny.FROZEN / f"adapter-{name}.gguf", name, tolerance)
