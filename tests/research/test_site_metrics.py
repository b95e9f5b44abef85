"""Metrics of a site: their values, gradients, sweeps, files and errors."""

import json
import warnings

import numpy as np
import pytest
import tiny
from circuit_cases import PAIRS
from sae_cases import random_tensors, write_sae
from tiny import IDS

import ember
from ember import Role, research
from ember.backends.cpu.backend import NativeSession
from ember.experiments import Add, Patch, PerPrompt, Scale, Zero
from ember.research import activation, projection

CLEAN, CORRUPT, _, _ = map(list, zip(*PAIRS, strict=True))
PROMPT = CLEAN[0]


def direction(model, site, seed=0):
    return np.random.RandomState(seed).normal(size=model.site_shape(site))


def readable(model):
    return [site for site in model.sites if None not in model.site_shape(site)]


def in_numpy(model, site, weights, prompt=PROMPT, experiment=None, positions=(-1,)):
    rows = model.run(prompt, [site], "all", experiment)[site][list(positions)]
    return (rows * weights).sum() / len(positions)


@pytest.fixture(scope="module")
def exact(tiny_file):
    return ember.load(tiny_file("gpt2", "f32"))


@pytest.fixture(scope="module")
def spliced(model, tmp_path_factory):
    folder = write_sae(tmp_path_factory.mktemp("sae"), random_tensors(96), prepend_bos=False)
    return model.splice(research.SAE.load(folder))


@pytest.mark.parametrize("name", ["llama", "gptneox", "gemma4", "qwen35", "qwen3moe"])
def test_every_site_is_read_after_its_edits_and_before_the_later_ones(tiny_file, name):
    model = ember.load(tiny_file(name), 1)
    sites = readable(model)
    background = Scale("0:after_attention", 1.5, positions=1)
    for place, site in enumerate(sites):
        if site.layer not in (None, 0, model.info.n_layers - 1):
            continue
        near = sites[max(0, place - 1) : place + 2]
        variants = [Scale(sites[0], 0.5, positions=-2), *(Scale(at, 0.5) for at in near)]
        runs = [model.run(PROMPT, [site], experiment=[background, each]) for each in variants]
        index = np.unravel_index(np.abs(runs[0][site][-1]).argmax(), runs[0][site][-1].shape)
        metric = activation(site, index)
        found = research.sweep(model, [PROMPT], variants, metric, background).values[0]
        assert found.tolist() == [run[site][-1][index] for run in runs], site
        assert found.tolist() == list(map(metric, runs))


@pytest.mark.parametrize("site", ["0:before_layer", "0:after_layer", "1:key"])
def test_a_recurrent_model_stops_early_on_the_reference_backend(tiny_file, site):
    model = ember.load(tiny_file("qwen35", "f32"), backend="reference")
    weights, edit = direction(model, site), Scale("0:before_layer", 2, positions=[5, -1])
    expected = in_numpy(model, site, weights, experiment=edit)
    assert projection(site, weights)(model, PROMPT, edit) == pytest.approx(expected, abs=1e-4)


def test_a_projection_is_the_plain_dot_product_and_a_mean_over_positions(model):
    weights = 7 * direction(model, "1:heads")
    run = model.run(PROMPT, ["1:heads"], "none")
    for position, listed in [(-1, [8]), (0, [0]), ([5, 2], [5, 2]), (slice(6, None), [6, 7, 8])]:
        metric = projection("-1:heads", weights, position=position)
        expected = in_numpy(model, "1:heads", weights, positions=listed)
        assert metric(model, PROMPT) == metric(run) == pytest.approx(expected, rel=1e-12)
    assert projection("1:heads", weights.ravel())(run) == projection("1:heads", weights)(run)
    [part] = model.run_batch([PROMPT], ["1:heads"], positions=[8, 6, 7])
    before, weights[...] = metric(run), 0
    assert metric(part) == before


def test_each_prompt_can_have_its_own_index_direction_and_position(model):
    runs, at = model.run_batch(CLEAN, ["0:query"]), [2, -1, 4]
    indices, weights = [(0, 1), (2, -1), (1, 5)], [direction(model, "0:query", n) for n in range(3)]
    rows = [run["0:query"][position] for run, position in zip(runs, at, strict=True)]
    metric = activation("0:query", PerPrompt(indices), position=PerPrompt(at))
    expected = [row[index] for row, index in zip(rows, indices, strict=True)]
    assert research.sweep(model, CLEAN, [None], metric).baseline.tolist() == expected
    assert [each.value for each in model.gradients_batch(CLEAN, metric, "0:query")] == expected
    metric = projection("0:query", PerPrompt(weights), position=PerPrompt(at))
    expected = (np.array(rows) * weights).sum(axis=(1, 2))
    np.testing.assert_allclose(research.sweep(model, CLEAN, [None], metric).baseline, expected)


