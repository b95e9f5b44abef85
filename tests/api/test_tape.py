"""The tape: its bits, what it holds, and what it refuses. PyTorch's values are in another file."""

import pickle
import tracemalloc

import numpy as np
import pytest
import sae_cases
import tiny
from helpers import LEVELS, assert_same_bits, load_at
from safetensors.numpy import load_file

import ember
from ember import EmberError, research
from ember.backends import capacity
from ember.experiments import Add, Cap, Interchange, Knockout, LowRank, Patch, Scale, Zero
from ember.research import SAE

IDS = tiny.IDS[:9]
FAMILIES = ["gpt2", "gptneox", "llama", "gemma2", "gemma4", "gemma4_moe", "gpt_oss", "qwen35moe"]
ALL = ["norms", "patterns", "mlps"]


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def last_row(tape, site, row):
    seed = np.zeros_like(tape[site])
    seed[-1] = row
    return seed


def mixed_edits(model):
    other, width = model.run(IDS[::-1], ["0:mid_layer", "1:value"]), model.info.hidden_size
    return [
        Interchange("0:mid_layer", noise((3, width)), other, positions=[2, -1]),
        Cap("0:after_layer", noise(width), 0.1),
        Add("0:after_layer", noise(width, 1), relative=0.3, positions=slice(3, None)),
        LowRank("1:mlp_input", np.eye(width)[:2], noise((2, width)) / 9, [1, -1]),
        Patch("1:value", other, keep=0.5, heads=[0]),
        Knockout("1", queries=-1, keys=[1, 2]),
        Scale("0:pattern", 0.5, heads=[1]),
        Cap("before_logits", noise(width, 2), 0.0),
    ]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("rule", ["exact", "relp"])
def test_values_and_a_metrics_seed_have_the_bits_of_runs_and_gradients(tiny_file, name, rule):
    model, weights = ember.load(tiny_file(name, "f16")), noise(tiny.VOCAB_SIZE)
    tape, run = model.linearize(IDS, rule=rule), model.run(IDS, model.sites, "all")
    found = tape.vjp({"after_logits": last_row(tape, "after_logits", weights)}, model.sites)
    expected = model.gradients(IDS, weights, model.sites, rule)
    for site in model.sites:
        assert_same_bits(tape[site], run[site])
        assert_same_bits(found[site][-len(expected[site]) :], expected[site])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("position", [0, 4, -2])
def test_skipped_and_computed_zeros_have_one_sign(tiny_file, name, position):
    model, edit = ember.load(tiny_file(name, "f16")), Scale("0:after_layer", -1.0)
    tape, direction = model.linearize(IDS, edit), noise(model.info.hidden_size)
    seed = np.zeros_like(tape["-1:after_layer"])
    seed[position] = direction
    metric = research.projection("-1:after_layer", direction, position)
    expected = model.gradients(IDS, metric, model.sites, experiment=edit)
    for site, found in tape.vjp({"-1:after_layer": seed}, model.sites).items():
        assert_same_bits(found[-len(expected[site]) :], expected[site])


@pytest.mark.parametrize("options", [{}, {"precision": "fast"}, {"backend": "reference"}])
def test_through_edits(tiny_file, options):
    model, weights = ember.load(tiny_file(), **options), noise(tiny.VOCAB_SIZE)
    tape = model.linearize(IDS, edits := mixed_edits(model))
    found = tape.vjp({"after_logits": last_row(tape, "after_logits", weights)}, model.sites)
    expected = model.gradients(IDS, weights, model.sites, experiment=edits, capture=model.sites)
    for site in model.sites:
        n_rows, size = len(expected[site]), np.abs(expected[site]).max()
        assert_same_bits(tape[site][-n_rows:], expected.activations[site])
        error = 1e-5 * size * ("backend" in options)  # The reference's tape is float32 too.
        np.testing.assert_allclose(found[site][-n_rows:], expected[site], 0, error)


def test_through_experts_that_an_edit_adds(tiny_file):
    model, weights = ember.load(tiny_file("qwen3moe")), noise(tiny.VOCAB_SIZE)
    tape = model.linearize(IDS, edit := Add("*:expert_weights", 0.25))
    found = tape.vjp({"after_logits": last_row(tape, "after_logits", weights)}, ["0:heads"])
    expected = model.gradients(IDS, weights, ["0:heads"], experiment=edit)
    assert_same_bits(found["0:heads"], expected["0:heads"])


