"""Gradients against finite differences of the float64 reference, and their bits."""

import numpy as np
import pytest
import tiny
from helpers import LEVELS, Probe, assert_same_bits, load_at

import ember
from ember import research
from ember.experiments import Add, Noise, Patch, PerPrompt, ProjectOut, Scale, Zero, ZeroLayerOutput

IDS = tiny.IDS[:9]
FAMILIES = ["gpt2", "llama", "qwen2", "qwen3", "gemma3", "gemma4", "gemma4_k_is_v", "qwen3moe"]
FAMILIES += ["qwen35"]
METRIC = research.logit_difference(3, 7)


def relative_error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def slope_along(model, metric, site, direction, experiment=None):
    """By central differences."""
    step = 2e-3

    def moved(sign):
        def move(event, values):
            values += sign * step * direction[event.positions][..., : values.shape[-1]]

        return metric(model, IDS, [experiment, ember.hook(site, move)])

    return (moved(1) - moved(-1)) / (2 * step)


def check_by_differences(model, metric, sites, experiment=None):
    g, rng = model.gradients(IDS, metric, sites, experiment=experiment), np.random.default_rng(0)
    assert g.value == pytest.approx(metric(model, IDS, experiment), rel=1e-6)
    parts = [g, g.answer] if g.answer else [g]
    for site in g.captures:
        gradient = np.concatenate([part[site] for part in parts])
        n_tokens = sum(len(part.tokens) for part in parts)
        direction = rng.standard_normal((n_tokens, *gradient.shape[1:]))
        expected = slope_along(model, metric, site, direction, experiment)
        found = (gradient * direction[-len(gradient) :]).sum()
        assert found == pytest.approx(
            expected, abs=0.01 * float(np.linalg.norm(gradient)) + 2e-4
        ), site


@pytest.mark.parametrize("name", ["gpt2", "gemma4"])
def test_the_reference_against_differences_at_every_stage(tiny_file, name):
    model = ember.load(tiny_file(name, "f32"), backend="reference")
    check_by_differences(model, METRIC, [site for site in model.sites if site.layer in (0, None)])


@pytest.mark.parametrize(
    "metric",
    [
        research.log_probability([5, 6, 7]),
        research.loss(),
        research.probability_difference(range(100), [200, 201]),
    ],
    ids=lambda metric: metric.name,
)
def test_metrics_against_differences(tiny_file, metric):
    model = ember.load(tiny_file("llama", "f32"), backend="reference")
    check_by_differences(model, metric, ["0:heads", "1:after_mlp"])


def test_a_longer_answers_rows_are_apart_from_the_prompts(model):
    sites = ["0:heads", "0:pattern", "after_logits"]
    g = model.gradients(IDS, research.log_probability([5, 6, 7]), sites, capture=sites)
    alone, whole = model.run(IDS, sites), model.run([*IDS, 5, 6], sites, "all")
    assert (g.tokens, g.answer.tokens, g.answer.answer) == (IDS, [5, 6], None)
    for site in sites:
        assert g[site].shape == alone[site].shape
        np.testing.assert_array_equal(g.activations[site], alone[site])
        np.testing.assert_array_equal(g.answer.activations[site], whole[site][-2:])
    assert g["after_logits"].argmax(1).tolist() == [5]
    assert g.answer["after_logits"].argmax(1).tolist() == [6, 7]
    assert model.gradients(IDS, METRIC, sites).answer is None


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_edits_are_differentiated_through(tiny_file, backend):
    model = ember.load(tiny_file("llama", "f32"), backend=backend)
    other, direction = model.run(IDS[::-1], "*:value"), np.linspace(-1, 1, 96)
    experiment = [
        Zero("0:heads", heads=[1], positions=[-1, 2]),
        Scale("0:scores", 0.5, heads=[2]),
        Scale("1:pattern", 2, positions=PerPrompt([[3, 8]])),
        Patch("1:value", other, heads=[0]),
        ProjectOut("0:after_layer", direction),
        Add("1:before_layer", direction),
        Noise("0:neurons", 0.1),
        Scale("1:mid_layer", 0.5, neurons=range(40)),
        ZeroLayerOutput(1, "mlp"),
        Scale("after_logits", 3),
    ]
    sites = ["0:before_layer", "0:query", "0:key", "0:heads", "1:query", "1:mid_layer"]
    check_by_differences(model, METRIC, sites, experiment)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("rule", ["exact", "relp"])
