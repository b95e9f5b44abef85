"""Sweeps over an SAE's features, and their extraction."""

import json

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits
from sae_cases import random_tensors, write_sae

import ember
from ember import EmberError, research
from ember.experiments import Add, Patch, Scale, Zero
from ember.research import SAE
from ember.research.extraction import shards

CLEAN, CORRUPT = [tiny.IDS[:5], tiny.IDS[5:9]], [tiny.IDS[10:15], tiny.IDS[15:19]]
METRIC = research.logit_difference(3, 4)
SITE, N_FEATURES = "0:features", 60


def splice(model, folder, seed="", hook="blocks.0.hook_resid_post"):
    tensors = random_tensors(96, N_FEATURES, seed)
    return model.splice(SAE.load(write_sae(folder, tensors, hook, architecture="topk", k=3)))


@pytest.fixture(scope="module")
def spliced(model, tmp_path_factory):
    return splice(model, tmp_path_factory.mktemp("sae"))


def one_by_one(model, prompts, edit_for, background=()):
    return [
        [
            METRIC(model, prompt, [*background, edit_for(i, feature)])
            for feature in range(N_FEATURES)
        ]
        for i, prompt in enumerate(prompts)
    ]


def test_a_sweep_of_ones_own_variants(spliced):
    background = Scale(SITE, 2)
    variants = [Zero(SITE, positions=-1), Add(SITE, 1.0, neurons=7), Zero("1:heads", heads=1)]
    variants += [Zero("0:reconstruction_error"), Scale("0:after_layer", 2), Zero("0:after_mlp")]
    found = research.sweep(spliced, CLEAN, variants, METRIC, background).values
    expected = [[METRIC(spliced, ids, [background, each]) for each in variants] for ids in CLEAN]
    np.testing.assert_array_equal(found, expected)


def test_ablating_each_feature_runs_only_the_active_ones(spliced, monkeypatch):
    background, counts = [Add(SITE, 1.0, neurons=59)], []
    run_variants = ember.Model.run_variants

    def counting(self, prompts, variants, *rest, **options):
        counts.append(len(variants))
        return run_variants(self, prompts, variants, *rest, **options)

    monkeypatch.setattr(ember.Model, "run_variants", counting)
    found = research.ablation_sweep(
        spliced, CLEAN, "features", metric=METRIC, experiment=background
    )
    assert sum(counts) <= 3 * 9 + 1
    expected = one_by_one(spliced, CLEAN, lambda _, at: Zero(SITE, neurons=at), background)
    assert found.layers == [0]
    np.testing.assert_array_equal(found.values[:, 0], expected)
    assert found.change[0, 59]


def test_a_mean_can_switch_on_a_feature_that_no_prompt_has(spliced):
    options = {"metric": METRIC, "ablation": "mean", "mean_of": CORRUPT}
    found = research.ablation_sweep(spliced, CLEAN[:1], "features", **options)
    expected = one_by_one(
        spliced, CLEAN[:1], lambda _, at: research.mean_ablation(spliced, CORRUPT, SITE, neurons=at)
    )
    np.testing.assert_array_equal(found.values[:, 0], expected)


def test_patching_each_feature(spliced, tmp_path):
    found = research.patch_sweep(spliced, CLEAN, CORRUPT, "features", metric=METRIC, positions=-1)
    runs = spliced.run_batch(CLEAN, [SITE])
    expected = one_by_one(
        spliced, CORRUPT, lambda i, at: Patch(SITE, runs[i], neurons=at, positions=-1)
    )
    np.testing.assert_array_equal(found.values[:, 0], expected)
    top = found.plot(tmp_path / "features.png").axes[0].get_yticklabels()[0].get_text()
    assert top == f"0.{np.abs(found.recovered).argmax()}"


def test_attribution_patching_of_features(model, spliced):
    found = research.attribution_patching(
        spliced, CLEAN[0], CORRUPT[0], "features", metric=METRIC, verify=2
    )
    new, old = (run[SITE] for run in spliced.run_batch([CLEAN[0], CORRUPT[0]], [SITE]))
    slope = model.gradients(CORRUPT[0], METRIC, ["0:after_layer"])["0:after_layer"]
    expected = ((new - old) * (slope @ random_tensors(96, N_FEATURES)["W_dec"].T)).sum(axis=0)
    np.testing.assert_allclose(found.values[0, 0] - found.corrupt, expected, atol=1e-5)
    exact = research.patch_sweep(spliced, CLEAN[0], CORRUPT[0], "features", metric=METRIC)
    changes = [exact.values[0, 0, at] - exact.corrupt[0] for _, at in found.verification.cells]
    np.testing.assert_array_equal(found.verification.exact, changes)


