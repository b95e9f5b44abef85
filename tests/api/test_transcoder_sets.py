"""A whole set of transcoders in a model, against its formulas in float64."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import sae_cases
import tiny
from helpers import LEVELS, assert_same_bits, load_at
from transcoder_sets import random_layers, reconstruction, write_layers, write_set

import ember
from ember import EmberError, research
from ember.experiments import Add, Scale, Zero
from ember.formats.sae.coder import Matrix
from ember.formats.sae.sae import Transcoders
from ember.formats.tensors import TENSOR_TYPES, Tensor
from ember.research import SAE

IDS, N_FEATURES, GEMMA = tiny.IDS[:7], 21, "gemma-scope-2"
KINDS = {
    "relu with a skip": {"activation": "relu", "skip": True, "dtype": "BF16"},
    "jumprelu": {"dtype": "F16"},
    "cross-layer": {"cross_layer": True},
    "cross-layer relu": {"cross_layer": True, "activation": "relu", "dtype": "BF16"},
    "gemma": {"layout": GEMMA, "skip": True},
    "gemma cross-layer": {"layout": GEMMA, "cross_layer": True, "skip": True, "dtype": "F16"},
}


@pytest.fixture(scope="module")
def plain(tiny_file):
    model = ember.load(tiny_file("gemma3", "f32"))
    assert model.info.n_layers >= 3
    return model


def sizes(model):
    return model.info.n_layers, model.info.hidden_size, N_FEATURES


@pytest.fixture(scope="module", params=["cross-layer", "gemma cross-layer"])
def crossing(request, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    layers = write_set(folder, *sizes(plain), **KINDS[request.param])
    return plain.splice(Transcoders.load(folder)), layers


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


def assert_follows_the_formulas(spliced, layers):
    run = spliced.run(IDS, spliced.sites)
    inputs = [run[f"{n}:mlp_input"] for n in range(len(layers))]
    features = [each.features(x) for each, x in zip(layers, inputs, strict=True)]
    for n, x in enumerate(inputs):
        assert 0 < np.count_nonzero(features[n]) < features[n].size
        assert_close(run[f"{n}:features"], features[n])
        error = run[f"{n}:after_mlp"] - reconstruction(layers, features, n, x)
        assert_close(run[f"{n}:reconstruction_error"], error)
    return run


@pytest.mark.parametrize("kind", KINDS)
def test_features_and_errors_follow_the_formulas_and_no_bit_changes(plain, tmp_path, kind):
    layers = write_set(tmp_path, *sizes(plain), **KINDS[kind])
    spliced, expected = plain.splice(SAE.load(tmp_path)), plain.run(IDS, plain.sites)
    idle = [Scale("*:features", 1), Scale("*:reconstruction_error", 1)]
    for run in (
        assert_follows_the_formulas(spliced, layers),
        spliced.run(IDS, plain.sites, experiment=idle),
    ):
        for site in plain.sites:
            assert_same_bits(run[site], expected[site])
    assert_same_bits(spliced.saes[1].directions([4, 2]), layers[1].W_dec[[4, 2], 0].astype("f4"))


def test_top_k_has_no_relu(plain, tmp_path):
    layers = write_set(tmp_path, *sizes(plain), activation="topk", n_active=15)
    layers = [each._replace(b_enc=each.b_enc - 2) for each in layers]
    write_layers(tmp_path, layers, False)
    run = assert_follows_the_formulas(plain.splice(SAE.load(tmp_path)), layers)
    assert (run["1:features"] < 0).any()


def hooked(site, values):
    return ember.hook(site, lambda event, _: values)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", ["jumprelu", "topk_skip", "cross_layer", "gemma_scope_2"])
def test_against_what_circuit_tracer_wrote_and_computed(plain, name, backend):
    folder = tiny.FROZEN / "transcoders"
    expected = np.load(folder / "expected.npz")
    spliced = ember.load(plain.path, backend=backend).splice(SAE.load(folder / name))
    edits = [hooked(f"{n}:mlp_input", x) for n, x in enumerate(expected["inputs"])]
    edits.append(Zero("*:reconstruction_error"))
    run = spliced.run(IDS[:2], ["*:features", "*:after_mlp"], experiment=edits)
    for n in range(plain.info.n_layers):
        assert_close(run[f"{n}:features"], expected[f"{name}.features"][n])
        assert_close(run[f"{n}:after_mlp"], expected[f"{name}.outputs"][n])


def test_an_edit_adds_its_slices_to_its_own_layer_and_each_later_one(plain, crossing):
    spliced, layers = crossing
    found = spliced.run(IDS, experiment=Add("1:features", 2.0, neurons=5, positions=[3, -1]))
    slices = list(enumerate(layers[1].W_dec[5], 1))
    edits = [Add(f"{n}:after_mlp", 2 * row, positions=[3, -1]) for n, row in slices]
    assert_close(found.logits, plain.run(IDS, experiment=edits).logits)
    assert np.abs(found.logits - plain.run(IDS, experiment=edits[0]).logits).max() > 0.01
    for n, row in slices:
        assert_same_bits(spliced.saes[1].directions(5, layer=n), row.astype(np.float32))
    with pytest.raises(EmberError, match="write to layer 1 to 5, not to 0"):
        spliced.saes[1].directions(5, layer=0)


def test_without_errors_it_is_the_replacement_model_also_after_an_edit(plain, crossing):
    (spliced, layers), inputs, features = crossing, [], []

    def read(event, x):
        inputs.append(x.copy())
        features.append(layers[len(features)].features(x) * (3 if len(features) == 1 else 1))

    def write(event, _):
        return reconstruction(layers, features, len(inputs) - 1, inputs[-1])

    hooks = [ember.hook("*:mlp_input", read), ember.hook("*:after_mlp", write)]
    edits = [Zero("*:reconstruction_error"), Scale("1:features", 3)]
    found, expected = spliced.run(IDS, experiment=edits), plain.run(IDS, experiment=hooks)
    assert_close(found.logits, expected.logits)


def work(model, **options):
    model.run(IDS, trace=(trace := ember.Trace()), **options)
    return len(trace.events)


def test_only_what_is_asked_for_runs_and_only_a_record_hashes(plain, tmp_path):
    write_set(tmp_path, *sizes(plain), cross_layer=True)
    spliced = plain.splice(transcoders := SAE.load(tmp_path))
    spliced.complete(IDS, 1, experiment=Zero("4:features"), capture=["5:features"])
    metric = research.logit_difference(3, 4)
    sweep = research.ablation_sweep(spliced, [IDS[:2]], "features", metric=metric, layers=[5])
    assert plain.path.name in sweep._repr_html_()
    assert not any("sha256" in vars(sae.arrays) for sae in transcoders)
    pickle.loads(pickle.dumps(sweep)).save(tmp_path / "sweep.json")
    saved = json.loads((tmp_path / "sweep.json").read_text())["saes"]
    assert [each["sha256"] for each in saved] == [sae.sha256 for sae in transcoders]
    assert work(spliced) == work(plain)
    # One layer's encoder and decoder, and two slices with their sums: no other layer's ops.
    assert work(spliced, experiment=Zero("4:features")) <= work(plain) + 10


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("cross_layer", [False, True])
def test_inactive_features_decoder_rows_are_not_read(plain, tmp_path, cross_layer, backend):
    layers = random_layers(*sizes(plain), cross_layer)
    for each in layers:
        each.b_enc[::2], each.W_dec[::2] = -1000, np.nan
    write_layers(tmp_path, layers, cross_layer)
    spliced = ember.load(plain.path, backend=backend).splice(SAE.load(tmp_path))
    edits = [Scale("*:features", 2), Zero("*:reconstruction_error")]
    run = spliced.run(IDS, ["*:reconstruction_error"], experiment=edits)
    assert all(np.isfinite(each).all() for each in (run.logits, *run.captures.values()))
    assert np.isnan(spliced.saes[0].directions(0)).all()


@pytest.mark.parametrize("hold", [[], ["mlps"]])
def test_a_features_gradient_sums_over_the_layers_that_it_writes_to(crossing, hold):
    spliced, layers = crossing
    seed = {"5:after_layer": np.random.default_rng(0).standard_normal((len(IDS), 42))}
    with spliced.linearize(IDS, hold=hold) as tape:
        found, outputs = tape.vjp(seed, ["*:features"]), tape.vjp(seed, ["*:after_mlp"])
    for n, each in enumerate(layers):
        later = np.stack([outputs[f"{m}:after_mlp"] for m in range(n, len(layers))])
        assert_close(found[f"{n}:features"], np.einsum("lrw,flw->rf", later, each.W_dec))


def test_other_gradients_keep_their_bits(plain, crossing):
    at = ["0:before_layer", "2:mlp_input", "3:after_mlp"]
    expected = plain.gradients(IDS, sae_cases.WEIGHTS, at)
    for more in ([], ["*:features", "*:reconstruction_error"]):
        found = crossing[0].gradients(IDS, sae_cases.WEIGHTS, at + more)
        for site, gradient in expected.captures.items():
            np.testing.assert_array_equal(found[site], gradient)


def test_other_gradients_read_no_weight_of_a_set(plain, tmp_path):
    layers = random_layers(*sizes(plain), True)
    write_layers(tmp_path, [x._replace(W_enc=x.W_enc * np.nan) for x in layers], True)
    spliced, at = plain.splice(SAE.load(tmp_path)), ["0:before_layer"]
    found, expected = (x.gradients(IDS, sae_cases.WEIGHTS, at)[at[0]] for x in (spliced, plain))
    assert_same_bits(found, expected)


def test_the_gradient_of_the_replacement_model_is_its_slope(crossing):
    spliced = ember.load(crossing[0].path, backend="reference").splice(crossing[0].saes)
    no_errors, site = Zero("*:reconstruction_error"), "1:features"
    found = crossing[0].gradients(IDS, sae_cases.WEIGHTS, [site], experiment=no_errors)[site]

    def value(step):
        edits = [no_errors, Add(site, step, neurons=4, positions=[2])]
        return spliced.run(IDS, experiment=edits).logits[-1].astype("f8") @ sae_cases.WEIGHTS

    assert found[2, 4] == pytest.approx((value(1e-3) - value(-1e-3)) / 2e-3, rel=0.02)


def test_variants_that_resume_have_the_bits_of_full_runs(crossing):
    spliced, background = crossing[0], [Scale("0:features", 2), Zero("4:reconstruction_error")]
    stages = "features", "reconstruction_error", "mlp_input", "after_mlp", "after_layer"
    variants = [Scale(f"2:{stage}", 0.5, positions=[3]) for stage in stages]
    [_, *found] = spliced.run_variants([IDS], variants, background)
    assert len(found) == len(variants)
    for each in found:
        expected = spliced.run(IDS, experiment=[*background, variants[each.variant]]).logits
        assert_same_bits(each.logits, expected)


def test_a_sweep_over_features(crossing):
    spliced, metric = crossing[0], research.logit_difference(3, 4)
    sweep = research.ablation_sweep(spliced, [IDS], "features", metric=metric, layers=[1])
    feature = int(spliced.run(IDS, ["1:features"])["1:features"][-1].argmax())
    [logits] = spliced.run(IDS, experiment=Zero("1:features", neurons=feature)).logits
    assert sweep.values[0, 0, feature] == pytest.approx(logits[3] - logits[4], abs=1e-6)


def outcome(model, transcoders):
    model, sites = model.splice(transcoders), ["4:features", "5:reconstruction_error"]
    edits = [Scale("0:features", 3), Zero("1:reconstruction_error")]
    [_, run] = model.run_batch([IDS[:3], IDS], sites, "all", edits)
    done = model.complete(IDS[:4], 3, experiment=edits, capture=sites)
    again = model.run([*IDS[:4], *done.tokens[:2]], sites, experiment=edits)
    alone = model.run(IDS, sites, "all", edits)
    for site in sites:
        assert_same_bits(done[site][:6], again[site])
        assert_same_bits(run[site], alone[site])
    gradients = model.gradients(IDS, sae_cases.WEIGHTS, ["0:features"], experiment=edits)
    return run.logits, gradients["0:features"]


def test_the_same_bits_in_batches_with_a_cache_and_on_every_level(plain, crossing):
    expected = outcome(ember.load(plain.path, threads=1), transcoders := crossing[0].saes)
    for level in LEVELS:
        found = outcome(load_at(level, plain.path, threads=3), transcoders)
        for pair in zip(found, expected, strict=True):
            assert_same_bits(*pair)


def test_the_same_bits_with_layers_on_a_device(plain, crossing, device):
    offloaded = ember.load(plain.path, n_gpu_layers=3, device=device)
    for pair in zip(*(outcome(x, crossing[0].saes) for x in (offloaded, plain)), strict=True):
        assert_same_bits(*pair)


@pytest.mark.filterwarnings("ignore:.*SAE's")
def test_a_survey_of_one_layer_counts_the_earlier_ones(tiny_file, tmp_path):
    model = ember.load(tiny_file("gpt2", "f32"))  # With LayerNorm, it also tries to center.
    layers = write_set(tmp_path, *sizes(model), True, hooks=("hook_resid_mid", "hook_mlp_out"))
    survey = research.survey_features(model.splice(SAE.load(tmp_path)), [IDS], layer=1)
    run = model.run(IDS, ["*:mid_layer", "1:after_mlp"])
    features = [each.features(run[f"{n}:mid_layer"][1:]) for n, each in enumerate(layers)]
    target = run["1:after_mlp"][1:]
    error = np.square(target - reconstruction(layers, features, 1, None)).sum()
    spread = np.square(target - target.mean(axis=0)).sum()
    assert survey.explained_variance == pytest.approx(1 - error / spread, rel=1e-4)


def test_coders_in_memory_with_no_activation(plain, crossing):
    def chosen(decoder):
        rows = decoder.of_inputs([3, 1])
        return Matrix(Tensor("chosen", TENSOR_TYPES[0], rows.shape, rows.view(np.uint8)), True)

    (spliced, layers), members = crossing, []
    for sae, each in zip(spliced.saes, layers, strict=True):
        data = each.W_enc[[3, 1]].astype(np.float32)
        coder = replace(
            sae.coder,
            activation="identity",
            encoder=Matrix(Tensor("e", TENSOR_TYPES[0], data.shape, data.view(np.uint8)), False),
            encoder_bias=sae.coder.encoder_bias[[3, 1]],
            decoder=chosen(sae.coder.decoder),
            later_decoders=(),
        )
        members.append(replace(sae, coder=coder))
    run = plain.splice(members).run(IDS, ["2:mlp_input", "2:features"])
    expected = run["2:mlp_input"] @ layers[2].W_enc.T + layers[2].b_enc
    assert_close(run["2:features"], expected[:, [3, 1]])
    assert_close(spliced.saes[2].directions([3], layer=4), layers[2].W_dec[[3], 2])


def test_records_and_pickles_cover_a_decoders_file(model, tmp_path):
    layers = write_set(folder := tmp_path / "set", *sizes(model), True)
    spliced, edit = model.splice(SAE.load(folder)), Scale("0:features", 3)
    pickled, done = pickle.dumps(spliced), spliced.complete(IDS, 2, experiment=edit, record=True)
    expected = spliced.run(IDS, experiment=edit).logits
    assert_same_bits(pickle.loads(pickled).run(IDS, experiment=edit).logits, expected)
    done.manifest.save(tmp_path / "run.json")
    assert research.replay(tmp_path / "run.json")

    layers[0].W_dec[0, 1, 0] += 1
    write_layers(tmp_path / "other", layers, True)
    shutil.copyfile(tmp_path / "other/W_dec_0.safetensors", folder / "W_dec_0.safetensors")
    with pytest.raises(EmberError, match=r"W_dec_0\.safetensors was changed"):
        spliced.run(IDS)
    with pytest.raises(EmberError, match="other weights or settings"):
        pickle.loads(pickled)
    assert "another SAE" in research.replay(tmp_path / "run.json").causes[0]


@pytest.mark.parametrize("cross_layer", [False, True])
@pytest.mark.parametrize(("n_layers", "cause"), [(5, "it lacks layer 5"), (7, "it is for another")])
def test_a_set_must_have_the_models_layers(plain, tmp_path, cross_layer, n_layers, cause):
    write_set(tmp_path, n_layers, 42, 2, cross_layer)
    with pytest.raises(EmberError, match=f"{n_layers} layer.*this model has 6 layers: {cause}"):
        plain.splice(SAE.load(tmp_path))


def test_only_a_per_layer_set_can_be_spliced_in_part(plain, crossing, tmp_path):
    members = crossing[0].saes
    for part, missing in (
        (members[0], "layers 1, 2"),
        (members[5], "layers 0, 1"),
        (members[1:], "layer 0"),
    ):
        with pytest.raises(EmberError, match=f"one layer of a cross-layer set.*lacks {missing}"):
            plain.splice(part)
    write_set(tmp_path / "other", *sizes(plain), True)
    with pytest.raises(EmberError, match="layers of several sets"):
        plain.splice([SAE.load(tmp_path / "other")[0], *members[1:]])
    write_set(tmp_path / "each", *sizes(plain))
    each = SAE.load(tmp_path / "each")
    assert plain.splice([each[4], each[1]]).saes == (each[1], each[4])
    with pytest.raises(EmberError, match="a layer can have only one"):
        plain.splice([each[1], each[1]])


def test_the_mlps_own_output_is_refused_where_a_norm_follows(plain, model, tmp_path):
    for each in (plain, model):
        write_set(
            tmp_path / each.info.architecture, *sizes(each), hooks=("mlp.hook_in", "mlp.hook_out")
        )
    assert model.splice(SAE.load(tmp_path / "llama")).saes[1].output_site == "1:after_mlp"
    for options in ({}, {"site": "mlp_input"}):
        with pytest.raises(EmberError, match=r"mlp\.hook_out.*after a further norm"):
            plain.splice(SAE.load(tmp_path / "gemma3", **options))
