import numpy as np
import pytest
from helpers import Probe, assert_same_bits

import ember


@pytest.fixture(scope="module", params=["native", "reference"])
def model(request, tiny_file):
    return ember.load(tiny_file(), backend=request.param)


def described(probe):
    return [(e.site, e.phase, e.positions.tolist(), e.sequences.tolist()) for e, _ in probe.seen]


def test_events_in_prefill_and_decode(model):
    probe = Probe(["after_logits", "1:heads"])
    model.complete([5, 6, 7], 2, experiment=probe)
    assert described(probe) == [
        ("1:heads", "prefill", [0, 1, 2], [0, 0, 0]),
        ("after_logits", "prefill", [2], [0]),
        ("1:heads", "decode", [3], [0]),
        ("after_logits", "decode", [3], [0]),
    ]
    assert [values.shape for _, values in probe.seen] == [
        (3, 6, 16),
        (1, 307),
        (1, 6, 16),
        (1, 307),
    ]


def test_events_in_a_batch_keep_the_order_of_the_prompts(model):
    probe = Probe(["0:pattern", "before_logits"])
    model.run_batch([[5, 6], [7], [8, 9, 10]], experiment=probe)
    assert described(probe) == [
        ("0:pattern", "prefill", [0, 1, 0, 0, 1, 2], [0, 0, 1, 2, 2, 2]),
        ("before_logits", "prefill", [1, 0, 2], [0, 1, 2]),
    ]
    assert (probe.seen[0][1][:, 0] > 0).sum(axis=1).tolist() == [1, 2, 1, 1, 2, 3]


def test_the_order_of_the_life_cycle(model):
    log = []

    class Logger(ember.Experiment):
        def on_model_loaded(self, model):
            log.append(model.n_layers)

        def sites(self, model):
            return ["0:after_mlp"]

        def before_prefill(self, prompts):
            log.append(prompts)

        def on_site(self, event, values):
            log.append(event.phase)

        def on_generation_complete(self, outcome):
            log.append(outcome)

    model.complete([5, 6], 3, experiment=Logger())
    assert log == [2, [(5, 6)], "prefill", "decode", "decode", ember.Outcome(2, 3, 2)]


def test_an_observer_cannot_write(model):
    probe = Probe(["0:after_mlp"], lambda _, values: values.fill(0))
    probe.observation_only = True
    with pytest.raises(ValueError, match="read-only"):
        model.run([1, 2], experiment=probe)


def test_a_capture_beside_an_experiment_holds_the_edited_values(model):
    halve = Probe(["0:after_mlp"], lambda _, values: np.multiply(values, 0.5, out=values))
    sites = ["0:mid_layer", "0:after_mlp", "0:after_layer"]
    clean, run = model.run([1, 2, 3], sites), model.run([1, 2, 3], sites, experiment=halve)
    assert_same_bits(run["0:after_mlp"], clean["0:after_mlp"] / 2)
    expected = run["0:mid_layer"] + run["0:after_mlp"]
    np.testing.assert_allclose(run["0:after_layer"], expected, atol=1e-6)


def test_arrays_are_the_users_own(model):
    probe = Probe(["0:neurons"])
    run = model.run([1, 2, 3], ["0:neurons"], experiment=probe)
    kept = [run.logits, run["0:neurons"], probe.seen[0][1]]
    copies = [array.copy() for array in kept]
    model.run([4, 5, 6], ["0:neurons"], experiment=probe)
    for array, copy in zip(kept, copies, strict=True):
        assert_same_bits(array, copy)
    assert not np.shares_memory(kept[1], kept[2])


def test_an_experiment_that_raises_leaves_the_cache_as_it_was(model):
    def spoil_then_fail(event, values):
        values[...] = np.nan
        if event.site == "1:after_mlp":
            raise KeyError("mine")

    context, untouched = model.context(), model.context()
    for each in (context, untouched):
        each.decode([1, 2, 3])
    with pytest.raises(KeyError, match="mine"):
        context.decode(range(80), experiment=Probe(["*:key", "1:after_mlp"], spoil_then_fail))
    assert context.tokens == [1, 2, 3]
    assert_same_bits(context.decode([4, 5]), untouched.decode([4, 5]))


def test_an_edit_to_a_key_lives_on_in_the_cache(model):
    erase = Probe(["0:key"], lambda event, values: values.__setitem__(event.positions < 3, 0))
    context = model.context()
    context.decode([1, 2, 3], experiment=erase)
    expected = model.run([1, 2, 3, 4], experiment=erase).logits
    np.testing.assert_allclose(context.decode([4]), expected, atol=1e-6)


def test_a_returned_array_is_an_error_and_not_ignored(model):
    class Returns(Probe):
        def on_site(self, event, values):
            return values * 0

    with pytest.raises(ember.EmberError, match="in place"):
        model.run([1], experiment=Returns(["0:heads"], edit=print))


@pytest.mark.parametrize("experiment", [Probe, [Probe([]), 3], print, "0:heads"])
def test_what_is_no_experiment(model, experiment):
    with pytest.raises(ember.EmberError, match="an experiment must be an edit"):
        model.run([1], experiment=experiment)


def test_a_context_cannot_be_entered_from_its_own_hook(model):
    context = model.context()
    with pytest.raises(ember.EmberError, match="already running"):
        context.decode([1], experiment=Probe(["0:key"], lambda *_: context.decode([2])))
