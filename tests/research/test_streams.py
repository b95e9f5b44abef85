"""Edits and jobs on models with several residual streams."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_same_bits
from job_cases import JOB_CASES
from result_cases import CLEAN, CORRUPT, ONE_METRIC
from sae_cases import random_tensors, write_sae

import ember
from ember import research
from ember.experiments import (
    Add,
    Cap,
    Interchange,
    LowRank,
    Patch,
    PerPrompt,
    ProjectOut,
    Replace,
    Scale,
    Zero,
)

PROMPT, SITE = CLEAN[0], "1:after_layer"
ROW = np.random.RandomState(0).standard_normal((3, 32)).astype("f4")
VECTOR = ROW[0]


@pytest.fixture(scope="module")
def model(tiny_file):
    return ember.load(tiny_file("qwen4_exp", "f32"))


@pytest.fixture(scope="module")
def shelving(tiny_file):
    return ember.load(tiny_file("inkling", "f32"))


def after(model, edit=None, prompt=PROMPT, site=SITE):
    return model.run(prompt, [site], experiment=edit)[site]


def test_edits_take_each_stream_or_the_chosen_ones(model):
    x, other = after(model), model.run(CORRUPT[0], [SITE])
    unit, is_last = VECTOR / np.linalg.norm(VECTOR), np.arange(3)[:, None] == 2
    along = (x @ unit)[..., None]
    for edit, expected in [
        (Zero(SITE, streams=-1), x * ~is_last),
        (Add(SITE, VECTOR), x + VECTOR),
        (Add(SITE, ROW, streams="all"), x + ROW),
        (Add(SITE, ROW.ravel()), x + ROW),
        (Add(SITE, ROW[:2], streams=[2, 0]), x + np.array([ROW[1], 0 * VECTOR, ROW[0]])),
        (Add(SITE, ROW, streams=[2]), x + ROW * is_last),
        (Replace(SITE, other[SITE]), other[SITE]),
        (Patch(SITE, other, streams=2), np.where(is_last, other[SITE], x)),
        (Scale(SITE, VECTOR), x * VECTOR),
        (Scale(SITE, ROW[:, :1]), x * ROW[:, :1]),
        (ProjectOut(SITE, VECTOR), x - along * unit),
        (ProjectOut(SITE, [VECTOR, -VECTOR], subspace=True), x - along * unit),
        (Cap(SITE, VECTOR, 0), x - np.maximum(along, 0) * unit),
        (
            Interchange(SITE, VECTOR, other, streams=2),
            x + is_last * ((other[SITE] @ unit)[..., None] - along) * unit,
        ),
        (
            research.mean_ablation(model, CORRUPT[:1], SITE),
            [other[SITE][0], *[other[SITE][1:].mean(axis=0)] * 4],
        ),
    ]:
        np.testing.assert_allclose(after(model, edit), expected, atol=1e-5, err_msg=repr(edit))


def test_where_streams_are_shelved_the_models_width_means_the_current_one(shelving):
    x, other = after(shelving), shelving.run(CORRUPT[0], [SITE])
    for make in [
        partial(Add, SITE, VECTOR),
        partial(Add, SITE, PerPrompt([VECTOR]), positions=slice(-2, None)),
        partial(Add, SITE, VECTOR[:2], neurons=[5, 3]),
        partial(Add, SITE, VECTOR, relative=0.5),
        partial(Replace, SITE, VECTOR),
        partial(ProjectOut, SITE, ROW, subspace=True),
        partial(Cap, SITE, VECTOR, -9),
        partial(Scale, SITE, VECTOR),
        partial(Patch, SITE, other, keep=VECTOR),
        partial(Interchange, SITE, ROW, other),
        partial(LowRank, SITE, VECTOR, bias=[1]),
    ]:
        found = after(shelving, make())
        assert_same_bits(found[:, :-1], x[:, :-1])
        assert_same_bits(found, after(shelving, make(streams=-1)))
        assert (found != x).any()
    assert_same_bits(after(shelving, Add(SITE, VECTOR, streams="all")), x + VECTOR)
    assert_same_bits(after(shelving, Patch(SITE, other)), other[SITE])

    current, vector = Add(SITE, VECTOR, streams=-1), research.ControlVector({1: VECTOR})
    swept = research.sweep(shelving, PROMPT, [vector.edits()], ONE_METRIC)
    assert swept.values[0, 0] == ONE_METRIC(shelving, PROMPT, current)
    edits = [Add(SITE, 0 * VECTOR)], [Add(SITE, 0 * VECTOR, streams=-1)]
    fits = (research.fit(shelving, [PROMPT], each, ONE_METRIC, 2) for each in edits)
    assert_same_bits(*(each.edits[0].array for each in fits))
    along = pytest.approx(x[-1, -1] @ VECTOR, abs=1e-4)
    assert research.projection(SITE, VECTOR)(shelving, PROMPT) == along
    assert research.activation(SITE, 7)(shelving.run(PROMPT, [SITE])) == x[-1, -1, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Add(SITE, ROW), 'pass streams="all"'),
        (lambda: Add(SITE, ROW, positions=-1), 'pass streams="all"'),
        (lambda: Add(SITE, ROW, positions=4), 'pass streams="all"'),
        (lambda: Cap(SITE, ROW, 1), 'pass streams="all"'),
        (lambda: Scale(SITE, [1, 0, 1]), r"\[streams, 1\]"),
        (lambda: Zero(SITE, streams=3), "no stream 3, only 0 to 2"),
        (lambda: Zero(SITE, streams=[2, -1]), "none twice"),
        (lambda: Zero("1:after_mlp", streams=0), "has no streams"),
    ],
)
def test_an_edit_that_does_not_fit_says_how_to_ask(model, make, message):
    with pytest.raises(ember.EmberError, match=message):
        after(model, make())


def test_a_model_with_one_stream_takes_no_axis_of_them(tiny_file):
    plain = ember.load(tiny_file("llama"))
    with pytest.raises(ember.EmberError, match="only one stream"):
        after(plain, Zero(SITE, streams=0))
    with pytest.raises(ember.EmberError, match=r"cannot use an array of shape \(1, 1, 96\)"):
        after(plain, Add(SITE, np.ones((1, 1, 96))))


def test_a_learned_array_follows_the_gradient_of_its_streams(model):
    found = model.gradients(PROMPT, ONE_METRIC, at=[SITE], capture=[SITE])
    gradient, terms = found[SITE], found[SITE] * found.activations[SITE]
    edits = [Add(SITE, 0 * VECTOR), Add(SITE, 0 * ROW[:1], streams=-1)]
    edits += [Scale(SITE, np.ones((3, 1))), Scale(SITE, np.ones(32))]
    shared, last, by_stream, by_column = research.fit(model, [PROMPT], edits, ONE_METRIC, 1).edits
    assert (np.sign(shared.array) == np.sign(gradient.sum(axis=(0, 1)))).all()
    assert (np.sign(last.array) == np.sign(gradient[:, -1].sum(axis=0))).all()
    assert ((by_stream.factor[:, 0] < 1) == (terms.sum(axis=(0, 2)) < 0)).all()
    assert ((by_column.factor < 1) == (terms.sum(axis=(0, 1)) < 0)).all()


def test_the_lens_is_the_model_without_its_later_layers(model):
    lens = research.logit_lens(model, PROMPT, "all")
    assert_same_bits(lens.logits[-1], model.run(PROMPT, logits="all").logits)
    silent = [Zero("2:after_attention"), Zero("2:after_mlp")]
    assert_same_bits(lens.logits[-2], model.run(PROMPT, logits="all", experiment=silent).logits)
    with pytest.raises(ember.EmberError, match=r"\[\.\.\., 3, 32\]"):
        model.unembed(VECTOR)


def test_the_lens_leaves_out_the_streams_that_have_yet_to_begin(shelving):
    """Copies of all streams leave a softmax's mix as it is. Zeros would dilute it."""
    lens, last = research.logit_lens(shelving, PROMPT), "-1:after_layer"
    first = after(shelving, site="0:before_layer")[-1, 0]
    expected = shelving.run(PROMPT, experiment=Replace(last, first, streams="all"))
    np.testing.assert_allclose(lens.logits[0], expected.logits, atol=1e-5)
    two = after(shelving)[-1]
    np.testing.assert_allclose(lens.logits[2, 0], shelving.unembed([*two, *two]), atol=1e-5)


