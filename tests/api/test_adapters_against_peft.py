"""Adapted models against PEFT and autograd, frozen by frozen/regenerate_adapters.py."""

from functools import cache

import lora_cases as cases
import numpy as np
import pytest
import tiny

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
    ("name", "tolerance"), [("llama", 1e-4), ("own_head", 5e-3), ("gptneox", 5e-3)]
)
def test_a_file_of_llama_cpps_converter(tiny_file, name, tolerance):
    """The last two were rounded to float16."""
    base = ember.load(tiny_file(cases.CASES[name][0], "f32"))
    assert_like_peft(base, tiny.FROZEN / f"adapter-{name}.gguf", name, tolerance)
