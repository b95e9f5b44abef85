"""Positions from the end, arguments for each prompt, ranges of layers, and noise."""

import pickle

import numpy as np
import pytest
from helpers import Probe, assert_same_bits
from tiny import IDS

import ember
from ember import research
from ember.experiments import Add, Job, Noise, Patch, PerPrompt, Replace, Scale, Zero

SITE = "0:after_mlp"
PROMPTS = [IDS[:4], IDS[4:11], IDS[11:13]]


def zeroed(runs):
    return [np.flatnonzero(~run[SITE].any(axis=1)).tolist() for run in runs]


def test_negative_positions_count_from_each_prompts_end(model):
    edit = Zero(SITE, positions=[0, -1, -2])
    assert zeroed(model.run_batch(PROMPTS, SITE, "last", edit)) == [[0, 2, 3], [0, 5, 6], [0, 1]]
    done = model.complete_batch(PROMPTS[:2], 3, experiment=edit, capture=SITE)
    assert zeroed(done) == [[0, 2, 3], [0, 5, 6]]
    scored = model.score(IDS[:4], edit, continuation=IDS[:3], capture=SITE)
    assert zeroed([scored]) == [[0, 2, 3]]
    with pytest.raises(ember.EmberError, match="prompt 2 has no position -3"):
        model.run_batch(PROMPTS, experiment=Zero(SITE, positions=-3))


def test_a_context_knows_a_prompts_end_only_when_it_comes_whole(model):
    context, edit = model.context(), Zero(SITE, positions=-1)
    assert_same_bits(
        context.decode(IDS[:4], experiment=edit), model.run(IDS[:4], (), "last", edit).logits
    )
    context.decode([5], experiment=edit)
    with pytest.raises(ember.EmberError, match="count from 0"):
        context.decode([6, 7], experiment=edit)


def test_a_negative_position_counts_from_the_end_of_a_capture_too(model):
    other = model.run(IDS[::-1], SITE)
    some = model.run_batch([IDS[::-1]], SITE, positions=[-1, 1, -3])[0]
    for edit in (
        Patch(SITE, other, positions=[-1, -3]),
        Patch(SITE, some, positions=[-1, -3]),
        Replace(SITE, other[SITE], positions=[-1, -3]),
        Replace(SITE, other[SITE][[-1, -3]], positions=[-1, -3], axes="chosen"),
    ):
        found = model.run(IDS[:5], SITE, experiment=edit)[SITE]
        assert_same_bits(found[[4, 2]], other[SITE][[-1, -3]])
    with pytest.raises(ember.EmberError, match="one position twice"):
        model.run(IDS[:5], experiment=Patch(SITE, other, positions=[4, -1]))


def test_any_argument_may_differ_by_prompt(model):
    arrays = np.random.default_rng(0).standard_normal((3, 96))
    places, factors = [[3], [], [-1, 0]], [2, 3, 4]
    edits = [
        Add(SITE, PerPrompt(arrays), positions=PerPrompt(places)),
        Scale("1:heads", PerPrompt(factors), heads=PerPrompt([0, [1, 2], 5])),
    ]
    runs = model.run_batch(PROMPTS, experiment=pickle.loads(pickle.dumps(edits)))
    for i, heads in enumerate([0, [1, 2], 5]):
        own = [Add(SITE, arrays[i], positions=places[i])] if places[i] else []
        alone = model.run(PROMPTS[i], experiment=[own, Scale("1:heads", factors[i], heads=heads)])
        assert_same_bits(runs[i].logits, alone.logits)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Zero(SITE, positions=PerPrompt([1, 2])), "is for 2 prompts, but 3"),
        (lambda: Scale(SITE, PerPrompt([1]), positions=PerPrompt([1, 2])), "one length"),
        (lambda: Zero(SITE, positions=PerPrompt([1, "a", 2])), "for prompt 1"),
        (lambda: Zero(SITE, positions=PerPrompt([[], [], []])), "a position in some prompt"),
        (lambda: PerPrompt(3), "a list"),
        (lambda: Noise(SITE, -1), "0 or more"),
    ],
)
def test_bad_arguments(model, make, message):
    with pytest.raises(ember.EmberError, match=message):
        model.run_batch(PROMPTS, experiment=make())


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("-1", [5]),
        ("1-3", [1, 2, 3]),
        ("-3--2", [3, 4]),
        ("4--1", [4, 5]),
        ("0, 2-3, -1", [0, 2, 3, 5]),
    ],
)
def test_negative_layers_and_ranges(tiny_file, name, layers):
    model, site = ember.load(tiny_file("gemma3")), f"{name}:after_mlp"
    assert [each.layer for each in model.expand_sites([site])] == layers
    run = model.run(IDS, "*:after_mlp", experiment=Zero(site))
    assert [each.layer for each, values in run.captures.items() if not values.any()] == layers
    assert run["-2:after_mlp"] is run["4:after_mlp"]
    assert "-7:after_mlp" not in run
    other = model.run(IDS[::-1], site, "none")
    patched = model.run(IDS, site, experiment=Patch(site, other))
    assert all((patched[each] == values).all() for each, values in other.captures.items())