def test_with_an_image(seeing):
    image = ember.Image(np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8))
    prompt, weights = ["the ", image, " rain"], noise(tiny.VOCAB_SIZE)
    tape = seeing.linearize(prompt)
    found = tape.vjp({"after_logits": last_row(tape, "after_logits", weights)}, ["0:before_layer"])
    expected = seeing.gradients(prompt, weights, ["0:before_layer"])
    assert_same_bits(found["0:before_layer"], expected["0:before_layer"])
    with pytest.raises(EmberError, match="gradients stop at the language model"):
        tape[seeing.encoder_sites[0]]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("with_keys", [False, True])
def test_stacked_seeds_have_the_bits_of_single_ones(tiny_file, name, with_keys):
    model, rng = ember.load(tiny_file(name, "f16")), np.random.default_rng(1)
    tape = model.linearize(IDS, Scale("0:after_mlp", 1.5, positions=[1, -1]))
    seeded = ["before_logits", "1:after_attention", "0:mlp_input"]
    seeded += [model.expand_sites(["*:pattern"])[-1]] if with_keys else []
    stacks = {site: noise((40, *tape[site].shape), len(site)) for site in seeded}
    for stack in stacks.values():
        stack[rng.random(stack.shape[:2]) < 0.9] = 0
        stack[3] = 0
    together = tape.vjp(stacks, model.sites)
    with capacity.budget_of(1):
        in_parts = tape.vjp(stacks, model.sites)
    assert all(together[site].tobytes() == in_parts[site].tobytes() for site in model.sites)
    for number in (0, 3, 17, 39):
        alone = tape.vjp({site: stack[number] for site, stack in stacks.items()}, model.sites)
        for site in model.sites:
            assert_same_bits(together[site][number], alone[site])
    assert together["0:before_layer"].any()


@pytest.mark.cpu_only
@pytest.mark.parametrize("level", LEVELS)
def test_the_same_bits_at_every_level_and_thread_count(model, level):
    def gradients(model):
        tape = model.linearize(IDS, mixed_edits(model), hold="norms")
        seeds = {site: noise((5, *tape[site].shape)) for site in ("1:neurons", "1:scores")}
        return b"".join(x.tobytes() for x in tape.vjp(seeds, model.sites).values())

    assert gradients(load_at(level, model.path, threads=7)) == gradients(model)


def test_which_sites_and_rows_a_seed_reaches(model):
    tape, seed = model.linearize(IDS), np.zeros((9, 96), np.float32)
    seed[4] = noise(96)
    found = tape.vjp({"0:after_layer": seed}, ["0:heads", "0:after_layer", "-1:neurons"])
    assert_same_bits(found["0:after_layer"], seed)
    assert_same_bits(found["-1:neurons"], np.zeros_like(tape["1:neurons"]))
    assert_same_bits(found["0:heads"][5:], np.zeros_like(tape["0:heads"][5:]))
    assert found["0:heads"][4].all()
    shared = tape.vjp({"0:after_layer": seed, "1:heads": np.zeros((2, 9, 6, 16))}, "0:heads")
    np.testing.assert_array_equal(shared["0:heads"], [found["0:heads"]] * 2)
    assert tape.vjp({"0:after_layer": seed[None][:0]}, "0:heads")["0:heads"].shape == (0, 9, 6, 16)


def frozen_at(model, stages):
    """Patches that keep these stages as they are in the plain run."""
    sites = [site for site in model.sites if site.stage in stages]
    return [Patch(site, run) for run in [model.run(IDS, sites)] for site in sites]


@pytest.mark.parametrize(
    ("hold", "stages"), [("patterns", ["pattern"]), ("mlps", ["neurons"]), ([], [])]
)
def test_against_differences_with_the_held_values_patched_in(tiny_file, hold, stages):
    model = ember.load(tiny_file("llama", "f32"), backend="reference")
    tape, held = model.linearize(IDS, hold=hold), frozen_at(model, stages)
    seeds = {site: noise(tape[site].shape) for site in ("1:after_layer", "1:query", "0:after_mlp")}
    direction = noise((9, 96), 5)

    def total(step):
        run = model.run(IDS, seeds, experiment=[Add("0:before_layer", step * direction), held])
        return sum((run[site].astype("f8") * seed).sum() for site, seed in seeds.items())

    found = (tape.vjp(seeds, "0:before_layer")["0:before_layer"] * direction).sum()
    assert found == pytest.approx((total(2e-4) - total(-2e-4)) / 4e-4, rel=2e-3)


