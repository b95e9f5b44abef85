"""Functions, bare edits and lists as experiments."""

import pickle

import numpy as np
import pytest
from helpers import Probe, assert_same_bits
from tiny import IDS

import ember
from ember.experiments import (
    ActivationStats,
    Add,
    Edits,
    Job,
    Noise,
    PerPrompt,
    Scale,
    Zero,
    ZeroLayerOutput,
)
from ember.research import replay

SITE = "0:after_mlp"


def at_site(model, experiment):
    return model.run(IDS, SITE, experiment=experiment)[SITE]


def test_a_hook_returns_new_values_or_changes_them_in_place(model):
    def in_place(event, values):
        values *= 0.5

    decorated = ember.hook([SITE])(in_place)
    returning = ember.hook(SITE, lambda event, values: values.astype(np.float64) / 2)
    for experiment in (returning, decorated, Scale(SITE, 0.5), [Scale(SITE, 0.5)]):
        assert_same_bits(at_site(model, experiment), at_site(model, None) / 2)
    assert (decorated.name, returning.name) == ("in_place", "hook")


@pytest.mark.parametrize(
    ("function", "observes", "message"),
    [
        (lambda event, values: values[0], False, r"shape \(\d+, 96\) at 0:after_mlp"),
        (lambda event, values: 0.0, False, "must return None or real numbers"),
        (lambda event, values: values * 2, True, "only observes"),
    ],
)
def test_what_a_hook_may_not_return(model, function, observes, message):
    with pytest.raises(ember.EmberError, match=message):
        model.run(IDS, experiment=ember.hook(SITE, function, observation_only=observes))


def test_a_list_acts_in_order_and_each_member_keeps_what_it_saw(model):
    plain, first, second = at_site(model, None), Probe([SITE]), Probe([SITE])
    doubling = Probe([SITE], edit=lambda event, values: values.__imul__(2))
    found = at_site(model, [first, Add(SITE, 1.0), (doubling, [second]), None, Add(SITE, 3.0)])
    assert_same_bits(found, (plain + 1) * 2 + 3)
    for probe, expected in ((first, plain), (doubling, (plain + 1) * 2), (second, (plain + 1) * 2)):
        assert_same_bits(probe.seen[0][1], expected)
    assert_same_bits(at_site(model, []), plain)


@pytest.mark.parametrize("stats_last", [False, True])
def test_statistics_in_a_list_see_the_edits_before_them(model, stats_last):
    stats, zero = ActivationStats(), Zero("1:after_mlp")
    model.complete(IDS, 3, experiment=[zero, stats] if stats_last else [stats, zero])
    own = [r for r in stats.records if (r["stage"], r.get("layer_index")) == ("after_mlp", 1)]
    assert [r["l2_norm"] == 0 for r in own] == [stats_last] * 3
    assert len(stats.records) == 3 * (2 * 4 + 2)


def test_a_list_is_recorded_and_replayed_as_one(model, tmp_path):
    members = [
        Noise("-1:heads", 0.5, seed=3, positions=[-2]),
        Scale("0-1:neurons", PerPrompt([2.0])),
        ZeroLayerOutput(0, "mlp"),
        ActivationStats(tmp_path / "stats.json"),
    ]
    manifest = model.complete(IDS, 3, experiment=members, record=True).manifest
    manifest.save(tmp_path / "run.json")
    described = manifest.data["execution"]["experiment"]
    names = [each["name"] for each in described["parameters"]["experiments"]]
    assert names == ["edits", "zero-layer-output", "activation-stats"]
    assert (described["built_in"], described["firings"]) == (True, [1, 6])
    assert replay(tmp_path / "run.json").ok
    described["parameters"]["experiments"][0]["parameters"]["edits"][0]["seed"] = 4
    assert replay(manifest).site == "1:after_layer"


def test_a_list_with_a_function_replays_when_that_is_passed_in(model):
    members = [Zero("0:heads", heads=1), ember.hook(SITE, lambda event, values: -values)]
    manifest = model.run(IDS, experiment=members, record=True).manifest
    with pytest.raises(ember.EmberError, match="'hook' is not built in"):
        replay(manifest)
    assert replay(manifest, experiment=members).ok
    assert not replay(manifest, experiment=members[:1]).ok


def test_a_subclass_of_edits_that_never_fires_modifies_nothing(model):
    class Mine(Edits):
        pass

    run = model.run(IDS, experiment=Mine(Zero(SITE, phase="decode")), record=True)
    assert run.manifest.data["execution"]["modified"] is False


def test_a_job_is_one_call_in_several_batches(model):
    prompts, probe = [IDS[:3], IDS[3:8], IDS[8:10]], Probe([SITE])
    edits = Edits(Zero(SITE, positions=PerPrompt([[0], [], [1]])))
    job = Job(model, [edits, probe])
    job.begin(prompts)
    for numbers in ([2], [0, 1]):
        model.run_batch([prompts[i] for i in numbers], experiment=(part := job.part(numbers)))
        job.add(part.firings)
    job.finish(10)
    assert edits.firings == [2]
    zeroed = [(event.sequences[~v.any(1)], event.positions[~v.any(1)]) for event, v in probe.seen]
    assert np.hstack(zeroed).tolist() == [[2, 0], [1, 0]]


def test_a_job_knows_a_users_code_and_observers(model):
    class Mine(Scale):
        pass

    class Reporting(Probe):
        def on_generation_complete(self, outcome):
            pass

    edit = ember.hook(SITE, print, parameters={"a": 1})
    for experiment, is_code, observes in [
        ([Scale(SITE, PerPrompt([1, 2])), ZeroLayerOutput("0:mlp")], False, False),
        (ActivationStats(), False, True),
        (edit, True, False),
        (Mine(SITE, PerPrompt([1, 2])), True, False),
        (Reporting([SITE], print), True, True),
    ]:
        job = Job(model, experiment)
        assert (job.has_user_code, bool(job.observers)) == (is_code, observes)
        assert job.describe()["built_in"] is not is_code
    with pytest.raises(ember.EmberError, match=r"with scheduler=, .* would not see every batch"):
        job.require_every_batch_here("scheduler=")


def test_a_job_knows_where_an_older_release_gave_other_values(model):
    for experiment, prompts, answers in [
        (Noise(SITE, 1.0), [[5], [5]], None),
        (Zero(SITE, phase="prefill"), [[5]], [[6]]),
    ]:
        job = Job(model, experiment)
        assert job.was_read_alike([[5], [6]]) and not job.was_read_alike(prompts, answers)


def test_a_jobs_windows_have_the_whole_prompts_positions(model):
    job = Job(model, [Zero(SITE, positions=[0, 3, -1]), probe := Probe([SITE])])
    job.begin([IDS[:2] * 2, IDS[:9]])
    part = job.part([0, 1, 1], starts=[0, 2, 5], has_bos=[False, False, True])
    runs = model.run_batch([IDS[:4]] * 3, SITE, experiment=pickle.loads(pickle.dumps(part)))
    assert [run[SITE].any(axis=1).tolist() for run in runs] == [
        [0, 1, 1, 0],
        [1, 0, 1, 1],
        [0, 1, 1, 0],
    ]
    model.run(IDS[:4], experiment=part.part([2]))
    [(event, _)] = probe.seen
    assert (event.positions.tolist(), event.prompt_lengths.tolist()) == ([0, 6, 7, 8], [9] * 4)
