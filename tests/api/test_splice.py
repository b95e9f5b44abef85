"""A spliced model is a model, and its features are a site like any other."""

import pickle
import shutil

import numpy as np
import pytest
import sae_cases as cases
import tiny
from helpers import LEVELS, assert_same_bits, load_at
from sae_cases import random_tensors, write_sae

import ember
from ember import EmberError
from ember.api.access import sae_choices
from ember.experiments import Add, Patch, Scale, Zero
from ember.research import SAE, replay

IDS = tiny.IDS[:20]
STAGES = """before_layer attention_input query key value heads after_attention mid_layer mlp_input
    pre_activation neurons after_mlp after_layer""".split()  # noqa: SIM905
SETTLED = {"center": False, "fold_value_biases": False}


def sae_at(model, site, folder):
    width = int(np.prod(model.site_shape(site)))
    return SAE.load(write_sae(folder, random_tensors(width)), site=site, **SETTLED)


@pytest.fixture
def sae(model, tmp_path):
    return sae_at(model, "1:before_layer", tmp_path / "sae")


@pytest.mark.parametrize("name", ["gpt2", "gemma4", "gptneox"])
def test_at_every_stage_no_bit_changes_until_an_edit_adds_its_direction(tiny_file, name, tmp_path):
    model = ember.load(tiny_file(name, "f32"))
    plain = model.run(IDS, model.sites, "all")
    for stage in [stage for stage in STAGES if (name, stage) != ("gptneox", "mid_layer")]:
        sae = sae_at(model, site := f"1:{stage}", tmp_path / stage)
        spliced = model.splice(sae)
        idle = [Scale("1:features", 1), Scale("1:reconstruction_error", 1)]
        for experiment in (None, idle):
            run = spliced.run(IDS, spliced.sites, "all", experiment)
            for each in model.sites:
                assert_same_bits(run[each], plain[each])
        steered = spliced.run(IDS, experiment=Add("1:features", 2.0, neurons=5, positions=[3, -1]))
        direction = 2 * sae.directions(5).reshape(model.site_shape(site))
        expected = model.run(IDS, experiment=Add(site, direction, positions=[3, -1])).logits
        np.testing.assert_allclose(steered.logits, expected, atol=1e-4)
        assert np.abs(expected - plain.logits[-1:]).max() > 1e-3


@pytest.mark.parametrize(("folder", "factor"), [("scaled", 0.3), ("topk_by_norm", None)])
def test_a_direction_is_what_a_rescaled_feature_adds(tiny_file, folder, factor):
    sae = SAE.load(cases.FOLDER / folder, scaling_factor=factor)
    model = ember.load(tiny_file("llama3", "f32"))
    found = model.splice(sae).run(IDS, experiment=Add("0:features", 1.0, neurons=[5])).logits
    expected = model.run(IDS, experiment=Add(sae.site, sae.directions(5))).logits
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_nothing_of_an_sae_runs_unless_someone_asks(model, sae):
    def n_ops(model, capture=()):
        model.run(IDS, capture, trace=(trace := ember.Trace()))
        return len(trace.events)

    spliced = model.splice(sae)
    assert n_ops(model) == n_ops(spliced) < n_ops(spliced, ["1:features"])


def test_a_decoder_of_columns_is_not_read_for_a_capture(tiny_file):
    model = ember.load(tiny_file("llama3", "f32")).splice(SAE.load(cases.LAYOUTS / "L0M"))
    for experiment, is_read in ((None, False), (Zero("0:features"), True)):
        model.run(IDS, ["0:features"], experiment=experiment, trace=(trace := ember.Trace()))
        assert ("sae_decoder" in str(trace.events)) == is_read


def test_without_its_error_a_site_is_the_reconstruction(model, sae):
    tensors, spliced = random_tensors(96), model.splice(sae)
    features = spliced.run(IDS, ["1:features"])["1:features"]

    def reconstruct(event, values):
        return features @ tensors["W_dec"] + tensors["b_dec"]

    expected = model.run(IDS, experiment=ember.hook("1:before_layer", reconstruct)).logits
    found = spliced.run(IDS, experiment=Zero("1:reconstruction_error")).logits
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_unedited_splice_changes_no_gradient(model, sae):
    spliced, at = model.splice(sae), ["*:heads", "*:before_layer"]
    plain = model.gradients(IDS, cases.WEIGHTS, at)
    found = spliced.gradients(IDS, cases.WEIGHTS, [*at, "1:features", "1:reconstruction_error"])
    for site, gradient in plain.captures.items():
        np.testing.assert_array_equal(found[site], gradient)
    np.testing.assert_array_equal(found["1:reconstruction_error"], plain["1:before_layer"])


