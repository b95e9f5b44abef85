"""Attribution, the lens and steering must show what an experiment or a template did."""

import numpy as np
import pytest
import tiny
from helpers import Probe, assert_same_bits

import ember
from ember.experiments import Add, Edits, Patch, ProjectOut, Scale, Zero, ZeroLayerOutput
from ember.research import (
    ControlVector,
    direct_attribution,
    logit_difference,
    logit_lens,
    steering_vector,
)

PROMPTS, METRIC = [tiny.IDS[:7], tiny.IDS[20:24]], logit_difference(5, 6)
VECTOR = np.random.default_rng(0).standard_normal(96).astype(np.float32)


@pytest.fixture(scope="module")
def exact(tiny_file):
    return ember.load(tiny_file("llama", "f32"))


def readout(model, experiment):
    """For each prompt, the vector whose product with the last residual is the logit difference."""
    runs = model.run_batch(PROMPTS, ["1:after_layer"], experiment=experiment)
    x = np.array([run["1:after_layer"][-1] for run in runs], np.float64)
    right, wrong = model.weights.rows("token_embd.weight", [5, 6]).astype(np.float64)
    scale = np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5)
    return (right - wrong) * model.weights["output_norm.weight"] / scale, runs


def attributed(model, experiment):
    result, (_, runs) = (
        direct_attribution(model, PROMPTS, METRIC, experiment),
        readout(model, experiment),
    )
    expected = [run.logits[0, 5] - run.logits[0, 6] for run in runs]
    np.testing.assert_allclose(result.total, expected, atol=1e-5)
    np.testing.assert_allclose(result.other, 0, atol=1e-5)  # This model has no biases.
    return result


@pytest.mark.parametrize(
    "experiment", [ZeroLayerOutput(1, "attention"), Edits(Zero("1:after_attention"))]
)
def test_heads_that_are_cut_off_get_nothing(exact, experiment):
    result = attributed(exact, experiment)
    assert not result.heads[:, 1].any()
    assert result.heads[:, 0].all()
    assert not result.edits.any()


@pytest.mark.parametrize(
    "site", ["0:before_layer", "0:after_attention", "0:mid_layer", "1:before_layer", "1:after_mlp"]
)
def test_what_an_edit_adds_is_its_own_term(exact, site):
    for experiment in (
        Edits(Add(site, VECTOR)),
        Probe([site], lambda _, values: np.add(values, VECTOR, out=values)),
    ):
        expected = readout(exact, experiment)[0] @ VECTOR
        np.testing.assert_allclose(attributed(exact, experiment).edits, expected, atol=1e-5)


def test_a_scaled_or_projected_branch(exact):
    experiment = Edits([Scale("1:after_attention", 0.25), ProjectOut("1:after_attention", VECTOR)])
    runs = exact.run_batch(PROMPTS, ["1:heads"])
    weight = exact.weights["blk.1.attn_output.weight"].reshape(96, 6, 16)
    outputs = 0.25 * np.einsum("phd,ohd->pho", [run["1:heads"][-1] for run in runs], weight)
    outputs -= (outputs @ VECTOR / (VECTOR @ VECTOR))[..., None] * VECTOR
    expected = np.einsum("pho,po->ph", outputs, readout(exact, experiment)[0])
    result = attributed(exact, experiment)
    np.testing.assert_allclose(result.heads[:, 1], expected, atol=1e-5)
    np.testing.assert_allclose(result.edits, 0, atol=1e-5)


def test_a_patched_stream_hides_all_before_it(exact):
    other = exact.run(tiny.IDS[30:37], ["0:after_layer"])
    result = attributed(exact, Edits(Patch("0:after_layer", other)))
    assert not (result.embedding.any() or result.heads[:, 0].any() or result.mlps[:, 0].any())
    assert result.edits.all() and result.mlps[:, 1].all()


def test_an_edit_after_the_last_layer(exact):
    experiment = Edits([Zero("before_logits", neurons=range(40)), Add("before_logits", VECTOR)])
    assert attributed(exact, experiment).edits.all()
    for positions, rows in (("last", [6]), ([1, 4], [1, 4])):
        expected = exact.run(PROMPTS[0], (), "all", experiment).logits[rows]
        assert_same_bits(logit_lens(exact, PROMPTS[0], positions, experiment).logits[-1], expected)
    with pytest.raises(ember.EmberError, match="ends before after_logits"):
        direct_attribution(exact, PROMPTS, METRIC, Edits(Zero("after_logits")))


def test_attribution_is_one_call(exact):
    probe, edits = Probe(["0:heads"]), Edits(Zero("0:heads", heads=[0]))
    for experiment in (probe, edits):
        direct_attribution(exact, [tiny.IDS[:60]] * 6, METRIC, experiment)
    assert len(probe.seen) > 1
    assert sorted({int(n) for event, _ in probe.seen for n in event.sequences}) == [*range(6)]
    assert edits.firings == [6]


def test_a_result_that_is_not_finite_is_an_error(exact):
    for site in ("0:after_mlp", "before_logits"):
        with pytest.raises(ember.EmberError, match="not finite"):
            direct_attribution(exact, PROMPTS, METRIC, Probe([site], lambda _, x: x.fill(np.nan)))


@pytest.mark.parametrize("from_a_file", [False, True])
def test_steering_in_a_chat_templates_both_sides(cli, chat_model, tmp_path, from_a_file):
    (tmp_path / "in.csv").write_text("positive,negative\nyes,no\n")
    sides = ["--input", "in.csv"] if from_a_file else ["--positive", "yes", "--negative", "no"]
    flags = "-m", chat_model.path, "--chat", "--save-vector", "v.gguf"
    assert cli("steer", *flags, *sides, prefix=())[0] == 0
    ids = [chat_model.tokenize_chat([{"role": "user", "content": text}]) for text in ("yes", "no")]
    expected = steering_vector(chat_model, *ids).directions
    assert_same_bits(ControlVector.load(tmp_path / "v.gguf").directions[3], expected[3])
