"""Edits and calls that have two readings, and the forms that have one."""

import numpy as np
import pytest
import samples
import tiny
from helpers import GPT2, Probe, assert_same_bits

import ember
from ember.experiments import Add, Edits, Patch, PerPrompt, ProjectOut, Replace, Scale, Zero
from ember.research import (
    ablation_sweep,
    extract,
    logit_difference,
    mean_ablation,
    mean_activations,
    replay,
)

# The tiny model has 6 heads of 16.
PROMPT, OTHER = tiny.IDS[:6], tiny.IDS[10:16]
ORDER = [3, 0, 5, 1, 4, 2]


def at(model, edit, prompt=PROMPT):
    return model.run(prompt, [edit.site], "all", Edits(edit))[edit.site]


@pytest.fixture(scope="module")
def runs(model):
    return [model.run(prompt, model.sites, "all") for prompt in (PROMPT, OTHER)]


@pytest.mark.parametrize("seed", range(40))
def test_a_patch_copies_what_is_chosen_and_an_identity_changes_no_bit(model, runs, seed):
    rng, (own, other) = np.random.default_rng(seed), runs
    site = model.sites[rng.integers(len(model.sites))]
    shape, where = own[site].shape, {}
    names = ["positions", "heads", "neurons"] if len(shape) == 3 else ["positions", "neurons"]
    for name, size in zip(names, shape, strict=True):
        if rng.random() < 0.7 and not (name == "neurons" and site.stage in ("scores", "pattern")):
            where[name] = rng.permutation(size)[: rng.choice([size, rng.integers(1, size + 1)])]
    chosen = np.ix_(*(where.get(name, range(n)) for name, n in zip(names, shape, strict=True)))
    expected = own[site].copy()
    expected[chosen] = other[site][chosen]
    assert_same_bits(at(model, Patch(site, other, **where)), expected)
    assert_same_bits(at(model, Replace(site, other[site], axes="all", **where)), expected)
    assert_same_bits(
        at(model, Replace(site, other[site][chosen], axes="chosen", **where)), expected
    )
    same = model.run(PROMPT, (), "all", Edits(Patch(site, own, **where)))
    assert_same_bits(same.logits, own.logits)


def test_a_patch_of_every_layer_with_a_run_for_each_prompt(model, runs):
    edits = Edits(Patch("*:after_layer", runs[::-1]))
    for run, source in zip(
        model.run_batch([PROMPT, OTHER], (), "all", edits), runs[::-1], strict=True
    ):
        assert_same_bits(run.logits, source.logits)
    with pytest.raises(ember.EmberError, match="is for 2 prompts, but 1 prompt"):
        model.run(PROMPT, experiment=edits)


def test_a_patch_of_the_last_positions_logit_site(model, runs):
    last = model.run(OTHER, ["before_logits"])
    patched = model.run(PROMPT, experiment=Edits(Patch("before_logits", last)))
    assert_same_bits(patched.logits, last.logits)
    with pytest.raises(ember.EmberError, match="positions 5 to 5, but not 0"):
        at(model, Patch("before_logits", last))


def test_bad_patches(model, runs):
    with pytest.raises(ember.EmberError, match=r"a result of model\.run"):
        Patch("0:heads", runs[0]["0:heads"])
    with pytest.raises(ember.EmberError, match="capture="):
        Patch("0:heads", model.run(PROMPT))
    with pytest.raises(ember.EmberError, match="no capture of 1:heads"):
        model.run(PROMPT, experiment=Edits(Patch("*:heads", model.run(PROMPT, ["0:heads"]))))
    with pytest.raises(ember.EmberError, match="positions 0 to 5, but not 6"):
        at(model, Patch("0:heads", runs[1]), [*PROMPT, 1])


def test_the_new_forms_replay(model, runs, tmp_path):
    edits = [
        Patch("*:heads", runs[1], heads=[4, 1]),
        Patch("0:pattern", [runs[1]], positions=[2]),
        ProjectOut("0:after_mlp", runs[1]["0:after_mlp"][:3], subspace=True),
        *mean_ablation(model, [OTHER], "1:neurons", neurons=[9, 2]),
    ]
    model.complete(PROMPT, 3, experiment=Edits(edits), record=True).manifest.save(
        tmp_path / "m.json"
    )
    assert replay(tmp_path / "m.json").causes == []


