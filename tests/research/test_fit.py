"""`research.fit` against a loop by hand, what it learns, and what it keeps when it fails."""

import math
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
import tiny
from helpers import LEVELS, assert_same_bits, load_at
from job_cases import bits, fitting
from sae_cases import exact_tensors, write_sae

import ember
from ember import EmberError, Role, research
from ember.experiments import (
    Add,
    Interchange,
    Knockout,
    LowRank,
    Noise,
    Patch,
    PerPrompt,
    ProjectOut,
    Scale,
    Zero,
)
from ember.research import Diverged, fit

PROMPTS = [tiny.IDS[start : start + 5 + start % 3] for start in range(0, 60, 10)]
METRIC, SITE, ZEROS = research.logit_difference(3, 7), "0:after_layer", np.zeros(96)
VECTOR = Add(SITE, ZEROS)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize("minimize", [False, True])
def test_against_adam_by_hand(model, minimize):
    metric, background = research.log_probability([5, 6]), Scale("1:heads", 0.5, heads=[2])
    vector, mean, square, history = ZEROS, 0, 0, []
    for step in range(1, 7):
        edits = [background, Add(SITE, vector, positions=slice(2, None))]
        found = model.gradients_batch(PROMPTS, metric, [SITE], experiment=edits)
        g = np.mean([x[SITE][2:].sum(0, "f8") + x.answer[SITE].sum(0, "f8") for x in found], 0)
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        move = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        vector = vector + (-0.02 if minimize else 0.02) * move
        history.append(np.mean([x.value for x in found]))
    edit, options = Add(SITE, ZEROS, positions=slice(2, None)), {"experiment": background}
    fitted = fit(model, PROMPTS, edit, metric, 6, rate=0.02, minimize=minimize, **options)
    np.testing.assert_allclose(fitted.history[:-1], history, 1e-5)
    np.testing.assert_allclose(fitted.edits[0].array, vector, 0, 1e-5)
    assert not edit.array.any()


