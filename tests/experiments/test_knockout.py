import numpy as np
import pytest
import tiny
from helpers import GPT2, assert_same_bits

import ember
from ember import EmberError, research
from ember.experiments import Add, Cap, Edits, Knockout, PerPrompt

IDS = tiny.IDS[:12]


def banning(layers, queries, keys, heads):
    """The same experiment as a hook, with positions counted from 0."""

    def ban(event, values):
        for row in np.flatnonzero(np.isin(event.positions, queries)):
            values[np.ix_([row], heads, [k for k in keys if k < values.shape[-1]])] = -np.inf

    return ember.hook(f"{layers}:scores", ban)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "gemma4"])
def test_the_other_keys_share_the_weight(tiny_file, family):
    model = ember.load(tiny_file(family, "f32"))
    expected = model.run(IDS, ["0:pattern"])["0:pattern"].astype(np.float64)
    expected[-2:, 1, 8:10] = 0
    expected /= expected.sum(axis=-1, keepdims=True)
    edit = Knockout(0, queries=slice(-2, None), keys=[8, -3], heads=1)
    found = model.run(IDS, ["0:pattern"], experiment=edit)["0:pattern"]
    np.testing.assert_allclose(found, expected, atol=1e-6)  # A few roundings of float32.


@pytest.mark.parametrize("seed", range(6))
def test_it_is_the_hook_in_runs_sweeps_and_generation(model, seed):
    draw = np.random.RandomState(seed)
    layers, first, key = draw.choice(["0", "1", "0-1"]), draw.randint(12), draw.randint(1, 9)
    edit = Knockout(layers, slice(first, None), slice(key, key + 3), heads=[0, 2])
    hook = banning(layers, range(first, 99), range(key, key + 3), [0, 2])
    prompts, metric = [IDS, [*IDS, 5, 6], [*IDS[:11], 7]], research.log_probability([[3, 4, 5]])
    for run, ids in zip(model.run_batch(prompts, experiment=edit), prompts, strict=True):
        assert_same_bits(run.logits, model.run(ids, experiment=hook).logits)
    swept = research.sweep(model, prompts, [edit, Knockout(1, -1, 2)], metric)
    assert swept.values[:, 0].tolist() == [metric(model, ids, hook) for ids in prompts]
    assert (swept.values[:, 0] != swept.baseline).all()
    ours, theirs = (model.complete(IDS, 5, None, (), 0, each) for each in (edit, hook))
    np.testing.assert_array_equal(ours.logprobs, theirs.logprobs)


def test_the_last_query_is_no_generated_token(model):
    edits = Edits(Knockout("*", -1, 3))
    done = model.complete(IDS, 3, experiment=edits, capture=["0:pattern"])
    assert np.flatnonzero(done["0:pattern"][3:, 0, 3] == 0).tolist() == [len(IDS) - 1 - 3]
    assert edits.firings == [2]


def test_keys_from_the_end_belong_to_each_prompt(model):
    """The prompts share their first rows, and a context holds the shorter one's."""
    prompts, edit = [tiny.IDS[:40], tiny.IDS[:45]], Knockout(0, keys=[-20])
    alone = [model.run(ids, experiment=Knockout(0, keys=len(ids) - 20)) for ids in prompts]
    listed = Knockout(0, keys=PerPrompt([20, 25]))
    for each in (edit, listed):
        for run, expected in zip(model.run_batch(prompts, experiment=each), alone, strict=True):
            assert_same_bits(run.logits, expected.logits)
    context = model.context()
    for ids in prompts:
        list(stream := model.stream(ids, 2, logprobs=0, experiment=edit, context=context))
        np.testing.assert_array_equal(
            stream.completion.logprobs, model.complete(ids, 2, None, (), 0, edit).logprobs
        )


def test_a_sweep_starts_at_the_first_query_that_sees_a_key(model):
    seen = []
    watch = ember.hook(
        "1:after_attention", lambda e, _: seen.append(e.positions[0]), any_order=True
    )
    watch.earliest_position = lambda prompt: 99
    list(model.run_variants([IDS], [[Knockout(0, keys=7), watch]]))
    assert seen == [7]


def test_it_replays(model, tmp_path):
    edit = Knockout([0, -1], slice(4, None), PerPrompt([[1, -2], slice(2, 4)]), phase="prefill")
    model.run_batch([IDS, IDS[1:]], experiment=edit).save(tmp_path / "runs.json")
    assert research.replay(tmp_path / "runs.json").ok
    done = model.complete(IDS, 3, experiment=Knockout("0-1", keys=slice(1, -1)), record=True)
    assert research.replay(done.manifest).ok


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Knockout(0, keys=0), "every key of head 0 .* position 0"),
        (lambda: Knockout(1, -1, slice(None)), "every key .* position 11"),
        (lambda: Knockout(0, queries=2, keys=5), "queries all come before its keys"),
        (lambda: Knockout(0, -1, 12), "no key 12"),
        (lambda: Knockout(0, 12, 1), "no position 12"),
        (lambda: Knockout(0, -1, slice(20, None)), "is empty"),
        (lambda: Knockout(0, -1), "needs keys"),
        (lambda: Knockout("0:heads", -1, 1), "takes layers"),
        (lambda: Knockout(2, -1, 1), "layer must be"),
        (lambda: Knockout(0, -1, 1, heads=99), "no head 99"),
    ],
)
def test_refusals(model, make, message):
    with pytest.raises(EmberError, match=message):
        model.run(IDS, experiment=make())
    with pytest.raises(EmberError, match=message):
        research.sweep(model, [IDS], [make()], research.logit_difference(1, 2))


def test_a_sink_may_be_left_alone(tiny_file):
    model = ember.load(tiny_file("gpt_oss"))
    run = model.run(IDS, ["0:heads"], experiment=Knockout(0, -1, slice(None)))
    assert not run["0:heads"][-1].any()
    assert np.isfinite(run.logits).all()


def test_recurrent_layers_are_refused_even_among_others(tiny_file):
    model = ember.load(tiny_file("qwen35"))
    for layers in ("*", f"0-{model.info.n_layers - 1}", 0):
        with pytest.raises(EmberError, match="recurrent"):
            model.run(IDS, experiment=Knockout(layers, -1, 1))
    layer = model.expand_sites(["*:scores"])[0].layer
    assert (model.run(IDS, experiment=Knockout(layer, -1, 1)).logits != model.run(IDS).logits).any()


@pytest.mark.real
def test_gpt2_has_the_values_of_a_plain_pytorch_model(real_file):
    model = ember.load(real_file(GPT2, "f32"))
    prompt = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"
    mary, john = model.weights.rows("token_embd.weight", [5335, 1757])
    cases = [
        (None, 3.3367),
        (Knockout("6-8", queries=-1, keys=slice(1, 4)), 4.0308),
        (Knockout("9-11", queries=-1, keys=[4]), -0.2188),
        (Cap("9:after_layer", mary - john, 5.0), 2.2020),
        (Add("8:after_layer", mary - john, relative=0.1, positions=-1), 4.9355),
    ]
    metric = research.logit_difference(5335, 1757)
    for edit, expected in cases:
        assert metric(model, prompt, edit) == pytest.approx(expected, abs=2e-4)
