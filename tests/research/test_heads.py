"""A head's weights, and composition scores."""

import numpy as np
import pytest
import tiny
from helpers import GPT2, LEVELS, load_at
from lora_cases import CASES as ADAPTERS
from lora_cases import write_case

import ember
from ember import EmberError, research

FAMILIES = ["gpt2", "gptneox", "llama3", "qwen2", "qwen3", "gemma2", "gemma3", "gemma4", "olmo2"]
FAMILIES += ["olmoe", "phi3", "gpt_oss", "mistral3", "smollm3", "qwen35"]


def unit(x):
    return x / np.linalg.norm(x)


def layers_with_heads(model):
    layers = range(model.info.n_layers)
    return [n for n in layers if {f"{n}:key", f"{n}:pattern"} <= {*model.sites}]


def check_against_a_run(model):
    """Norms leave each token a scale of its own, so directions are compared."""
    family = model.info.architecture
    layer = layers_with_heads(model)[-1]
    stages = "before_layer", "query", "key", "value", "heads", "after_attention"
    run = model.run(tiny.IDS[:1], [f"{layer}:{stage}" for stage in stages])
    x, q, k, v, mixed, written = (run[f"{layer}:{stage}"][0].astype(float) for stage in stages)
    heads = [model.head(layer, head) for head in range(model.info.n_heads)]
    is_centred = family in ("gpt2", "gptneox")
    if family != "olmo2":  # The folded weights do the centring themselves.
        x = x / np.sqrt((x.var() if is_centred else (x**2).mean()) + 1e-6)
    for head in heads:
        own = x @ head.W_Q + head.b_Q, x @ head.W_K + head.b_K
        expected = unit(q[head.head]) @ unit(k[head.kv_head])
        assert unit(own[0]) @ unit(own[1]) == pytest.approx(expected, abs=2e-3)
        np.testing.assert_allclose(unit(x @ head.W_V + head.b_V), unit(v[head.kv_head]), atol=2e-3)
    bias = model.weights.get(f"blk.{layer}.attn_output.bias", 0)
    written = written - bias - is_centred * (written - bias).mean()
    total = sum(z @ head.W_O for z, head in zip(mixed, heads, strict=True))
    np.testing.assert_allclose(unit(total), unit(written), atol=2e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_folded_weights_give_what_a_run_has(tiny_file, name):
    check_against_a_run(ember.load(tiny_file(name, "f32"), 1))


def test_so_do_quantized_and_adapted_ones(tiny_file, tmp_path):
    check_against_a_run(ember.load(tiny_file("llama3", "q8_0")))
    for name, case in list(ADAPTERS.items())[:4]:
        model = ember.load(tiny_file(case[0], "f32"))
        adapted = model.with_adapter(write_case(name, tmp_path / name), 3)
        check_against_a_run(adapted)


def test_folded_weights_give_gpt2s_scores(tiny_file):
    model = ember.load(tiny_file("gpt2", "f32"))
    run, head = model.run(tiny.IDS[:6], ["1:before_layer", "1:scores"]), model.head(-1, 2)
    x = run["1:before_layer"] / np.sqrt(run["1:before_layer"].var(axis=1, keepdims=True) + 1e-5)
    scores = (x @ head.W_Q + head.b_Q) @ (x @ head.W_K + head.b_K).T / np.sqrt(len(head.b_Q))
    np.testing.assert_allclose(scores[-1], run["1:scores"][-1, 2], atol=2e-3)
    np.testing.assert_allclose(head.QK, head.W_Q @ head.W_K.T, atol=1e-6)
    np.testing.assert_allclose(head.OV, head.W_V @ head.W_O, atol=1e-6)


def test_unfolded_weights_are_the_checkpoints_own(tiny_file):
    """The file has Llama's queries and keys interleaved."""
    head = ember.load(tiny_file("llama3", "f32")).head(1, 4, fold_norms=False)
    shapes, size = tiny.layout("llama3")["shapes"], len(head.W_O)
    assert head.kv_head == 1
    for letter, number in {"q": 4, "k": 1, "v": 1, "o": 4}.items():
        stored = tiny.weight(key := f"model.layers.1.self_attn.{letter}_proj.weight", shapes[key])
        own = (stored if letter == "o" else stored.T)[:, number * size : (number + 1) * size]
        found = getattr(head, f"W_{letter.upper()}")
        np.testing.assert_array_equal(found.T if letter == "o" else found, own)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma3", "gemma4"])
@pytest.mark.parametrize("kind", "qkv")
def test_composition_is_the_dense_formula(tiny_file, name, kind):
    model = ember.load(tiny_file(name))
    found = research.composition_scores(model, kind).values
    layers = layers_with_heads(model)
    heads = [model.head(layer, head) for layer in layers for head in range(model.info.n_heads)]
    expected = np.full_like(found, np.nan)
    for a in heads:
        for b in heads:
            read = {"q": b.QK, "k": b.QK.T, "v": b.OV}[kind]
            score = np.linalg.norm(unit(a.OV) @ unit(read)) if a.layer < b.layer else 0
            expected[a.layer, a.head, b.layer, b.head] = score
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_composition_has_the_same_bits_on_every_cpu_and_budget(tiny_file):
    found = [
        research.composition_scores(load_at(level, tiny_file("gemma3")), "k", memory=memory)
        for level in LEVELS
        for memory in (1, None)
    ]
    assert len({each.values.tobytes() for each in found}) == 1


def test_what_has_no_head(model, tiny_file):
    hybrid, sharing = ember.load(tiny_file("qwen35")), ember.load(tiny_file("gemma4"))
    for ask, message in (
        (lambda: model.head(2, 0), "there is no layer 2"),
        (lambda: model.head(0, 6), "there is no head 6"),
        (lambda: model.head([0, 1], 0), "layer"),
        (lambda: hybrid.head(0, 0), "layer 0 is recurrent"),
        (lambda: sharing.head(-1, 0), "shares an earlier layer's"),
        (lambda: research.composition_scores(model, "o"), "one of q, k, v"),
    ):
        with pytest.raises(EmberError, match=message):
            ask()


def test_the_command(cli, model):
    flags = "--kind", "v", "--no-fold-norms", "--top", 1, "--save", "c.json", "--json", "o.json"
    code, out, err = cli("composition", "-m", model.path, *flags, prefix=())
    assert code == 0, err
    expected = research.composition_scores(model, "v", fold_norms=False).values
    assert research.load_result("c.json").values.tobytes() == expected.tobytes()
    assert out.split()[-1] == f"{expected.max():.4g}"


@pytest.mark.real
def test_gpt2s_induction_head_reads_the_previous_token_head(real_file):
    """The values are from a plain PyTorch model."""
    model = ember.load(real_file(GPT2, "f32"))
    head = model.head(5, 5)
    assert [*map(np.linalg.norm, (head.QK, head.OV))] == pytest.approx([21.540, 19.439], abs=1e-3)
    for kind, fold, largest in (
        ("k", True, {(4, 11): 0.0972, (4, 7): 0.0902, (1, 0): 0.0796}),
        ("k", False, {(4, 11): 0.0977}),
        ("q", True, {(3, 0): 0.0617}),
        ("v", True, {(4, 7): 0.0625}),
    ):
        into = research.composition_scores(model, kind, fold_norms=fold).values[:, :, 5, 5]
        found = {divmod(at, 12): into.flat[at] for at in np.argsort(-into, None)[: len(largest)]}
        assert found == pytest.approx(largest, abs=6e-5)
