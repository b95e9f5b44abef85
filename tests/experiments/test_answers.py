"""An answer's rows reach experiments as they do in generation."""

import numpy as np
import pytest
from helpers import Probe, assert_same_bits, log_softmax
from tiny import IDS

import ember
from ember import research
from ember.experiments import ActivationStats, Add, Patch, Scale, Zero
from ember.runtime import variants

PROMPTS = [IDS[:14], IDS[:20], IDS[30:33]]


def last_row(event, values):
    values[-1] *= -2


def last_key(event, values):
    values[-1, :, -1] += 3


def carrying():
    """Adds what it saw at one site to a later one."""
    kept = {}

    def carry(event, values):
        if event.site.layer == 0:
            kept["values"] = values
        else:
            values += 3 * kept["values"]

    return ember.hook(["0:after_mlp", "1:before_layer"], carry)


EDITS = {
    "prefill": lambda model: Scale("0:after_mlp", 4, phase="prefill"),
    "decode": lambda model: Add("1:after_attention", 2, neurons=[3], phase="decode"),
    "logits": lambda model: Scale("after_logits", 0.5, phase="decode"),
    "carrying": lambda model: carrying(),
}
FOR_ONE_PROMPT = {
    "patch": lambda model: Patch("0:heads", model.run(IDS[20:34], "0:heads")),
    "last row": lambda model: ember.hook("0:after_layer", last_row),
    "last key": lambda model: ember.hook("0:scores", last_key),
}


@pytest.mark.parametrize("name", EDITS | FOR_ONE_PROMPT)
def test_generated_text_scores_as_it_was_generated(model, name):
    experiment, prompt = (EDITS | FOR_ONE_PROMPT)[name](model), PROMPTS[0]
    done = model.complete(prompt, 5, logprobs=0, experiment=experiment)
    score = model.score(prompt, experiment, continuation=done.tokens)
    assert score.logprobs.tolist() == done.logprobs.tolist()
    assert score.total != model.score(prompt, continuation=done.tokens).total
    metric, total = research.log_probability([done.tokens]), pytest.approx(score.total, rel=1e-12)
    assert research.sweep(model, [prompt], [experiment], metric).values.item() == total
    nothing = Scale("0:heads", 1)
    under = research.sweep(model, [prompt], [nothing], metric, experiment)
    assert under.baseline.item() == total == under.values.item()


@pytest.mark.parametrize("name", EDITS)
def test_a_batch_does_too_where_one_prompts_answer_is_anothers_prompt(model, name):
    experiment = EDITS[name](model)
    answers = [IDS[14:24], IDS[20:24], IDS[:2]]
    expected = []
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        context = model.context()
        steps = [prompt, *([token] for token in answer[:-1])]
        logits = np.concatenate([context.decode(ids, experiment=experiment) for ids in steps])
        expected.append(log_softmax(logits)[range(len(answer)), answer].sum())
    scores = model.score_batch(PROMPTS, experiment, continuations=answers)
    assert [score.total for score in scores] == pytest.approx(expected, rel=1e-12)
    metrics = [research.log_probability([answer]) for answer in answers]
    sweep = research.sweep(model, PROMPTS, [experiment], metrics)
    assert sweep.values[:, 0].tolist() == pytest.approx(expected, rel=1e-12)


def test_gradients_pass_through_an_edit_only_in_its_phase(model):
    prompt, metric = IDS[:4], research.log_probability([IDS[4:7]])
    for phase, positions in (("prefill", range(4)), ("decode", [4, 5])):
        by_phase, by_position = (
            model.gradients(prompt, metric, ["0:neurons"], experiment=Zero("0:after_mlp", **where))
            for where in ({"phase": phase}, {"positions": positions})
        )
        assert by_phase.value == by_position.value
        assert_same_bits(by_phase["0:neurons"], by_position["0:neurons"])


def test_observers_see_a_scored_answer_as_they_saw_it_generated(model):
    probe, stats = Probe(["0:pattern"]), ActivationStats()

    def seen():
        events = [(at.phase, at.positions.tolist(), rows.shape) for at, rows in probe.seen]
        probe.seen.clear()
        return events, sorted(map(str, stats.records))

    done = model.complete(IDS[:4], 3, experiment=[probe, stats])
    generated = seen()
    model.score(IDS[:4], [probe, stats], continuation=done.tokens)
    assert seen() == generated


def test_a_hook_that_carries_values_between_sites_keeps_a_sweeps_prompts_apart(model):
    prompts, metric = [IDS[:6], IDS[6:12]], research.log_probability([IDS[:1]])
    edit = Zero("0:after_layer", positions=1)
    sweep = research.sweep(model, prompts, [edit], metric, carrying())
    for experiment, found in (([], sweep.baseline), (edit, sweep.values[:, 0])):
        runs = (model.run(prompt, experiment=[carrying(), experiment]) for prompt in prompts)
        expected = [log_softmax(run.logits)[0, IDS[0]] for run in runs]
        assert found.tolist() == pytest.approx(expected, rel=1e-12)


@pytest.fixture
def passes(monkeypatch):
    """For each pass of a sweep's variants, the sites that it computes."""
    found, forward = [], variants.forward

    def counting(session, plan, *more):
        found.append(set(plan.sites))
        return forward(session, plan, *more)

    monkeypatch.setattr(variants, "forward", counting)
    return found


@pytest.mark.parametrize(("any_order", "n_passes"), [(False, 2 * 3), (True, 1)])
def test_a_hook_of_several_sites_skips_the_layers_before_them(model, passes, any_order, n_passes):
    sites, prompts, answer = ["1:after_attention", "1:after_mlp"], [IDS[:6], IDS[6:12]], IDS[:3]
    halve = ember.hook(sites, lambda event, values: values / 2, any_order=any_order)
    sweep = research.sweep(model, prompts, [halve], research.log_probability([answer]))
    edits = [Scale(site, 0.5) for site in sites]
    expected = [model.score(prompt, edits, continuation=answer).total for prompt in prompts]
    assert sweep.values[:, 0].tolist() == pytest.approx(expected, rel=1e-12)
    assert len(passes) == n_passes
    assert not any("0:neurons" in computed for computed in passes)


def test_a_variant_may_use_what_an_observer_in_the_background_saw(model):
    kept, prompts = {}, [IDS[:6], IDS[6:12]]
    keep = ember.hook("0:after_mlp", lambda _, values: kept.update(x=values), observation_only=True)
    use = ember.hook("1:before_layer", lambda _, values: values + 3 * kept["x"])
    sweep = research.sweep(model, prompts, [use], research.log_probability([IDS[:3]]), keep)
    expected = [model.score(prompt, carrying(), continuation=IDS[:3]).total for prompt in prompts]
    assert sweep.values[:, 0].tolist() == pytest.approx(expected, rel=1e-12)