@pytest.mark.parametrize(("name", "axis"), [("positions", 0), ("heads", 1), ("neurons", 2)])
def test_a_capture_under_a_full_list_out_of_order_is_refused(model, runs, name, axis):
    capture = runs[1]["0:heads"]
    order = np.roll(range(capture.shape[axis]), 1)
    with pytest.raises(ember.EmberError, match=f'{name} have two readings.*axes="all"'):
        at(model, Replace("0:heads", capture, **{name: order}))
    assert_same_bits(at(model, Replace("0:heads", capture, **{name: sorted(order)})), capture)
    assert (at(model, Replace("0:heads", np.ones_like(capture), **{name: order})) == 1).all()


def test_an_array_that_fits_only_the_listed_heads_has_one_reading(model, runs):
    array = runs[1]["0:heads"][0, :2]
    assert_same_bits(at(model, Replace("0:heads", array, heads=[1, 0]))[3, [1, 0]], array)


def test_one_heads_positions_that_look_like_heads(model, runs):
    array = runs[1]["0:heads"][:, 1]
    for positions in (None, [3]):
        with pytest.raises(ember.EmberError, match="could be the 6 heads or 6 positions"):
            at(model, Replace("0:heads", array, heads=[1], positions=positions))
    assert (at(model, Replace("0:heads", array, heads=[1], axes="all"))[:, 1] == array[1]).all()
    assert (at(model, Replace("0:heads", array, heads=[1]), PROMPT[:4])[:, 1] == array[1]).all()


def test_several_directions(model, runs):
    x, directions = runs[0]["0:after_mlp"], runs[1]["0:after_mlp"][[0, 1, 2, 3, 1, 0]]
    expected = x - x @ np.linalg.pinv(directions[:4].astype(float)) @ directions[:4]
    removed = at(model, ProjectOut("0:after_mlp", directions, subspace=True))
    np.testing.assert_allclose(removed, expected, atol=1e-6)
    with pytest.raises(ember.EmberError, match="subspace=True"):
        ProjectOut("0:after_mlp", directions)
    each = at(model, ProjectOut("0:after_mlp", directions, subspace=False))
    np.testing.assert_allclose((each * directions).sum(axis=1), 0, atol=1e-5)


def test_values_that_are_not_finite(model):
    spoiled = model.run(
        PROMPT, "0:heads", experiment=ember.hook("0:heads", lambda _, x: x * np.nan)
    )
    for make in (
        lambda: Add("0:after_mlp", [np.nan]),
        lambda: Replace("0:after_mlp", 0, at_first=np.inf),
        lambda: Scale("0:after_mlp", 1e39),
        lambda: at(model, Patch("0:heads", spoiled)),
    ):
        with pytest.raises(ember.EmberError, match=r"finite|NaN"):
            make()
    assert np.isneginf(at(model, Add("after_logits", -np.inf, neurons=[3]))[:, 3]).all()


def test_keys_past_a_short_row(model, runs):
    expected = runs[0]["0:scores"].copy()
    expected[-1, :, :3] = [1, 2, 3]
    edit = Replace("0:scores", [1, 2, 3], positions=-1)
    assert_same_bits(at(model, edit), expected)
    padded = Replace("0:scores", expected[-1], positions=-1)
    metric = logit_difference([[5]], [[6]])
    short, whole = (
        model.gradients(PROMPT, metric, ["0:query"], experiment=each)["0:query"][-1]
        for each in (edit, padded)
    )
    assert short.any() and not whole.any()
    for make, cause in (
        (lambda: Replace("0:pattern", [0.5, 0.5]), "2 key.*position 5 sees 6"),
        (lambda: Patch("0:pattern", model.run(OTHER[:4], "0:pattern"), positions=-1), "other keys"),
        (lambda: ProjectOut("0:scores", [1, 2]), "other keys"),
    ):
        with pytest.raises(ember.EmberError, match=cause):
            at(model, make())


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_unseen_keys_stay_unseen_alone_and_in_a_batch(tiny_file, family):
    model, prompt, sites = ember.load(tiny_file(family)), tiny.IDS[:40], ["0:scores", "1:pattern"]
    edits, plain = [Zero("0:scores"), Add("1:pattern", 0.5)], model.run(prompt, sites)
    [beside, _] = model.run_batch([prompt, tiny.IDS[::-1]], sites, experiment=edits)
    for run in (model.run(prompt, sites, experiment=edits), beside):
        unseen = np.isneginf(plain["0:scores"])
        assert_same_bits(run["0:scores"], np.where(unseen, -np.inf, 0).astype(np.float32))
        assert ((run["1:pattern"] == 0) == (plain["1:pattern"] == 0)).all()