def test_other_jobs_see_an_edit_of_features_or_refuse_it(model, spliced, tmp_path):
    last, edit = splice(model, tmp_path, hook="blocks.1.hook_resid_post"), Zero("*:features")
    lens = research.logit_lens(last, CLEAN[0], experiment=edit)
    assert_same_bits(lens.logits[-1], last.run(CLEAN[0], experiment=edit).logits)
    with pytest.raises(EmberError, match="cannot show an edit at 0:features"):
        research.direct_attribution(spliced, CLEAN, METRIC, edit)
    with pytest.raises(EmberError, match="splice an SAE in"):
        research.ablation_sweep(model, CLEAN, "features", metric=METRIC)
    for job in (
        lambda model: research.direct_attribution(model, CLEAN, METRIC).heads,
        lambda model: research.path_patch(model, CLEAN, CORRUPT, "1:query", metric=METRIC).values,
    ):
        np.testing.assert_array_equal(job(spliced), job(model))


def test_saved_work_is_not_reused_for_another_sae(model, spliced, tmp_path):
    other = splice(model, tmp_path / "other", "other")
    for job in (
        lambda model: research.sweep(model, CLEAN, [Zero(SITE)], METRIC, checkpoint=tmp_path / "c"),
        lambda model: research.extract(model, CLEAN, tmp_path / "out", sites=[SITE]),
    ):
        job(spliced)
        with pytest.raises(EmberError, match="another"):
            job(other)


def test_features_are_extracted_sparsely_with_every_bit(spliced, tmp_path):
    edit, options = Scale(SITE, -1, neurons=0), {"token_position": "all", "sites": [SITE]}
    run = research.extract(spliced, CLEAN, tmp_path, layers=0, experiment=edit, **options)
    expected = np.vstack([each[SITE] for each in spliced.run_batch(CLEAN, [SITE], "none", edit)])
    assert_same_bits(run[SITE], expected)
    entries = run.sparse(SITE)
    assert len(entries) <= (3 + 1) * len(expected)
    assert_same_bits(np.array(entries["value"]), expected[entries["row"], entries["feature"]])
    assert run.manifest["saes"][0]["sha256"] == spliced.saes[0].sha256
    assert research.validate_run(tmp_path)["sites"] == ["0:after_layer", SITE]
    with pytest.raises(EmberError, match="not stored sparsely"):
        run.sparse("0:after_layer")
    run.manifest["tensor_contract"]["sites"][0]["storage"] = "ember.sparse_entries.v2"
    (tmp_path / "manifest.json").write_text(json.dumps(run.manifest))
    with pytest.raises(EmberError, match="but this ember reads"):
        research.Extraction(tmp_path)[SITE]


def test_an_extraction_with_no_active_feature(spliced, tmp_path):
    run = research.extract(spliced, CLEAN, tmp_path, sites=[SITE], experiment=Zero(SITE))
    assert len(run.sparse(SITE)) == 0
    assert_same_bits(run[SITE], np.zeros((2, N_FEATURES), np.float32))


def test_a_sparse_extraction_resumes_to_the_same_bytes(spliced, tmp_path, monkeypatch):
    prompts, compute, calls = [[token, 5, 6] for token in range(30)], shards.compute_shard, []

    def extracted(name):
        run = research.extract(spliced, prompts, tmp_path / name, sites=[SITE])
        return run.sparse(SITE).tobytes()

    def stopping_once(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return compute(*arguments)

    expected = extracted("whole")
    monkeypatch.setattr(shards, "SHARD_TOKENS", 9)
    monkeypatch.setattr(shards, "compute_shard", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        extracted("out")
    pieces = tmp_path / "out.partial/pieces/sites/features_0000.npy"
    (pieces / "0").unlink()
    (pieces / "3").write_bytes(b"damaged")
    assert extracted("out") == expected
    assert len(calls) == 10 + 1 + 2
    assert not (tmp_path / "out.partial").exists()