def test_the_kernels_follow_the_reference(tiny_file, name, rule):
    path = tiny_file(name, "f32")
    native, reference = (
        model.gradients(tiny.IDS, research.log_probability([5, 6]), model.sites, rule)
        for model in (ember.load(path), ember.load(path, backend="reference"))
    )
    for site, expected in reference.captures.items():
        assert relative_error(native[site], expected) < 1e-4, site


@pytest.mark.parametrize(("name", "precision"), [("gemma4", "high"), ("gpt2", "fast")])
def test_the_same_bits_whatever_the_threads_level_company_and_sites(tiny_file, name, precision):
    model = ember.load(tiny_file(name), 1, precision)
    expected = model.gradients(IDS, METRIC, model.sites)
    others = [
        load_at(level, model.path, threads=3, precision=precision).gradients(
            IDS, METRIC, model.sites
        )
        for level in LEVELS
    ]
    others += model.gradients_batch([tiny.IDS, IDS, IDS[:2], IDS], METRIC, model.sites)[1::2]
    others.append(model.gradients(IDS, METRIC, model.sites, experiment=Probe(model.sites)))
    others += [model.gradients(IDS, METRIC, [site]) for site in model.sites[::7]]
    for other in others:
        assert other.value == expected.value
        for site, gradient in other.captures.items():
            assert_same_bits(gradient + 0, expected[site] + 0)


def test_weights_on_the_logits_and_activations(model):
    weights = np.zeros(model.info.vocab_size)
    weights[[3, 7]] = 1, -1
    by_weights = model.gradients(IDS, weights, ["*:heads"], capture=["-1:heads"])
    assert_same_bits(by_weights["0:heads"], model.gradients(IDS, METRIC, "0:heads")["0:heads"])
    run = model.run(IDS, "1:heads")
    assert by_weights.value == pytest.approx(run.logits[0, 3] - run.logits[0, 7])
    assert_same_bits(by_weights.activations["1:heads"], run["1:heads"])


def test_a_divergence_has_the_difference_of_probabilities_as_its_slope(model):
    clean, run = model.run(IDS[::-1]), model.run(IDS)
    g = model.gradients(IDS, research.kl_divergence(), "after_logits", clean=clean)
    p, q = (np.exp(each.logits) / np.exp(each.logits).sum() for each in (clean, run))
    np.testing.assert_allclose(g["after_logits"], q - p, atol=1e-7)
    assert g.value == pytest.approx((p * np.log(p / q)).sum(), rel=1e-4)


def test_only_an_opaque_edit_on_the_way_is_refused(model):
    def double(event, values):
        return 2 * values

    with pytest.raises(ember.EmberError, match="through 'double' at 1:heads"):
        model.gradients(IDS, METRIC, "0:heads", experiment=ember.hook("1:heads", double))
    for site in ("0:heads", "1:heads"):
        opaque, built_in = (
            model.gradients(IDS, METRIC, "1:heads", experiment=each)["1:heads"]
            for each in (ember.hook(site, double), Scale(site, 2))
        )
        assert_same_bits(opaque, built_in)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": lambda logits: 0.0}, "cannot differentiate a function"),
        ({"metric": [1.0, 2.0]}, "weights on the last logits"),
        ({"metric": research.kl_divergence()}, "no gradient without it"),
        ({"at": []}, "at least one site"),
        ({"rule": "lrp"}, "exact, relp"),
        ({"experiment": [Scale("0:after_mlp", 1e38)] * 2}, "metric of prompt 0 is not finite"),
        (
            {"experiment": [Scale("1:neurons", 1e-30), *[Scale("1:neurons", 1e30)] * 2][::-1]},
            "not finite",
        ),
    ],
)
def test_bad_requests(model, arguments, message):
    with pytest.raises(ember.EmberError, match=message):
        model.gradients(IDS, **{"metric": METRIC, "at": "0:heads"} | arguments)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma4"])