def test_a_held_mlp_reports_its_gradient_and_passes_on_its_own_seed(model):
    free, held = model.linearize(IDS), model.linearize(IDS, hold=["mlps"])
    above, own = {"1:after_layer": noise((9, 96))}, {"1:neurons": noise((9, 160))}
    sites = ["1:neurons", "1:mlp_input"]
    assert_same_bits(held.vjp(above, sites)["1:neurons"], free.vjp(above, sites)["1:neurons"])
    assert not held.vjp(above, sites)["1:mlp_input"].any()
    both = held.vjp(above | own, sites)
    assert_same_bits(both["1:mlp_input"], free.vjp(own, sites)["1:mlp_input"])
    assert_same_bits(both["1:neurons"], free.vjp(above | own, sites)["1:neurons"])


@pytest.mark.parametrize("folder", sae_cases.CASES)
def test_through_saes(tiny_file, folder):
    factor = sae_cases.SCALING_FACTOR if folder == "scaled" else None
    sae = SAE.load(sae_cases.FOLDER / folder, scaling_factor=factor)
    model = ember.load(tiny_file(sae_cases.CASES[folder].model, "f32")).splice(sae)
    for edit in (None, Scale("*:features", 2, neurons=sae_cases.DOUBLED)):
        tape = model.linearize(IDS, edit)
        seed = last_row(tape, "after_logits", sae_cases.WEIGHTS)
        found = tape.vjp({"after_logits": seed}, model.sites)
        expected = model.gradients(IDS, sae_cases.WEIGHTS, model.sites, experiment=edit)
        for site in model.sites:
            assert_same_bits(found[site][-len(expected[site]) :], expected[site])


def test_a_held_transcoder_has_only_its_skip_matrix(tiny_file):
    folder = sae_cases.FOLDER / "skip_transcoder"
    model = ember.load(tiny_file("llama3", "f32")).splice(SAE.load(folder))
    weights = load_file(folder / "sae_weights.safetensors")
    tape = model.linearize(IDS, hold=ALL)
    g, f = noise(tape["0:after_mlp"].shape), noise(tape["0:features"].shape)
    found = tape.vjp({"0:after_mlp": g}, ["0:mid_layer", "0:features", "0:neurons"])
    np.testing.assert_allclose(found["0:mid_layer"], g @ weights["W_skip"], 0, 1e-5)
    np.testing.assert_allclose(found["0:features"], g @ weights["W_dec"].T, 0, 1e-5)
    np.testing.assert_allclose(
        found["0:neurons"], g @ model.weights["blk.0.ffn_down.weight"], 0, 1e-5
    )
    back = tape.vjp({"0:features": f}, "0:mid_layer")["0:mid_layer"]
    np.testing.assert_allclose(back, (f * (tape["0:features"] > 0)) @ weights["W_enc"].T, 0, 1e-5)


def test_a_held_sae_on_the_stream_lets_the_stream_through(tiny_file):
    plain = ember.load(tiny_file("llama3", "f32"))
    spliced = plain.splice(SAE.load(sae_cases.FOLDER / "standard"))
    seed = {"before_logits": noise((9, plain.info.hidden_size))}
    found, expected = (m.linearize(IDS, hold=ALL).vjp(seed, "0:heads") for m in (spliced, plain))
    np.testing.assert_allclose(found["0:heads"], expected["0:heads"], 0, 1e-5)


def test_a_tape_is_not_changed_by_its_use(model):
    tape, seed = model.linearize(IDS, Zero("0:heads", heads=1)), noise((9, 96))
    first = tape.vjp({"1:after_layer": seed}, "0:key")["0:key"].copy()
    tape["0:pattern"][...] = tape["0:key"][...] = 0
    assert_same_bits(seed, noise((9, 96)))
    assert_same_bits(tape.vjp({"1:after_layer": seed}, "0:key")["0:key"], first)


