"""The fit of an SAE, and its features' strongest examples."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sae_cases as cases
import tiny
from sae_cases import exact_tensors, write_sae

import ember
from ember import EmberError
from ember.research import SAE, replay, survey_features

PROMPTS = [tiny.IDS[start : start + 3 + start % 11] for start in range(50)]
TEXTS = ["the rain in spain", "1234, he said", "é🙂"]


def exact(model, folder, tensors=(), settings=(), **options):
    settings = {"prepend_bos": False} | dict(settings)
    write_sae(folder, exact_tensors(96) | dict(tensors), **settings)
    return model.splice(SAE.load(folder, **options))


@pytest.fixture(scope="module")
def spliced(model, tmp_path_factory):
    """It reconstructs the values beyond 0.3 in size, and drops the others."""
    thresholds, folder = {"threshold": np.full(192, 0.3)}, tmp_path_factory.mktemp("sae")
    return exact(model, folder, thresholds, {"architecture": "jumprelu"})


def features_of(model, prompt):
    x = model.run(prompt, ["1:before_layer"])["1:before_layer"]
    both = np.hstack([x, -x])
    return np.where(both > 0.3, both, 0)


def test_the_figures_are_the_formulas(model, spliced):
    survey = survey_features(spliced, PROMPTS)
    x = np.vstack([run["1:before_layer"][1:] for run in model.run_batch(PROMPTS, "1:before_layer")])
    features = np.vstack([features_of(model, prompt)[1:] for prompt in PROMPTS])
    assert (survey.n_samples, survey.n_tokens, survey.doubts) == (50, len(x), [])
    assert survey.l0 == pytest.approx((np.abs(x) > 0.3).sum() / len(x))
    unexplained = np.square(x[np.abs(x) <= 0.3]).sum() / len(x) / x.var(axis=0).sum()
    assert 1 - survey.explained_variance == pytest.approx(unexplained, rel=1e-5)
    np.testing.assert_allclose(survey.frequency, (features > 0).mean(axis=0))
    np.testing.assert_array_equal(survey.largest, features.max(axis=0))


def test_the_figures_are_those_of_sae_lens_on_a_centered_stream(tiny_file):
    model, frozen = ember.load(tiny_file("gpt2", "f32")), tiny.frozen("saes")
    with pytest.warns(UserWarning, match="."):  # Its weights are random.
        survey = survey_features(model.splice(SAE.load(cases.FOLDER / "centered")), [cases.IDS])
    features, error, x = (frozen[f"centered.{key}"][1:] for key in ("features", "error", "input"))
    assert survey.l0 == np.count_nonzero(features) / 5
    expected = 1 - np.square(error).sum(axis=1).mean() / x.var(axis=0).sum()
    assert survey.explained_variance == pytest.approx(expected, rel=1e-4)


def test_examples_are_each_samples_strongest_token_in_order(model, spliced):
    prompts = [*PROMPTS, *PROMPTS]  # Of equal examples the first are kept.
    survey = survey_features(spliced, prompts, features=[150, 7, 0], n_examples=3)
    each = [features_of(model, prompt)[1:] for prompt in prompts]
    for feature in (0, 7, 150):
        best = [(-f[:, feature].max(), i, 1 + f[:, feature].argmax()) for i, f in enumerate(each)]
        found = survey.examples(feature)
        assert [(-e.activation, e.sample, e.position) for e in found] == sorted(best)[:3]
        for _, sample, at, *texts in found:
            ids = prompts[sample]
            parts = ids[max(0, at - 10) : at], ids[at : at + 1], ids[at + 1 : at + 5]
            spelled = (b"".join(model.tokenizer.token_bytes(part)) for part in parts)
            assert texts == [text.decode(errors="backslashreplace") for text in spelled]
    with pytest.raises(EmberError, match="no examples of feature 1 were kept"):
        survey.examples(1)


@pytest.mark.parametrize("has_bos", [False, True])
def test_a_long_sample_is_read_in_windows(model, spliced, has_bos):
    start = [model.tokenizer.bos_id] if has_bos else [9]
    ids = start + tiny.IDS[:21]
    survey = survey_features(spliced, [ids], window=11, n_examples=3)
    assert survey.n_tokens == 21
    windows = [(start if has_bos else [ids[at]]) + ids[at + 1 : at + 11] for at in (0, 10, 20)]
    rows = np.vstack([features_of(model, window)[1:] for window in windows])
    np.testing.assert_array_equal(survey.largest, rows.max(axis=0))
    for feature in range(192):
        for example in survey.examples(feature):
            assert example.activation == rows[example.position - 1, feature]
    assert survey_features(spliced, [tiny.IDS * 11]).window == 700


def test_files_tables_and_lists_give_the_same(spliced, tmp_path):
    (tmp_path / "lines.txt").write_text(" \r\n\r\n".join(TEXTS), "utf-8-sig")
    (tmp_path / "table.csv").write_text("\n".join(["id;Text", *(f"1;{t}" for t in TEXTS)]), "utf-8")
    expected = survey_features(spliced, TEXTS)
    sources = tmp_path / "lines.txt", tmp_path / "table.csv", pd.DataFrame({"text": TEXTS})
    for source in (*sources, iter(TEXTS)):
        found = survey_features(spliced, source, field="text")
        assert found.explained_variance == expected.explained_variance
        assert found.examples(3) == expected.examples(3)


def test_a_long_files_survey_names_no_folder_and_replays(spliced, tmp_path, monkeypatch):
    monkeypatch.setattr("ember.research.jobs.survey_features._MOST_RECORDED", 0)
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS))
    survey_features(spliced, tmp_path / "lines.txt").save(saved := tmp_path / "survey.json")
    assert str(tmp_path.parent) not in saved.read_text()
    assert replay(saved).causes == []
    # Ember 0.5.0 took this .txt file for a table, and kept its short row and its stray spaces.
    assert replay(Path(__file__).parents[1] / "pinned/survey-of-a-file/survey.json").causes == []


def test_a_missing_centering_is_found(tiny_file, tmp_path):
    """On centered rows this encoder is exact. Training never shapes its response to their mean."""
    model, encoder = ember.load(tiny_file("gpt2")), exact_tensors(96)["W_enc"]
    tensors = {"W_enc": encoder + np.sin(np.arange(96)) @ encoder / 96}
    with pytest.warns(UserWarning, match="with center=True, the SAE's squared error .* 100% lower"):
        survey_features(exact(model, tmp_path / "a", tensors, center=False), PROMPTS[:5])
    survey = survey_features(exact(model, tmp_path / "b", tensors, center=True), PROMPTS[:5])
    assert survey.explained_variance == pytest.approx(1)
    survey_features(exact(model, tmp_path / "c", center=False), PROMPTS[:5])


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"b_dec": np.ones(96)}, {"apply_b_dec_to_input": False}, "explained variance is only"),
        ({"b_enc": np.full(192, 0.05)}, {}, r"L0 is \S+, for 96 dimensions"),
    ],
)
def test_a_mismatch_is_said(model, tmp_path, tensors, settings, message):
    with pytest.warns(UserWarning, match=message):
        survey = survey_features(exact(model, tmp_path, tensors, settings), TEXTS)
    assert len(survey.doubts) == 1


def test_an_l0_far_from_that_of_training_is_said(tiny_file):
    sae = SAE.load(cases.FOLDER / "gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_2")
    with pytest.warns(UserWarning, match="the SAE's") as said:
        survey_features(ember.load(tiny_file("gemma3")).splice(sae), TEXTS)
    assert "but was 2 in training" in str(said[-1].message)


def test_an_sae_that_was_trained_with_a_bos_needs_a_choice(model, tmp_path):
    spliced = exact(model, tmp_path, settings={"prepend_bos": True})
    bare, begun = (survey_features(spliced, TEXTS, add_bos=each) for each in (False, True))
    assert begun.n_tokens == bare.n_tokens + 3
    with pytest.raises(EmberError, match=r"3 sample\(s\) start without.*add_bos=True"):
        survey_features(spliced, TEXTS)
    for bos, expected in ((False, bare), (True, begun)):
        loaded = ember.load(model.path, bos=bos).splice(spliced.saes[0])
        assert survey_features(loaded, TEXTS).l0 == expected.l0


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([[5], [6]], {}, "no sample has two tokens"),
        ([], {}, "no sample has two tokens"),
        ([[5, 6], [5, 999]], {}, r"samples\[1\]: token id 999"),
        ("missing.txt", {}, "cannot read missing.txt"),
        (7, {}, "a path or a list"),
        (TEXTS, {"window": 701}, "nor that the context"),
        (TEXTS, {"features": 192}, "no feature 192"),
        (TEXTS, {"layer": 0}, r"one of \[1\]"),
    ],
)
def test_bad_input(spliced, samples, options, message):
    with pytest.raises(EmberError, match=message):
        survey_features(spliced, samples, **options)


def test_a_late_text_that_cannot_fit_is_refused_before_any_work(spliced, batches, monkeypatch):
    texts = [*[tiny.IDS[:3]] * 400, (list(tiny.IDS) * 9)[:300]]
    n_bytes = 2 * 300 * 192 * 4  # Twice the features of the last text, without its cache.
    monkeypatch.setattr("ember.backends.capacity.spare_memory", lambda: n_bytes)
    monkeypatch.setattr("ember.backends.capacity._UNCHECKED_BYTES", 0)
    with pytest.raises(EmberError, match="the features of a window of 300 tokens"):
        survey_features(spliced, texts, window=300)
    assert not batches