def outcome(model, saes):
    for sae in saes:
        model = model.splice(sae)
    edits = [Scale("*:features", 3, neurons=cases.DOUBLED), Zero("1:reconstruction_error")]
    sites = ["*:features", "*:reconstruction_error", "0:before_layer"]
    [_, run] = model.run_batch([IDS[:7], IDS], sites, "all", edits)
    alone = model.run(IDS, sites, "all", edits)
    gradients = model.gradients(IDS, cases.WEIGHTS, sites, experiment=edits)
    done = model.complete(IDS[:5], 3, experiment=edits, capture=["1:features"])
    again = model.run([*IDS[:5], *done.tokens[:2]], ["1:features"], experiment=edits)
    assert_same_bits(done["1:features"][:7], again["1:features"])
    for site, values in alone.captures.items():
        assert_same_bits(run[site], values)
    return [run.logits, *run.captures.values(), *gradients.captures.values()]


PAIRS = [("layer_norm", "standard"), ("topk_by_norm", "sparsify/layers.1.mlp"), ("gated", "topk")]
PAIRS.append((cases.LAYOUTS / "L0M", cases.LAYOUTS / cases.QWEN_SCOPE))


@pytest.mark.parametrize("folders", PAIRS)
def test_the_same_bits_on_every_level_and_thread_count(tiny_file, folders):
    path, saes = tiny_file("llama3", "f32"), [SAE.load(cases.FOLDER / name) for name in folders]
    expected = outcome(ember.load(path, threads=1), saes)
    for level in LEVELS:
        for pair in zip(outcome(load_at(level, path, threads=3), saes), expected, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("n_gpu_layers", [1, 2])
def test_the_same_bits_with_layers_on_a_device(model, device, n_gpu_layers, tmp_path):
    transcoder = write_sae(
        tmp_path / "transcoder",
        random_tensors(96),
        "blocks.1.ln2.hook_normalized",
        architecture="transcoder",
        hook_name_out="blocks.1.hook_mlp_out",
    )
    offloaded = ember.load(model.path, n_gpu_layers=n_gpu_layers, device=device)
    for stage, second in (("heads", SAE.load(transcoder)), ("key", None), ("after_layer", None)):
        saes = [sae_at(model, f"{layer}:{stage}", tmp_path / f"{stage}{layer}") for layer in (0, 1)]
        saes[1] = second or saes[1]
        for pair in zip(outcome(offloaded, saes), outcome(model, saes), strict=True):
            assert_same_bits(*pair)


def test_a_hook_and_a_patch_edit_features(model, sae):
    spliced = model.splice(sae)
    donor = spliced.run(IDS[::-1], ["1:features"])
    patched = spliced.run(IDS, experiment=Patch("1:features", donor)).logits
    hook = ember.hook("1:features", lambda event, values: donor["1:features"])
    assert_same_bits(spliced.run(IDS, experiment=hook).logits, patched)
    assert not np.allclose(patched, model.run(IDS).logits)


def test_the_original_model_is_left_alone(model, sae):
    spliced = model.splice(sae)
    assert (model.saes, spliced.saes) == ((), (sae,))
    assert spliced.unspliced().sites == model.sites
    assert set(spliced.sites) - set(model.sites) == {"1:features", "1:reconstruction_error"}
    spliced.close()
    model.run(IDS)
    with pytest.raises(EmberError, match=r"1:features.*splice"):
        model.run(IDS, ["1:features"])


def test_a_spliced_model_pickles_by_reference(model, sae):
    spliced, edit = model.splice(sae), Zero("1:features")
    pickled, opener = pickle.dumps(spliced), pickle.loads(pickle.dumps(spliced.opener()))
    assert len(pickled) < 2000
    assert opener == spliced.opener() != model.opener()
    expected = spliced.run(IDS, experiment=edit).logits
    for twin in (pickle.loads(pickled), opener()):
        assert_same_bits(twin.run(IDS, experiment=edit).logits, expected)
    write_sae(sae.path.parent, random_tensors(96), apply_b_dec_to_input=False)
    with pytest.raises(EmberError, match="other weights or settings"):
        pickle.loads(pickled)


def test_weights_that_change_on_disk_stop_the_model(model, sae):
    spliced = model.splice(sae)
    sae.path.write_bytes(b"")
    with pytest.raises(EmberError, match="sae_weights"):
        spliced.run(IDS, ["1:features"])


def test_a_manifest_records_the_splice_and_replays(model, sae, tmp_path):
    done = model.splice(sae).complete(IDS, 2, experiment=Scale("1:features", 3), record=True)
    assert done.manifest.data["saes"][0]["sha256"] == sae.sha256
    assert "saes" not in model.run(IDS, record=True).manifest.data
    assert replay(done.manifest)
    assert replay(done.manifest, model)
    other = SAE.load(write_sae(tmp_path / "other", random_tensors(96, seed="other")))
    assert "another SAE" in replay(done.manifest, model.splice(other)).causes[0]

    (moved := tmp_path / "moved").mkdir()
    done.manifest.save(moved / "run.json")
    shutil.move(sae.path.parent, tmp_path / "away")
    with pytest.raises(EmberError, match=r"the SAE .* is not on this machine"):
        replay(moved / "run.json")
    shutil.move(tmp_path / "away", moved / "sae")
    assert replay(moved / "run.json")


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (64, {}, "has the width 64, but this model's 1:before_layer has 96"),
        (96, {"site": "2:before_layer"}, "it has 2 layers"),
        (96, {"site": "1:pattern"}, "there an SAE fits before_layer, "),
        (96, {"site": "1:mlp_normalized"}, "cannot write there"),
        (96, {"center": True}, "center is only for a model with LayerNorm"),
        (96, {"fold_value_biases": True}, "only for an SAE at heads"),
    ],
)
def test_an_sae_that_does_not_fit_is_refused(model, tmp_path, width, options, message):
    with pytest.raises(EmberError, match=message):
        model.splice(SAE.load(write_sae(tmp_path, random_tensors(width)), **options))