@pytest.mark.parametrize(
    ("call", "where", "cause"),
    [
        (lambda m, e: m.run(PROMPT, experiment=e), {"positions": [1, 6]}, "no position 6"),
        (lambda m, e: m.run_batch([PROMPT, [5]], experiment=e), {"positions": 4}, "prompt 1 has"),
        (lambda m, e: m.run(PROMPT, experiment=e), {"positions": PerPrompt([7])}, "no position 7"),
        (lambda m, e: m.complete(PROMPT, 3, experiment=e), {"positions": 9}, "at most 3 after"),
        (
            lambda m, e: m.complete(PROMPT, experiment=e),
            {"positions": 6, "phase": "prefill"},
            "no pos",
        ),
        (
            lambda m, e: m.complete(PROMPT, experiment=e),
            {"positions": 2, "phase": "decode"},
            "all in",
        ),
        (
            lambda m, e: m.complete(PROMPT, experiment=e),
            {"positions": -1, "phase": "decode"},
            "negat",
        ),
        (lambda m, e: m.score(PROMPT, e), {"positions": -1}, "predicted but never read"),
    ],
)
def test_positions_that_a_prompt_lacks_are_refused_before_any_work(model, call, where, cause):
    probe = Probe(["0:before_layer"])
    with pytest.raises(ember.EmberError, match=cause):
        call(model, [probe, Zero("0:heads", **where)])
    assert not probe.seen


def test_an_edit_that_waits_for_generated_tokens_is_no_fault(model):
    edits = Edits(Zero("0:heads", positions=[4]))
    model.complete_batch([PROMPT, PROMPT[:4]], 3, experiment=edits)
    assert edits.firings == [2]
    first = model.complete(PROMPT, 1).text
    assert model.complete(PROMPT, 1, experiment=Zero("0:heads", phase="decode")).text == first
    assert not model.complete(PROMPT, stop=first, experiment=Zero("0:heads", positions=30)).text
    model.score(PROMPT, Zero("0:heads", positions=range(6)))


def test_an_encoders_edit_needs_its_rows(seeing):
    site, image = seeing.encoder_sites[0], ember.Image(samples.noise_picture(20, 20))
    with pytest.raises(ember.EmberError, match="no prompt has an image"):
        seeing.run(PROMPT, experiment=Zero(site))
    with pytest.raises(ember.EmberError, match="positions in the encoder"):
        seeing.run([image], experiment=Zero(site, positions=[0, 10**6]))


def test_two_streams_that_share_their_edits_each_replay(model):
    edits = Edits(Zero("0:heads", heads=[1]))
    streams = [model.stream(p, 5, experiment=edits, record=True) for p in (PROMPT, OTHER)]
    while [piece for stream in streams if (piece := next(stream, None)) is not None]:
        pass
    for stream in streams:
        assert stream.completion.manifest.data["execution"]["experiment"]["firings"] == [5]
        assert replay(stream.completion.manifest, model).causes == []