def test_memory_does_not_grow_with_use(model):
    tape, seeds = model.linearize(IDS), {"1:after_layer": noise((30, 9, 96))}
    tape.vjp(seeds, "0:heads")
    tracemalloc.start()
    for _ in range(20):
        tape.vjp(seeds, "0:heads")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < seeds["1:after_layer"].nbytes


@pytest.mark.parametrize(
    ("seeds", "at", "message"),
    [
        ({"0:after_layer": np.ones(96)}, "0:heads", r"shape \(9, 96\).*not float64 \(96,\)"),
        ({"0:after_layer": np.ones((96, 9))}, "0:heads", r"shape \(9, 96\)"),
        ({"0:after_layer": [["a"] * 96] * 9}, "0:heads", "must be numbers"),
        ({"0:after_layer": np.full((9, 96), 1e39)}, "0:heads", "not finite in float32"),
        ({"0:after_layer": np.full((9, 96), 3e38)}, "0:query", "gradient at 0:query is not finite"),
        ({"*:after_layer": np.ones((9, 96))}, "0:heads", "is 2 sites"),
        (dict.fromkeys(["1:after_mlp", "-1:after_mlp"], np.ones((9, 96))), "0:heads", "one site"),
        (
            {"0:after_mlp": np.ones((2, 9, 96)), "1:after_mlp": np.ones((3, 9, 96))},
            [],
            "one length",
        ),
        ({}, "0:heads", "a dict of arrays"),
        (np.ones((9, 96)), "0:heads", "a dict of arrays"),
        ({"0:after_layer": np.ones((9, 96))}, [], "at least one site"),
        ({"7:after_layer": np.ones((9, 96))}, "0:heads", "bad site"),
    ],
)
def test_bad_seeds(model, seeds, at, message):
    with pytest.raises(EmberError, match=message):
        model.linearize(IDS).vjp(seeds, at)


def test_a_closed_tape(model):
    with model.linearize(IDS) as tape:
        value = tape["0:heads"]
    assert "closed" in repr(tape)
    assert ("-1:heads" in tape, "9:heads" in tape) == (True, False)
    assert_same_bits(value, model.run(IDS, "0:heads")["0:heads"])
    for use in (lambda: tape["0:heads"], lambda: tape.vjp({"0:heads": value}, "0:key")):
        with pytest.raises(EmberError, match="this tape is closed"):
            use()
    with pytest.raises(EmberError, match="cannot be pickled"):
        pickle.dumps(tape)


def test_what_cannot_fit_is_refused_before_any_work(model, monkeypatch):
    tape, seen = model.linearize(IDS), []
    monkeypatch.setattr(capacity, "spare_memory", lambda: 1000)
    monkeypatch.setattr(capacity, "_UNCHECKED_BYTES", 0)
    observer = ember.hook("0:heads", lambda *_: seen.append(1), observation_only=True)
    with pytest.raises(EmberError, match=r"not enough memory: the tape .* of 9 token"):
        model.linearize(IDS, observer)
    assert not seen
    with pytest.raises(EmberError, match="not enough memory: the gradients of 4 seed"):
        tape.vjp({"1:heads": np.ones((4, 9, 6, 16))}, "*:neurons")


def test_bad_settings_and_hooks(model, tiny_file):
    with pytest.raises(EmberError, match="hold must be"):
        model.linearize(IDS, hold=["mlp"])
    with pytest.raises(EmberError, match="recurrent layers have no patterns"):
        ember.load(tiny_file("qwen35")).linearize(IDS, hold=["patterns"])
    tape = model.linearize(IDS, ember.hook("0:after_mlp", lambda event, values: values.fill(1)))
    assert tape.vjp({"1:heads": np.ones((9, 6, 16))}, "0:after_layer")["0:after_layer"].any()
    with pytest.raises(EmberError, match="cannot differentiate through"):
        tape.vjp({"1:heads": np.ones((9, 6, 16))}, "0:heads")


def test_rows_after_a_run_in_a_recurrent_model(tiny_file):
    model = ember.load(tiny_file("qwen35"))
    after = [model.run(IDS[:4], ["*:key", "*:value"])]
    with pytest.raises(EmberError, match="recurrent"):
        model.gradients_batch([IDS], research.logit_difference(3, 7), ["0:heads"], after=after)