def test_a_role_chooses_the_positions(chat_model):
    chat = [{"role": "user", "content": "a the"}, {"role": "assistant", "content": "in on"}]
    [run] = chat_model.run_batch([chat], ["0:neurons"], positions=Role("user"))
    found = activation("0:neurons", 3, position=Role("user"))(chat_model, chat)
    assert found == pytest.approx(run["0:neurons"][:, 3].mean(dtype=float), rel=1e-12)


@pytest.mark.parametrize("site", ["0:heads", "1:key", "1:neurons", "before_logits"])
def test_gradients_are_finite_differences(exact, site):
    weights, edit = direction(exact, site), Scale(site, 0.5)
    metric = projection(site, weights, position=[3, -1])
    found = exact.gradients(PROMPT, metric, ["0:before_layer", "after_logits"], experiment=edit)
    assert found.value == metric(exact, PROMPT, edit)
    step = np.random.RandomState(1).normal(size=found["0:before_layer"].shape) * 1e-3
    up, down = (
        in_numpy(
            exact, site, weights, PROMPT, [Add("0:before_layer", x, axes="all"), edit], [3, -1]
        )
        for x in (step, -step)
    )
    assert (found["0:before_layer"] * step).sum() == pytest.approx((up - down) / 2, rel=0.02)
    assert not found["after_logits"].any()


def test_an_activations_gradient_at_its_own_site_marks_it(exact):
    found = exact.gradients(PROMPT, activation("0:heads", (1, 2), position=4), ["*:heads"])
    assert np.argwhere(found["0:heads"]).tolist() == [[4, 1, 2]]
    assert found["0:heads"][4, 1, 2] == 1
    assert not found["1:heads"].any()


def test_patching_and_ablation_have_the_bits_of_separate_runs(model):
    metric = activation("0:neurons", 5)
    patched = research.patch_sweep(model, CLEAN, CORRUPT, metric=metric)
    ablated = research.ablation_sweep(model, CLEAN, metric=metric)
    donor = model.run(CLEAN[1], ["*:heads"])
    for layer, head in np.ndindex(patched.values.shape[1:]):
        site = f"{layer}:heads"
        run = model.run(CORRUPT[1], ["0:neurons"], experiment=Patch(site, donor, heads=[head]))
        assert patched.values[1, layer, head] == run["0:neurons"][-1, 5]
        run = model.run(CLEAN[1], ["0:neurons"], experiment=Zero(site, heads=[head]))
        assert ablated.values[1, layer, head] == run["0:neurons"][-1, 5]
    assert patched.change[0].all()
    assert patched.metric == "activation at 0:neurons[5]"


@pytest.mark.parametrize("over", ["heads", "mlp"])
def test_estimates_are_changes_times_gradients(exact, over):
    metric, site = activation("0:after_layer", 5), "0:heads" if over == "heads" else "0:after_mlp"
    options = {"metric": metric, "layers": [1, 0]}
    found = research.attribution_patching(exact, CLEAN[0], CORRUPT[0], over, **options)
    assert found.rule == "exact"
    base = exact.gradients(CORRUPT[0], metric, [site], capture=[site])
    terms = (exact.run(CLEAN[0], [site])[site] - base.activations[site]) * base[site]
    expected = terms.sum(axis=(0, 2)) if over == "heads" else terms.sum(axis=1)
    np.testing.assert_allclose(found.change, [0 * expected, expected], atol=1e-6)
    options["layers"] = 1
    assert not research.attribution_patching(
        exact, PROMPT, CORRUPT[0], over, **options
    ).change.any()


def test_saliency_and_integrated_gradients(exact):
    metric, at = activation("1:neurons", 3), "0:before_layer"
    base = exact.gradients(PROMPT, metric, [at], capture=[at])
    expected = (base[at] * base.activations[at]).sum(axis=1)
    np.testing.assert_allclose(research.saliency(exact, PROMPT, metric).scores, expected, atol=1e-6)
    good, bad = (exact.run(x, ["1:neurons"])["1:neurons"][-1, 3] for x in (PROMPT, CORRUPT[0]))
    found = research.integrated_gradients(exact, PROMPT, metric, CORRUPT[0])
    assert found.scores.sum() == pytest.approx(good - bad, rel=0.02)