def test_an_event_has_the_rows_tokens_and_prompt_lengths(model):
    probe = Probe([SITE, "after_logits"])
    done = model.complete_batch(PROMPTS[:2], 2, experiment=probe)
    events = [(e.tokens.tolist(), e.prompt_lengths.tolist()) for e, _ in probe.seen]
    assert events[0] == (IDS[:11], [4] * 4 + [7] * 7)
    assert events[1] == ([IDS[3], IDS[10]], [4, 7])
    assert events[2] == ([each.tokens[0] for each in done], [4, 7])


def test_noise_is_normal_and_depends_on_seed_site_and_position_alone(model):
    def added(prompt, site=SITE, seed=1, **where):
        experiment = [Zero(site), Noise(site, 3.0, seed, **where)]
        return model.run_batch([IDS[:2], prompt], site, "last", experiment)[1][site]

    noise = added(IDS * 4)
    assert abs(noise.mean()) < 4 * 3 / np.sqrt(noise.size)
    assert noise.std() == pytest.approx(3, rel=0.03)
    assert np.mean(np.abs(noise) < 3) == pytest.approx(0.6827, abs=0.02)
    assert_same_bits(added(IDS[:5]), noise[:5])
    assert_same_bits(added(IDS[:5], positions=-1, neurons=[7, 2])[4, [2, 7]], noise[4, [2, 7]])
    for other in (added(IDS * 4, seed=2), added(IDS * 4, "1:after_mlp"), np.roll(noise, 1, 0)):
        assert abs(np.corrcoef(other.ravel(), noise.ravel())[0, 1]) < 0.05
    by_key = [added(prompt, "0:pattern")[:3, :, :3] for prompt in (IDS[:3], IDS)]
    assert_same_bits(*by_key)


def test_a_prompt_that_is_listed_again_draws_other_noise(model):
    noise, prompt = Noise(SITE, 1.0, seed=4), IDS[:20]

    def draws(experiment, prompts=(prompt, IDS[:21], prompt, prompt)):
        runs = model.run_batch(prompts, SITE, experiment=experiment)
        return [run[SITE][:20].tobytes() for run in runs]

    first, other, second, third = draws(noise)
    assert [first] == draws(noise, [prompt]) == [other] and len({first, second, third}) == 3
    everywhere = PerPrompt([range(20)] * 4)
    assert draws(Noise(SITE, 1.0, 4, positions=everywhere)) == [first, other, second, third]
    job = Job(model, noise)
    job.begin([prompt] * 3)
    assert draws(job.part([2, 1, 1]), [prompt] * 3) == [third, second, second]
    # Copies that something else tells apart are comparisons, and keep the noise.
    assert set(draws(Noise(SITE, 1.0, PerPrompt([4] * 4)))) == {first}
    assert set(draws([noise, Scale("1:heads", PerPrompt([0, 1, 2, 3]))])) == {first}
    scores = model.score_batch([prompt] * 2, noise, continuations=[[5], [6]], capture=SITE)
    assert {score[SITE].tobytes() for score in scores} == {first}


def test_a_sweeps_variants_share_their_prompts_draw(model):
    noise, prompts = Noise(SITE, 1.0), [IDS[:30]] * 3
    metric = research.logit_difference([[5]], [[6]])
    sweep = research.sweep(
        model, prompts, [Scale("0:heads", 1), Scale("1:heads", 1)], metric, noise
    )
    logits = np.concatenate([run.logits for run in model.run_batch(prompts, experiment=noise)])
    assert sweep.baseline.tolist() == pytest.approx(logits[:, 5] - logits[:, 6], abs=1e-6)
    assert len(set(sweep.baseline)) == 3 and not sweep.change.any()


@pytest.mark.parametrize("seed", [3, PerPrompt([3] * 3)])
def test_repeated_prompts_replay(model, tmp_path, seed):
    model.run_batch([IDS[:3]] * 3, experiment=Noise(SITE, 1.0, seed)).save(tmp_path / "r.json")
    assert research.replay(tmp_path / "r.json", model).causes == []


@pytest.mark.parametrize("site", ["before_logits", "after_logits"])
def test_an_edit_for_each_prompt_at_a_site_that_no_row_reaches(model, site):
    edit = Zero(site, positions=PerPrompt([-1, -1]))
    with pytest.warns(UserWarning, match="never fired"):
        runs = model.run_batch([[1, 2], [3, 4, 5]], logits="none", experiment=edit)
    assert [len(run.logits) for run in runs] == [0, 0]
