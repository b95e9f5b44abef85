"""Gradients at every site against autograd's, frozen by frozen/regenerate_gradients.py."""

import gradient_cases as cases
import numpy as np
import pytest
import tiny
from helpers import GPT2, SMOLLM2

import ember
from ember.experiments import Add, ProjectOut, Replace, Scale, Zero
from ember.research import log_probability, loss

WEIGHTS = cases.seeded("weights", tiny.VOCAB_SIZE)


def frozen_sites(name, case):
    return [site.decode() for site in tiny.frozen(f"gradients/{name}")[f"{case}.sites"]]


def assert_like_torch(gradients, name, case, tolerance=1e-4):
    """Each error is a share of the site's largest gradient."""
    frozen, errors = tiny.frozen(f"gradients/{name}"), {}
    assert gradients.value == pytest.approx(frozen[f"{case}.value"], rel=tolerance, abs=tolerance)
    for site, shape, expected in zip(
        frozen_sites(name, case), frozen[f"{case}.shapes"], frozen[f"{case}.samples"], strict=True
    ):
        found = gradients[site]
        if (
            answer := gradients.answer
        ):  # In torch, a prompt's rows have zeros for the answer's keys.
            widths = np.subtract(answer[site].shape[1:], found.shape[1:])
            padded = np.pad(found, [(0, 0), *((0, width) for width in widths)])
            found = np.concatenate([padded, answer[site]])
        assert (str(found.shape), found.dtype) == (shape.decode(), np.float32)
        errors[site] = np.abs(cases.sample(site, found) - expected).max() / expected[-1]
    print(f"{name}, {case}: at worst {max(errors.values()):.1e}, at {max(errors, key=errors.get)}")
    assert not {site: error for site, error in errors.items() if not error < tolerance}


@pytest.mark.parametrize("rule", cases.RULES)
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", tiny.ALL_CONFIGS)
def test_every_site_of_every_family(tiny_file, name, backend, rule):
    model = ember.load(tiny_file(name, "f32"), backend=backend, **tiny.load_options(name))
    assert sorted(model.sites) == sorted(frozen_sites(name, rule))
    gradients = model.gradients(tiny.IDS, WEIGHTS, at=model.sites, rule=rule)
    assert_like_torch(gradients, name, rule)
    run = model.run(tiny.IDS, capture=["*:scores"])
    for layer in (site.layer for site in run.captures):
        unseen = run[f"{layer}:scores"] == -np.inf
        assert not gradients[f"{layer}:scores"][unseen].any()
        if name.startswith("qwen4"):  # An edit can give weight to a key that the indexer dropped.
            unseen &= np.triu(np.ones(unseen.shape[::2], bool), 1)[:, None]
        assert not gradients[f"{layer}:pattern"][unseen].any()


@pytest.mark.parametrize(
    ("case", "ids", "metric"),
    [
        pytest.param("long", cases.LONG_IDS, WEIGHTS, id="long"),
        pytest.param("answer", tiny.IDS, log_probability(cases.ANSWER), id="answer"),
        pytest.param("loss", tiny.IDS, loss(), id="loss"),
    ],
)
@pytest.mark.parametrize("name", cases.FULLER)
def test_a_long_prompt_and_metrics_of_many_positions(tiny_file, name, case, ids, metric):
    model = ember.load(tiny_file(name, "f32"))
    assert_like_torch(model.gradients(ids, metric, at=model.sites), name, case)


@pytest.mark.parametrize("rule", cases.RULES)
@pytest.mark.parametrize("name", cases.FULLER)
def test_under_edits_a_gradient_is_of_the_value_after_the_edit(tiny_file, name, rule):
    model = ember.load(tiny_file(name, "f32"))
    edits = [
        Scale("0:key", 0.5, heads=[1]),
        Zero("0:heads", heads=[2]),
        Add("0:mid_layer", cases.seeded("add", 96)),
        Scale("0:neurons", -2.5, neurons=range(0, 60, 3)),
        Replace("0:after_layer", cases.seeded("replace", 96), positions=[40]),
        Scale("1:pattern", 3, heads=[1]),
        ProjectOut("1:after_mlp", cases.seeded("project", 96)),
    ]
    gradients = model.gradients(tiny.IDS, WEIGHTS, at=model.sites, rule=rule, experiment=edits)
    assert_like_torch(gradients, name, f"edited_{rule}")


@pytest.mark.real
@pytest.mark.parametrize("rule", cases.RULES)
@pytest.mark.parametrize(("name", "repo"), [("real_gpt2", GPT2), ("real_smollm2", SMOLLM2)])
def test_real_weights_at_q8_0(real_file, name, repo, rule):
    model = ember.load(real_file(repo))
    ids, weights = tiny.frozen(name)["ids"], cases.seeded("weights", model.info.vocab_size)
    gradients = model.gradients(ids, weights, at=frozen_sites(name, rule), rule=rule)
    assert_like_torch(gradients, name, rule, tolerance=3e-3)