def test_a_mean_keeps_position_0_apart(model, runs):
    values = np.array([run["0:heads"] for run in runs], np.float64)
    mean = mean_activations(model, [PROMPT, OTHER], ["0:heads"])["0:heads"]
    np.testing.assert_allclose(mean, values[:, 1:].mean(axis=(0, 1)), atol=1e-7)
    [edit] = mean_ablation(model, [PROMPT, OTHER], "0:heads", heads=ORDER)
    ablated = at(model, edit)
    np.testing.assert_allclose(ablated[0], values[:, 0].mean(axis=0), atol=1e-7)
    assert (ablated[1:] == mean).all()
    with pytest.raises(ember.EmberError, match="only position 0"):
        mean_activations(model, [[5]], ["0:heads"])


def test_an_extracted_mean_keeps_position_0_apart(model, tmp_path):
    rows = model.run("in the rain", ["0:after_layer"])["0:after_layer"].astype(np.float64)
    for first, start in ((None, 1), ("included", 0)):
        options = {"token_position": "full_prompt_mean", "first_position": first}
        run = extract(model, ["in the rain"], tmp_path / str(first), **options)
        np.testing.assert_allclose(run["0:after_layer"][0], rows[start:].mean(axis=0), atol=1e-6)


@pytest.mark.real
def test_mean_ablation_of_gpt2s_mlp_2_is_not_drowned_by_position_0(real_file):
    model, metric = ember.load(real_file(GPT2)), logit_difference(" Mary", " John")
    ioi = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"
    for first, expected in (("apart", 0.03), ("included", -4.09)):
        sweep = ablation_sweep(
            model, ioi, "mlp", metric=metric, ablation="mean", first_position=first
        )
        assert sweep.change[2, -1] == pytest.approx(expected, abs=0.03)


def test_nothing_is_called_after_the_end_of_a_call_that_fails(model):
    log = []

    class Spoiler(ember.Experiment):
        def sites(self, model):
            return ["0:after_mlp"]

        def on_site(self, event, values):
            log.append("site")
            values[...] = np.nan

        def on_generation_complete(self, outcome):
            log.append("end")

    with pytest.raises(ember.EmberError, match="first bad site is 0:after_mlp"):
        model.complete(PROMPT, 3, experiment=Spoiler())
    assert log.index("end") == len(log) - 1


def test_an_edit_of_generated_tokens_may_reach_past_their_end(model):
    def generated(positions):
        edit = Zero("0:after_mlp", positions=positions)
        return model.complete(PROMPT, 3, logprobs=0, experiment=edit).logprobs.tolist()

    assert generated(range(1, 1000)) == generated(range(1, len(PROMPT) + 2))
    with pytest.raises(ember.EmberError, match="has no position 999"):
        generated([1, 999])
    with pytest.raises(ember.EmberError, match="generate more tokens"):
        generated([len(PROMPT) + 2])


def test_a_position_must_keep_a_key_unless_its_head_has_a_sink(model, tiny_file):
    ban = Add("0:scores", [-np.inf])
    with pytest.raises(ember.EmberError, match="bans every key of head 0 at 0:scores, position 0"):
        model.run(PROMPT, experiment=ban)
    later = Add("0:scores", [-np.inf], positions=range(1, len(PROMPT)))
    assert not model.run(PROMPT, "0:pattern", experiment=later)["0:pattern"][1:, :, 0].any()
    run = ember.load(tiny_file("gpt_oss")).run(PROMPT, "0:pattern", experiment=ban)
    assert np.isfinite(run.logits).all() and not run["0:pattern"][:, :, 0].any()


def test_a_mask_of_as_many_positions_as_there_are_heads(model):
    n_heads = model.info.n_heads
    prompt, mask = tiny.IDS[:n_heads], np.eye(n_heads)
    with pytest.raises(ember.EmberError, match=f"could be the {n_heads} heads or"):
        model.run(prompt, experiment=Replace("0:pattern", mask))
    run = model.run(prompt, "0:pattern", experiment=Replace("0:pattern", mask, positions=-1))
    assert (run["0:pattern"][-1] == mask).all()


def test_one_number_for_all_keys_acts_in_windows(model):
    edits = Replace("0:scores", 0.0), Zero("0:scores")
    replaced, zeroed = (model.score(tiny.IDS[:20], edit, window=8).logprobs for edit in edits)
    assert replaced.tolist() == zeroed.tolist()