def test_a_steering_vector_has_each_layers_streams(shelving, tmp_path):
    vector = research.steering_vector(shelving, CORRUPT[0], PROMPT, [1, -1])
    vector.save(tmp_path / "v.gguf")
    loaded = research.ControlVector.load(tmp_path / "v.gguf")
    for layer in vector.directions:
        site = f"{layer}:after_layer"
        steered = after(shelving, loaded.edits(1, layer, -1), site=site)[-1]
        np.testing.assert_allclose(steered, after(shelving, None, CORRUPT[0], site)[-1], atol=1e-4)


def test_an_sae_of_the_models_width_is_for_the_current_stream(model, shelving, tmp_path):
    tensors = random_tensors(32)
    sae = research.SAE.load(write_sae(tmp_path / "sae", tensors, "blocks.1.hook_resid_post"))
    with pytest.raises(ember.EmberError, match="96: its 3 streams side by side"):
        model.splice(sae)
    spliced, x = shelving.splice(sae), after(shelving)
    run = spliced.run(PROMPT, ["1:features"])
    assert_same_bits(run.logits, shelving.run(PROMPT).logits)
    features = np.maximum((x[:, -1] - tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"], 0)
    np.testing.assert_allclose(run["1:features"], features, atol=1e-4)
    x[:, -1] -= features @ tensors["W_dec"]
    np.testing.assert_allclose(
        after(spliced, Zero("1:features"), site="2:before_layer"), x, 0, 1e-4
    )


@pytest.mark.parametrize(
    "job", ["paths", "attribution", "circuit", "composition", "fitted-lens", "graph"]
)
def test_a_job_that_needs_a_plain_sum_is_refused(model, shelving, job):
    for each in (model, shelving):
        with pytest.raises(ember.EmberError, match="this model has several streams"):
            JOB_CASES[job](each)


def test_the_command_line_chooses_streams(model, shelving, cli, tmp_path):
    dump = "--ids", "-p", "11,52,203,7,99", "--dump-layers", tmp_path / "layers"
    cli("-m", model.path, *dump, "--edit", f"zero {SITE} streams=-1", prefix=())
    found = np.fromfile(tmp_path / "layers", "f4").reshape(3, 3, 32)
    assert_same_bits(found[1], after(model, Zero(SITE, streams=2))[-1])
    assert "different numbers of streams" in cli("-m", shelving.path, *dump, prefix=())[2]