@pytest.mark.parametrize(
    ("site", "frozen"),
    [
        ("1:neurons", ["0:after_mlp", "1:heads"]),
        ("1:after_mlp", ["0:after_mlp", "1:heads"]),
        ("1:after_attention", ["0:after_mlp"]),
    ],
)
def test_a_path_ends_in_the_part_that_the_metric_reads(model, site, frozen):
    metric = activation(site, 5)
    found = research.path_patch(model, PROMPT, CORRUPT[0], metric=metric, freeze_mlps=True)
    good, bad = (model.run(x, ["*:heads", "0:after_mlp"]) for x in (PROMPT, CORRUPT[0]))
    edits = [Patch("0:heads", bad, heads=[1]), *(Patch(at, good) for at in frozen)]
    assert found.values[0, 0, 1] == model.run(PROMPT, [site], experiment=edits)[site][-1, 5]
    assert found.change[0, 1] != 0
    assert f"each head to\n{site}" in found._title()


def test_a_path_through_receivers_has_the_bits_that_it_has_for_the_logits(model):
    to = [("1:query", 0), ("1:value", 0)]
    found = research.path_patch(model, CLEAN, CORRUPT, to, metric=activation("after_logits", 7))
    plain = research.path_patch(model, CLEAN, CORRUPT, to, metric=lambda logits: logits[7])
    assert found.values.tobytes() == plain.values.tobytes()


def test_a_hook_is_called_at_a_site_that_does_not_lead_to_the_metric(model):
    kept = {}

    def carry(event, values):
        if event.site == "1:query":
            kept["largest"] = values.max(axis=(1, 2), keepdims=True)
        else:
            values *= kept.pop("largest")

    hook, metric = ember.hook(["1:query", "1:value"], carry), activation("1:value", (0, 1))
    assert metric(model, PROMPT, hook) == metric(model.run(PROMPT, ["1:value"], experiment=hook))


def test_edits_after_the_site_are_counted_and_change_nothing(model):
    metric, late = activation("0:neurons", 5), Zero("1:heads")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        variants = [late, [Scale("0:neurons", 2), late], ember.hook("1:heads", lambda *_: None)]
        found = research.sweep(model, CLEAN, variants, metric, Zero("after_logits"))
    assert (found.values == found.baseline[:, None] * [1, 2, 1]).all()


def test_no_job_runs_a_later_layer(model, monkeypatch):
    layers, begin = set(), NativeSession.begin

    def logged(*arguments):
        found = begin(*arguments)
        layers.update(op.layer for wave in found.schedule.waves for op, _ in wave)
        return found

    monkeypatch.setattr(NativeSession, "begin", logged)
    metric = activation("0:neurons", 5)
    metric(model, PROMPT, Zero("1:heads"))
    model.gradients(PROMPT, metric, ["*:before_layer"])
    research.sweep(model, CLEAN, [[Zero("0:heads"), Zero("1:heads")]], metric)
    research.ablation_sweep(model, CLEAN, metric=metric)
    for job in (research.patch_sweep, research.attribution_patching, research.path_patch):
        job(model, CLEAN, CORRUPT, metric=metric)
    research.find_circuit(model, CLEAN, CORRUPT, metric=metric, steps=2).run()
    research.direct_attribution(model, CLEAN, activation("0:after_layer", 5))
    assert layers - {None} == {0}


def test_a_feature_is_a_metric(spliced):
    index = int(spliced.run(PROMPT, ["1:features"])["1:features"][-1].argmax())
    metric = activation("1:features", index)
    found = research.ablation_sweep(spliced, PROMPT, metric=metric)
    run = spliced.run(PROMPT, ["1:features"], experiment=Zero("0:heads", heads=[2]))
    assert found.values[0, 0, 2] == run["1:features"][-1, index]
    slope = spliced.gradients(PROMPT, metric, ["1:before_layer"])["1:before_layer"]
    np.testing.assert_allclose(slope[-1], random_tensors(96)["W_enc"][:, index], atol=1e-6)
    own = research.ablation_sweep(spliced, PROMPT, "features", metric=metric)
    assert np.flatnonzero(own.change).tolist() == [index]


@pytest.mark.parametrize(
    "site", ["0:before_layer", "1:before_layer", "1:mid_layer", "0:after_layer"]
)
def test_direct_attribution_splits_a_projection_of_the_stream(exact, site):
    weights, edit = direction(exact, site), [Scale(site, 2), Scale("0:after_mlp", 3)]
    found = research.direct_attribution(exact, PROMPT, projection(site, weights), edit)
    parts = found.embedding + found.heads.sum() + found.mlps.sum() + found.other + found.edits
    assert parts == pytest.approx(in_numpy(exact, site, weights, experiment=edit))
    assert found.total == pytest.approx(parts)
    assert found.embedding == pytest.approx(2 * in_numpy(exact, "0:before_layer", weights))
    mlp = 0 if site == "0:before_layer" else 6 * in_numpy(exact, "0:after_mlp", weights)
    assert found.mlps[0].tolist() == pytest.approx([mlp, 0], rel=1e-5)
    assert found.heads[0, 1].any() == (site == "1:mid_layer")
    assert f"projection at {site}" in found._effect().legend
    unit = research.direct_attribution(exact, PROMPT, activation(site, 4))
    assert unit.total == exact.run(PROMPT, [site])[site][-1, 4]