def test_other_misuse_is_refused(model, sae, tiny_file):
    with pytest.raises(EmberError, match="has an SAE already"):
        model.splice(sae).splice(sae)
    with pytest.raises(EmberError, match=r"what research\.SAE\.load returns"):
        model.splice(str(sae.path))
    with pytest.raises(EmberError, match="after a further norm"):
        ember.load(tiny_file("gemma3")).splice(SAE.load(cases.FOLDER / "sparsify/layers.1.mlp"))


def test_value_biases_cannot_be_folded_where_attention_has_sinks(tiny_file, tmp_path):
    model = ember.load(tiny_file("gpt_oss"))
    width = int(np.prod(model.site_shape("1:heads")))
    sae = SAE.load(write_sae(tmp_path, random_tensors(width), "blocks.1.attn.hook_z"))
    assert sae_choices(model.splice(sae), sae) == {}
    with pytest.raises(EmberError, match="its attention has sinks"):
        model.splice(sae.with_options(fold_value_biases=True))


@pytest.mark.parametrize(
    ("hook", "option"), [("hook_resid_pre", "center"), ("attn.hook_z", "fold_value_biases")]
)
def test_what_the_files_leave_open_is_refused(tiny_file, tmp_path, hook, option):
    model = ember.load(tiny_file("gpt2"))
    sae = SAE.load(write_sae(tmp_path, random_tensors(96), f"blocks.1.{hook}"))
    with pytest.raises(EmberError, match=f"Give {option}=True or False"):
        model.splice(sae)
    assert sae_choices(model, sae.with_options(**{option: False})) == {option: False}


def test_a_hook_on_either_side_of_a_layer_norms_gain_is_refused(tiny_file, tmp_path):
    tensors, hook = random_tensors(96), "blocks.1.ln2.hook_normalized"
    where = {"architecture": "transcoder", "hook_name_out": "blocks.1.hook_mlp_out"}
    sae = SAE.load(write_sae(tmp_path, tensors, hook, **where), center=False)
    with pytest.raises(EmberError, match="site='1:mlp_normalized' for before"):
        ember.load(tiny_file("gpt2")).splice(sae)