def test_pieces_have_the_bits_of_a_run_and_their_gradients_add_up(tiny_file, name):
    model, positions = ember.load(tiny_file(name)), np.arange(len(IDS))
    g = model.gradients(IDS, METRIC, model.sites, capture=model.sites[:-2])
    x, total = g.activations["1:before_layer"], g["1:mid_layer"].copy()
    for site in ("1:query", "1:key", "1:value"):
        assert_same_bits(model.piece("1:before_layer", site)(x, positions), g.activations[site])
        for head in range(g[site].shape[1]):
            piece = model.piece("1:before_layer", site, head)
            assert_same_bits(piece(x[::-1], positions[::-1])[::-1], g.activations[site][:, head])
            total += piece.gradient(x, positions, g[site][:, head])
    assert relative_error(total, g["1:before_layer"]) < 1e-5
    with pytest.raises(ember.EmberError, match="also reads other positions"):
        model.piece("1:before_layer", "1:heads")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {}),
        ("gptneox", {}),
        ("gemma2", {}),
        ("gemma4", {"precision": "fast"}),
        ("qwen3", {"backend": "reference"}),
    ],
)
def test_rows_after_a_run_have_the_values_of_the_whole_prompt(tiny_file, name, options):
    model, prompts = ember.load(tiny_file(name), **options), [tiny.IDS[:30], IDS, IDS[2:]]
    sites = [site for site in model.sites if site.stage not in ("scores", "pattern")]
    starts = (22, 0, 5)
    after = [
        model.run(x[:n], ["*:key", "*:value"]) if n else None
        for x, n in zip(prompts, starts, strict=True)
    ]
    arguments = prompts, research.log_probability([5, 6]), sites, "exact"
    edit = Scale("1:key", 2, positions=-1)
    wholes = model.gradients_batch(*arguments, edit, capture=sites)
    parts = model.gradients_batch(*arguments, edit, capture=sites, after=after)
    exact = options.get("backend") != "reference"  # Which rounds what it is given to float32.
    for whole, part, start in zip(wholes, parts, starts, strict=True):
        assert part.value == pytest.approx(whole.value, rel=0, abs=0 if exact else 1e-5)
        for site in sites:
            assert len(part[site]) == len(part.tokens) - start
            for found, expected in (
                (part[site], whole[site]),
                (part.activations[site], whole.activations[site]),
            ):
                n_rows = min(len(found), len(expected))
                np.testing.assert_allclose(
                    found[-n_rows:], expected[-n_rows:], rtol=0, atol=0 if exact else 1e-4
                )


def test_a_run_that_does_not_start_the_prompt_is_refused(model, tiny_file):
    def run(ids, of=model):
        return of.run(ids, ["*:key", "*:value"])

    other = ember.load(tiny_file("llama", "f32"))
    for after, at, message in (
        ([run(IDS[1:4])], "0:heads", "of its first tokens"),
        ([run(IDS)], "0:heads", "before any that the metric reads"),
        ([run(IDS[:4], other)], "0:heads", "a run of this model"),
        ([model.run(IDS[:4])], "0:heads", "'0:key' was not captured"),
        (run(IDS[:4]), "0:heads", "for each of the prompts"),
        ([run(IDS[:4])], "0:pattern", "does not go with the site 0:pattern"),
    ):
        with pytest.raises(ember.EmberError, match=message):
            model.gradients_batch([IDS], METRIC, at, after=after)


def test_matmul(model):
    x, weights = np.random.default_rng(0).standard_normal((2, 300, 1000), np.float32)
    np.testing.assert_allclose(model.matmul(x, weights[:7]), x @ weights[:7].T, atol=2e-4)
    with pytest.raises(ember.EmberError, match="shape"):
        model.matmul(x[:, 1:], weights)