def test_results_are_saved_replayed_compared_and_resumed(model, tiny_file, tmp_path):
    weights = [direction(model, "1:heads", seed) for seed in (0, 1, 0)]
    metrics = [
        activation("-1:heads", (1, -1)),
        projection("1:heads", PerPrompt(weights), position=slice(2, None)),
        [activation("1:heads", (0, 0)), *(projection("1:heads", x) for x in weights[:2])],
    ]
    for number, metric in enumerate(metrics):
        found = research.patch_sweep(model, CLEAN, CORRUPT, metric=metric)
        found.save(path := tmp_path / f"{number}.json")
        assert research.replay(path, model)
        assert research.compare_results(path, tiny_file("llama", "f32")).correlation > 0.99
    assert len(json.loads(path.read_text())["metrics"]["metric"]["directions"]) == 2
    research.load_result(tmp_path / "0.json").to_html(page := tmp_path / "page.html")
    assert "1:heads[1, 15]" in page.read_text()
    options = {"checkpoint": tmp_path / "checkpoint"}
    research.patch_sweep(model, CLEAN, CORRUPT, metric=projection("1:heads", weights[0]), **options)
    with pytest.raises(ember.EmberError, match=r"another|other"):
        metric = projection("1:heads", weights[1])
        research.patch_sweep(model, CLEAN, CORRUPT, metric=metric, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"direction": 1}, "has no direction 1"), ({"site": "0:heads"}, "read several sites")],
)
def test_a_damaged_metric_is_refused(model, tmp_path, change, message):
    metric = projection("1:heads", direction(model, "1:heads"))
    research.sweep(model, CLEAN, [None], metric).save(path := tmp_path / "a.json")
    document = json.loads(path.read_text())
    document["metrics"]["metric"]["by_prompt"][0] |= change
    path.write_text(json.dumps(document))
    with pytest.raises(ember.EmberError, match=message):
        research.load_result(path)


def sweep(model, metric):
    return research.sweep(model, CLEAN, [None], metric)


NEURON = activation("0:neurons", 1)
ERRORS = {
    "axis of keys": lambda m: activation("0:pattern", 1),
    "in an encoder": lambda m: projection("vision.0:heads", [1]),
    "reads one site": lambda m: activation("*:neurons", 1),
    "a site is a string": lambda m: activation(3, 1),
    "layer must be": lambda m: sweep(m, activation("9:neurons", 1)),
    "splice an SAE": lambda m: sweep(m, activation("1:features", 1)),
    "no index 160, only 0 to 159": lambda m: sweep(m, activation("0:neurons", 160)),
    "no head 9": lambda m: sweep(m, activation("0:heads", (9, 0))),
    "a head and a number": lambda m: sweep(m, activation("0:heads", 1)),
    "is one number": lambda m: sweep(m, activation("0:neurons", (1, 2))),
    "write PerPrompt": lambda m: activation("0:neurons", [1, 2]),
    "must be a whole number": lambda m: activation("0:neurons", (1.5,)),
    "3 prompt.s., but 2 indices": lambda m: sweep(m, activation("0:neurons", PerPrompt([1, 2]))),
    r"\[160\], and not \[3, 160\]": lambda m: sweep(m, projection("0:neurons", np.ones((3, 160)))),
    "finite numbers": lambda m: projection("0:neurons", [np.nan]),
    "prompt 1: there is no position 6": lambda m: sweep(m, activation("0:neurons", 1, position=6)),
    "cannot be None": lambda m: activation("0:neurons", 1, position=None),
    r"capture=\['0:neurons'\]": lambda m: NEURON(m.run(PROMPT)),
    "needs a run": lambda m: NEURON(np.zeros(tiny.VOCAB_SIZE)),
    "not captured position 8": lambda m: NEURON(m.run_batch([PROMPT], "0:neurons", positions=0)[0]),
    "not 0:neurons and the logits": lambda m: sweep(m, [NEURON, NEURON, research.loss()]),
    "a metric is logit_difference": lambda m: sweep(m, activation),
    "values at 0:neurons are not finite": lambda m: NEURON(
        m, PROMPT, ember.hook("0:neurons", lambda _, values: values.fill(np.inf))
    ),
    "use attribution_patching": lambda m: research.direct_attribution(m, PROMPT, NEURON),
    "cannot be 0:scores": lambda m: m.run_variants([IDS], [], output="0:scores"),
    "continuations": lambda m: m.run_variants([IDS], [], continuations=[[1]], output="0:key"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(model, message):
    with pytest.raises(ember.EmberError, match=message):
        ERRORS[message](model)