@pytest.mark.parametrize(
    "name", ["gpt2", "gptneox", "llama", "gemma4", "gemma4_moe", "gpt_oss", "qwen35"]
)
@pytest.mark.parametrize("positions", [None, -1, [3]])
@pytest.mark.parametrize("stage", ["before_layer", "key", "heads", "pattern", "after_mlp"])
def test_each_step_has_the_bits_of_whole_runs(tiny_file, name, positions, stage):
    """The steps resume from a site and a position, which whole runs do not."""
    model, metric = ember.load(tiny_file(name, "f16")), research.log_probability([[5, 6], [9]])
    sites = model.expand_sites([f"*:{stage}"])
    # An earlier position reaches the metric only through a later layer.
    site, prompts, slopes = sites[len(sites) // 2 if positions != [3] else 0], PROMPTS[:2], []
    background = Scale("*:after_attention", 1.25)
    edit = Scale(site, np.ones(model.site_shape(site)[0]), positions=positions)
    short, long = (fit(model, prompts, edit, metric, n, experiment=background) for n in (1, 2))
    assert long.history[1] == short.history[1] != short.history[0]
    assert short.history[0] == math.fsum(short.baseline) / 2
    for found in model.gradients_batch(prompts, metric, site, experiment=background, capture=site):
        parts = [x[site] * x.activations[site] for x in (found, found.answer) if x]
        parts = parts if positions is None else [parts[0][np.ravel(positions)]]
        slopes += [x.reshape(*x.shape[:2], -1).sum((0, 2), "f8") for x in parts]
    slope = sum(slopes) / 2
    np.testing.assert_allclose(short.edits[0].factor, 1 + 0.025 * slope / (abs(slope) + 1e-8), 1e-3)


def test_layers_below_the_first_edit_run_once(model):
    seen = []
    hook = ember.hook("0:heads", lambda event, values: seen.append(len(values)))
    fit(model, PROMPTS, Add("1:mid_layer", ZEROS), METRIC, 20, experiment=hook)
    assert sum(seen) == 2 * sum(map(len, PROMPTS))  # Before the steps, and to measure the result.


def test_a_planted_vector_is_recovered(tiny_file):
    model, planted = ember.load(tiny_file("llama", "f32")), noise(96) / 4
    prompts = [tiny.IDS[start : start + 6] for start in range(0, 64, 4)]
    clean = model.run_batch(prompts, logits="all", experiment=Add(SITE, planted))
    metric = research.kl_divergence(slice(None))
    fitted = fit(
        model, prompts, VECTOR, metric, 150, minimize=True, clean=clean, held_out=4, rate=0.03
    )
    assert fitted.held_out.mean() < 1e-4 * fitted.baseline[-4:].mean()
    np.testing.assert_allclose(fitted.edits[0].array, planted, 0, 0.01)
    assert research.replay(fitted, model).ok


def test_a_sparse_mask_finds_the_heads_that_were_removed(tiny_file):
    model = ember.load(tiny_file("llama", "f32"))
    clean = model.run_batch(PROMPTS, experiment=Zero("0:heads", heads=[1, 4]))
    masks, metric = [Scale(f"{n}:heads", np.ones(6)) for n in (0, 1)], research.kl_divergence()
    fitted = fit(model, PROMPTS, masks, metric, minimize=True, clean=clean, sparsity=1e-4)
    assert [edit.factor.tolist() for edit in fitted.edits] == [[1, 0, 1, 1, 0, 1], [1] * 6]
    assert fitted.history[-1] == 0
    assert ((fitted.arrays[0].chances > 0.9) == fitted.arrays[0].values).all()
    costly = fit(model, PROMPTS, masks, metric, minimize=True, sparsity=100)
    assert not any(edit.factor.any() for edit in costly.edits)


def test_a_mask_of_features_and_a_metric_of_a_neuron(model, tmp_path):
    write_sae(tmp_path / "sae", exact_tensors(96), prepend_bos=False)
    spliced, metric = (
        model.splice(research.SAE.load(tmp_path / "sae")),
        research.activation("1:neurons", 5),
    )
    fitted = fit(spliced, PROMPTS, Scale("1:features", np.ones(192)), metric, 10)
    assert fitted.values.tolist() == [metric(spliced, p, fitted.edits) for p in PROMPTS]
    assert (np.diff(fitted.history) > 0).all()
    with pytest.raises(EmberError, match="reads 1:neurons, so an edit at 1:after_mlp cannot"):
        fit(model, PROMPTS, Add("1:after_mlp", ZEROS), metric)


def test_bases_stay_orthonormal_and_vectors_bounded(model):
    sources = model.run_batch([prompt[::-1] for prompt in PROMPTS], SITE)
    edits = [
        Interchange(SITE, noise(3, 96), sources, positions=-1),
        LowRank("1:heads", noise(2, 96)),
    ]
    edits += [ProjectOut("0:mid_layer", noise(2, 96), subspace=True), Add("1:mid_layer", ZEROS)]
    fitted = fit(model, PROMPTS, edits, METRIC, 30, max_norm=0.5)
    for basis in (fitted.edits[0].basis, fitted.edits[1].basis, fitted.edits[2].array):
        np.testing.assert_allclose(basis @ basis.T, np.eye(len(basis)), 0, 1e-6)
    assert np.linalg.norm(fitted.edits[3].array) == pytest.approx(0.5)
    assert fitted.history[-1] > fitted.history[0] + 1
    runs = model.run_batch(PROMPTS, experiment=fitted.edits)
    assert fitted.values.tolist() == list(map(METRIC, runs))


def test_each_array_has_its_own_rate(model):
    """Adam's first step moves every value by the rate."""
    edits = [VECTOR, LowRank("1:mid_layer", noise(1, 96)), Add("0:mid_layer", ZEROS)]
    fitted = fit(model, PROMPTS, edits, METRIC, 1, rate=[None, {"bias": 0.3}, 0])
    rows = np.concatenate([run[SITE][1:] for run in model.run_batch(PROMPTS, SITE)])
    vector, low_rank, fixed = fitted.edits
    assert np.median(abs(vector.array)) == pytest.approx(0.01 * np.sqrt((rows**2).mean()), 1e-4)
    assert abs(low_rank.bias) == pytest.approx(0.3)
    assert np.median(abs(low_rank.weight - edits[1].weight)) == pytest.approx(0.004, 1e-3)
    assert not fixed.array.any()


def test_held_out_prompts_are_only_measured(model):
    right, wrong = [3, 4, 5, 6, 7, 8], 9
    alone = fit(model, PROMPTS[:4], VECTOR, research.logit_difference(right[:4], wrong), 5)
    metric = research.logit_difference(right, wrong)
    counted = fit(model, PROMPTS, VECTOR, metric, 5, held_out=2)
    listed = fit(model, PROMPTS[:4], VECTOR, metric, 5, held_out=PROMPTS[4:])
    first, last = (research.logit_difference(each, wrong) for each in (right[:4], right[4:]))
    own = fit(model, PROMPTS[:4], VECTOR, first, 5, held_out=PROMPTS[4:], held_out_metric=last)
    assert bits(fit(model, PROMPTS, VECTOR, metric, 5, held_out=0.3)) == bits(counted)
    assert bits(counted) == bits(listed) == bits(own)
    assert_same_bits(counted.edits[0].array, alone.edits[0].array)
    expected = [
        research.logit_difference(right[n], 9)(model, PROMPTS[n], alone.edits) for n in (4, 5)
    ]
    assert counted.held_out.tolist() == expected
    assert np.mean(counted.interval()) == pytest.approx(counted.change[4:].mean())
    with pytest.raises(EmberError, match="give fit some held_out prompts"):
        alone.interval()


def test_batches_go_through_all_prompts_in_an_order_of_the_seed(model):
    first, again, other = (
        fit(model, PROMPTS, VECTOR, METRIC, 6, s, batch_size=2, rate=0) for s in (1, 1, 2)
    )
    for epoch in (first.history[:3], first.history[3:6]):
        assert epoch.mean() == pytest.approx(first.baseline.mean())
    assert first.history.tolist() == again.history.tolist() != other.history.tolist()
    assert first.history[:3].tolist() != first.history[3:6].tolist()


def test_roles_and_edits_for_some_prompts(chat_model):
    chats = [
        [{"role": "user", "content": x}, {"role": "assistant", "content": "in the rain"}]
        for x in ("the", "on a line")
    ]
    zeros, metric = np.zeros(chat_model.info.hidden_size), research.loss(Role("assistant"))
    edits = [Add("1:after_layer", zeros, positions=Role("user")), Noise("0:after_mlp", 0.01)]
    edits.append(Add("2:after_layer", zeros, positions=PerPrompt([[], [-3]])))
    short, long = (
        fit(chat_model, chats, edits, metric, n, minimize=True, memory=1) for n in (4, 5)
    )
    assert long.history[4] == short.history[4] < short.history[0]
    assert research.replay(short, chat_model).ok


@pytest.mark.cpu_only
@pytest.mark.parametrize("level", LEVELS)
def test_the_same_bits_at_every_level(model, level):
    assert bits(fitting(load_at(level, model.path, threads=3))) == bits(fitting(model))


def test_a_killed_fit_goes_on_from_its_last_whole_step(model, batches, tmp_path, capsys):
    expected, path = fitting(model, memory=1), tmp_path / "fit.checkpoint"
    n_batches = len(batches)
    batches.clear()
    batches.limit = 4 + 3 * 2 + 1  # The four prompts' own runs, and three and a half steps.
    with pytest.raises(KeyboardInterrupt):
        fitting(model, memory=1, checkpoint=path)
    batches.clear()
    batches.limit = None
    assert bits(fitting(model, memory=1, checkpoint=path, progress=True)) == bits(expected)
    assert len(batches) < n_batches - 3
    shown = capsys.readouterr().err
    assert "step(s) are reused" in shown
    assert "fitting: 100%" in shown
    assert bits(fitting(model, checkpoint=path)) == bits(expected)
    with pytest.raises(EmberError, match="is of a job with another"):
        fit(model, PROMPTS, VECTOR, METRIC, checkpoint=path)


def test_a_fit_that_diverges_keeps_its_last_good_step(model, tmp_path):
    arguments, path = (model, PROMPTS, VECTOR, METRIC), tmp_path / "fit.checkpoint"
    for _ in range(2):  # The second time from the checkpoint.
        with pytest.raises(Diverged, match=r"diverged at step (\d+).*Lower the rate") as caught:
            fit(*arguments, rate=6e5, checkpoint=path)
        kept = pickle.loads(pickle.dumps(caught.value)).fitted
        assert 1 < len(kept.history) < 100
        assert bits(kept) == bits(fit(*arguments, len(kept.history) - 1, rate=6e5))
    assert research.replay(kept, model).ok
    with pytest.raises(Diverged, match="step 1") as caught:
        fit(*arguments, 1, rate=1e300)
    assert not caught.value.fitted.edits[0].array.any()


def test_memory_grows_with_neither_steps_nor_prompts(model):
    def peak(n_prompts, steps):
        prompts = np.random.default_rng(0).integers(0, 300, (n_prompts, 60)).tolist()
        tracemalloc.start()
        fit(model, prompts, VECTOR, METRIC, steps, batch_size=4, memory=1 << 20)
        _, found = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return found

    least = min(peak(32, 3), peak(32, 3))
    assert peak(32, 60) < 1.05 * least
    assert peak(160, 3) - least < 128 * 60 * 96 * 4 / 10  # A tenth of those prompts' streams.


@pytest.mark.parametrize(
    ("edits", "options", "message"),
    [
        (Zero(SITE), {}, "none of the edits has an array"),
        (ember.hook(SITE, print), {}, "only ember's own edits"),
        (Add(SITE, PerPrompt(noise(6, 96))), {}, "one array is learned for all prompts"),
        (Add(SITE, np.zeros(95)), {}, r"shape \(95,\)"),
        (Add("1:after_layer", ZEROS, positions=[0]), {}, "does not depend on the edits"),
        (Add(SITE, ZEROS, positions=[6]), {}, "prompt 0 has no position 6"),
        (Add("after_logits", np.r_[-np.inf, np.zeros(306)]), {}, "cannot be learned"),
        (Add(SITE, np.full(96, 1e30)), {}, "as they were given.*too large"),
        (VECTOR, {"metric": research.kl_divergence()}, "give the runs to aim for as clean="),
        (VECTOR, {"metric": lambda logits: 0.0}, "cannot differentiate a function"),
        (VECTOR, {"metric": [METRIC] * 5 + [research.loss()]}, "one kind of metric"),
        (VECTOR, {"clean": [np.zeros(307)] * 6}, "clean= goes with kl_divergence"),
        (VECTOR, {"metric": research.kl_divergence(), "clean": [np.zeros(307)]}, "1 clean runs"),
        (VECTOR, {"held_out": 6}, "would leave none"),
        (VECTOR, {"held_out": PROMPTS[2:3]}, "held-out prompt 0 is also prompt 2"),
        (VECTOR, {"held_out_metric": METRIC}, "goes with a list of prompts"),
        (VECTOR, {"rate": -1}, "minimize=True"),
        (VECTOR, {"rate": [1, 2]}, "a list for the 1 edit"),
        (VECTOR, {"rate": {"basis": 1}}, "rate names 'basis'"),
        (VECTOR, {"sparsity": 1}, "sparsity is for a mask"),
        (VECTOR, {"max_norm": 0}, "max_norm must be above 0"),
        (VECTOR, {"batch_size": 0}, "batch_size"),
        (VECTOR, {"steps": 10**15}, "not enough memory"),
        (Scale(SITE, [1.0]), {"max_norm": 1}, "max_norm is for a vector"),
        (Scale("0:heads", np.ones(6), heads=[1, 2]), {"sparsity": 1}, "and no others"),
        ([Scale(SITE, [1.0]), Scale("0:mid_layer", [1.0])], {"rate": 1e10}, "diverged at step 1"),
        (Add(SITE, 0), {}, "none of the edits has an array"),
        (VECTOR, {"held_out": [2, 3]}, "cannot list the prompts' numbers"),
        (VECTOR, {"held_out": 1.5}, "held_out must be"),
        (Scale(SITE, [2.0]), {"sparsity": 1}, "between 0 and 1"),
        (VECTOR, {"experiment": ember.hook("1:heads", lambda *_: None)}, "cannot differentiate"),
    ],
)
def test_what_cannot_be_fitted(model, edits, options, message):
    with pytest.raises(EmberError, match=message):
        fit(model, PROMPTS, edits, **{"metric": METRIC} | options)


def test_a_source_tells_a_held_out_prompt_from_its_twin(model):
    sources = model.run_batch(PROMPTS[:2], SITE)
    edit = Patch(SITE, sources, keep=np.ones(96), positions=-1)
    assert len(fit(model, [PROMPTS[3]] * 2, edit, METRIC, 2, held_out=1).held_out) == 1


def test_noise_in_the_background_is_that_of_one_experiment_with_the_edits(model):
    prompts, background = [PROMPTS[0]] * 3, Noise("0:mid_layer", 0.3)
    first, second = model.run_batch([PROMPTS[3], PROMPTS[0][::-1]], SITE)
    edit = Interchange(SITE, np.ones(96), [first, second, first], positions=-1)
    fitted = fit(model, prompts, edit, METRIC, 2, experiment=background)
    runs = model.run_batch(prompts, experiment=[background, *fitted.edits])
    assert fitted.values.tolist() == list(map(METRIC, runs))


def test_edits_before_the_start_and_after_the_metric_do_no_harm(model):
    knockout, edit = Knockout("0", queries=-1, keys=[1]), Add("1:after_layer", ZEROS, positions=-1)
    short, long = (fit(model, PROMPTS, edit, METRIC, n, experiment=knockout) for n in (1, 2))
    assert short.history[1] == long.history[1]
    neuron = research.activation("0:neurons", 3)
    every, first = (
        fit(model, PROMPTS, Scale(x, np.ones(6)), neuron, 3) for x in ("*:heads", "0:heads")
    )
    assert_same_bits(every.edits[0].factor, first.edits[0].factor)


def test_a_rate_of_0_keeps_an_array_from_gates_and_bounds(model):
    edits = [
        Scale("0:after_mlp", [0.5]),
        Add(SITE, noise(96)),
        Scale("1:heads", np.ones(6)),
        VECTOR,
    ]
    fitted = fit(model, PROMPTS, edits, METRIC, 3, rate=[0, 0, None, None], sparsity=1, max_norm=1)
    assert fitted.edits[0].factor == 0.5
    assert_same_bits(fitted.edits[1].array, edits[1].array)


@pytest.mark.parametrize("seed", range(8))
def test_a_first_batch_without_a_slope_is_no_error(model, seed):
    edit = Add(SITE, ZEROS, positions=PerPrompt([[], [1], [2]]))
    assert fit(model, PROMPTS[:3], edit, METRIC, 3, seed, batch_size=1).edits[0].array.any()


def test_a_number_is_a_setting_and_an_edit_without_effect_is_named(model):
    edits = [Scale("0:heads", 0, heads=[1]), VECTOR, Add("1:after_layer", ZEROS, positions=[0])]
    with pytest.warns(UserWarning, match=r"does not depend on the edits \[2\]"):
        fitted = fit(model, PROMPTS, edits, METRIC, 3, rate=0.1)
    assert fitted.edits[0].factor == 0
    alone = fit(model, PROMPTS, VECTOR, METRIC, 3, rate=0.1, experiment=edits[0])
    assert_same_bits(fitted.edits[1].array, alone.edits[0].array)


@pytest.mark.parametrize("kind", [LowRank, partial(ProjectOut, subspace=True)])
def test_a_random_start_without_a_gradient_is_not_shown_as_learned(model, tmp_path, kind):
    start = np.random.default_rng(0).standard_normal((2, len(ZEROS)))
    edits = [kind("1:after_layer", start, positions=[0]), VECTOR]
    with pytest.warns(UserWarning, match="does not depend"):
        fit(model, PROMPTS, edits, METRIC, 20, rate=0.001).save(tmp_path / "fit.json")
    loaded = research.load_result(tmp_path / "fit.json")
    assert [row[0] for row in loaded.top(1000)] == [1] * len(ZEROS)
    assert len(research.compare_results(loaded, loaded).names) == len(ZEROS)
    assert "the values that it was given" in loaded._repr_html_()


def test_a_negative_sparsity_finds_the_few_heads_to_patch(tiny_file, tmp_path):
    model = ember.load(tiny_file("llama", "f32"))
    sources = model.run_batch([prompt[::-1] for prompt in PROMPTS], "0:heads")
    clean = model.run_batch(PROMPTS, experiment=Patch("0:heads", sources, heads=[4]))
    edit, metric = (
        Patch("0:heads", sources, keep=np.zeros(3), heads=[5, 4, 0]),
        research.kl_divergence(),
    )
    fitted = fit(model, PROMPTS, edit, metric, minimize=True, clean=clean, sparsity=-1e-4)
    assert {row.index: row.value for row in fitted.top(3)} == {"5": 1, "4": 0, "0": 1}
    fitted.to_html(tmp_path / "fit.html")
    for words in ("Lowering the KL", "The masks patch 1 of 3 entries", "0 at 4, and else 1"):
        assert words in (tmp_path / "fit.html").read_text()
    costly = fit(model, PROMPTS, edit, metric, minimize=True, clean=clean, sparsity=-100)
    assert costly.edits[0].keep.all()
