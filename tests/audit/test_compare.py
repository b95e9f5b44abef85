import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import GPT2, mean_kl, rewrite

import ember
from ember.research import compare

IDS = tiny.IDS[:20]


def with_a_fault(source, path, tensor, factor=1.5):
    weights = ember.load(source)._parts.file.tensors[tensor].dequantize(slice(None)).copy()
    weights[::3] *= factor
    return rewrite(source, path, tensors={tensor: weights})


def test_the_figures_are_their_definitions(tiny_file):
    a, b = ember.load(tiny_file("llama", "f32")), ember.load(tiny_file("llama", "q8_0"))
    result = compare(a, b, IDS)
    x, y = (model.run(IDS, model.sites, "all") for model in (a, b))
    assert [site.site for site in result.sites] == list(a.sites)
    for site in result.sites:
        both = [run[site.site].astype(np.float64) for run in (x, y)]
        u, v = (each[0][each[0] > -np.inf] for each in both)  # Scores of the keys that are seen.
        assert site.first_position_error == pytest.approx(np.linalg.norm(u - v) / np.linalg.norm(u))
        u, v = (each[1:][each[1:] > -np.inf] for each in both)
        assert site.relative_error == pytest.approx(np.sqrt(((u - v) ** 2).sum() / (u**2).sum()))
        assert 1 - site.cosine == pytest.approx(
            1 - u @ v / np.linalg.norm(u) / np.linalg.norm(v), rel=1e-4
        )
    assert result.mean_kl == pytest.approx(mean_kl(x.logits, y.logits))
    assert result.top1_agreement == (x.logits.argmax(1) == y.logits.argmax(1)).mean()


@pytest.mark.parametrize(
    ("name", "tensor", "part"),
    [
        ("llama", "blk.0.attn_v.weight", "layer 0 attention"),
        ("gpt2", "blk.0.ffn_up.weight", "layer 0 MLP"),
        ("gemma3", "blk.2.ffn_down.weight", "layer 2 MLP"),
        ("gemma4", "blk.1.proj.weight", "layer 1 remainder"),
        ("gemma4", "blk.1.attn_v.weight", "layer 1 attention"),
        ("qwen2", "output.weight", "output head"),
    ],
)
def test_a_planted_fault_is_first_and_nothing_inherits_it(tiny_file, tmp_path, name, tensor, part):
    source = tiny_file(name, "f32")
    faulty = ember.load(with_a_fault(source, tmp_path / "m.gguf", tensor))
    result = compare(ember.load(source), faulty, IDS, attribute=True)
    first, *others = result.parts
    assert first.part == part
    assert first.answer_kl > 0
    assert not any(other.own_error for other in others)
    if part != "layer 1 attention":  # In Gemma 4 that fault also spreads through the shared cache.
        assert first.answer_kl == pytest.approx(result.kl[-1])


def test_a_fault_at_position_0_alone_is_found(cli, tiny_file, tmp_path):
    source = tiny_file("gpt2", "f32")
    table = ember.load(source).weights["position_embd.weight"].copy()
    table[0] += np.linspace(-1, 1, table.shape[1], dtype=np.float32)
    faulty = rewrite(source, tmp_path / "m.gguf", tensors={"position_embd.weight": table})
    result = compare(ember.load(source), ember.load(faulty), IDS[:4], ["0:before_layer"], True)
    [site], part = result.sites, result.parts[0]
    assert (site.relative_error, site.cosine, part.part, part.own_error) == (0, 1, "embedding", 0)
    assert site.first_position_error == part.first_position_error > 0.1
    assert part.answer_kl > 0
    flags = "--sites", "0:before_layer", "--site-tolerance", 0.1, "--no-attribution"
    code, _, err = cli("compare", source, faulty, *flags, prefix=())
    assert (code, "above the site tolerance" in err) == (1, True)


@pytest.mark.real
def test_gpt2s_first_position_does_not_hide_the_error_of_the_others(real_file):
    models = [ember.load(real_file(GPT2, kind)) for kind in ("f32", "q8_0")]
    prompt = "When John and Mary went to the shops, John gave the bag to"
    [site] = compare(*models, prompt, ["3:after_layer"]).sites
    assert site.relative_error == pytest.approx(0.0073, abs=1e-4)


def test_a_planted_fault_stands_out_from_quantization_noise(tiny_file, tmp_path):
    faulty = with_a_fault(tiny_file(), tmp_path / "m.gguf", "blk.0.ffn_down.weight", 1.1)
    result = compare(ember.load(tiny_file("llama", "f16")), ember.load(faulty), IDS, [], True)
    assert result.parts[0].part == "layer 0 MLP"


def test_the_command_on_two_backends_and_two_files(cli, model, tiny_file):
    code, out, _ = cli("compare", model.path, "--json", "same.json", prefix=())
    report = json.loads(Path("same.json").read_text())
    assert (code, report["passed"], report["parts"]) == (0, True, None)
    assert (report["reference"]["backend"], report["other"]["backend"]) == ("reference", "native")
    assert 0 < report["mean_kl"] < 1e-7
    assert all(site in out for site in model.sites)

    files = ["compare", tiny_file("llama", "f16"), model.path, "--sites", "*:heads, after_logits"]
    code, out, err = cli(*files, "--tolerance", 1e-5, prefix=())
    assert code == 1
    assert "above the tolerance" in err
    assert "layer 1 MLP" in out
    assert cli(*files, "--tolerance", 0.1, prefix=())[0] == 0
    assert "0:heads" in cli(*files, "--tolerance", 0.1, "--site-tolerance", 1e-4, prefix=())[2]


def test_the_first_value_that_is_not_finite(cli, model):
    weight = np.ones(96, np.float32)
    weight[7] = np.inf
    broken = rewrite(model.path, Path("m.gguf"), tensors={"blk.1.ffn_norm.weight": weight})
    code, out, err = cli(
        "compare", model.path, broken, "--tolerance", "inf", "--json", "r", prefix=()
    )
    assert code == 1
    assert "not finite is at 1:mlp_input" in err
    assert "other, at (0, 0)" in out
    assert (
        json.loads(Path("r").read_text(), parse_constant=pytest.fail)["parts"][0]["part"]
        == "layer 1 MLP"
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("gpt2", "architecture"), ("llama3", "0:before_layer")]
)
def test_models_of_different_shapes(model, tiny_file, name, cause):
    with pytest.raises(ember.EmberError, match=f"cannot be compared: {cause} is"):
        compare(model, ember.load(tiny_file(name)), IDS)
