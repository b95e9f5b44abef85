"""Probes, on extractions of a tiny model in which some values are planted."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from job_cases import bits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import PredefinedSplit

import ember
from ember import EmberError, research
from ember.experiments import Add, PerPrompt, ProjectOut
from ember.research.probing.scores import HeldOut

PINNED = Path(__file__).parents[1] / "pinned"
SITE, N = "1:after_layer", 120
_DRAWS = np.random.RandomState(0)
PROMPTS = _DRAWS.randint(10, 300, (N, 3)).tolist()
IS_YES = _DRAWS.rand(N) < 0.3
PLANTED = np.eye(96, dtype=np.float32)[7]


def extracted(model, folder, **options):
    """The label is added at the second layer's output, so the first cannot tell it."""
    samples = {
        "tokens": PROMPTS,
        "label": np.where(IS_YES, "yes", "no"),
        "family": np.arange(N) % 11,
        "one": ["same"] * N,
    }
    edit = Add(SITE, PerPrompt(30 * IS_YES[:, None] * PLANTED))
    return research.extract(model, samples, folder, layers=[0, 1], experiment=edit, **options)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return extracted(model, tmp_path_factory.mktemp("probed") / "run")


@pytest.fixture(scope="module")
def found(run):
    return research.probe(run, "label", "family")


def test_scores_are_held_out_as_in_scikit_learn(run, found):
    assert (found.sites, found.classes, found.chance) == (
        ["0:after_layer", SITE],
        ["no", "yes"],
        0.5,
    )
    for site, score in zip(found.sites, found.scores, strict=True):
        x, guesses = run[site].astype(float), np.zeros(N, bool)
        for learned, held in PredefinedSplit(found.folds).split():
            penalty = np.median(x[learned].std(axis=0)) ** 2
            classifier = LogisticRegression(C=1 / penalty, class_weight="balanced", tol=1e-9)
            classifier.set_params(solver="newton-cholesky")
            guesses[held] = classifier.fit(x[learned], IS_YES[learned]).predict(x[held])
        assert score == pytest.approx(balanced_accuracy_score(IS_YES, guesses))
    assert found.scores[1] > 0.9
    assert np.abs(np.array([found.scores[0], *found.control]) - 0.5).max() < 0.15
    low, high = found.interval()
    assert low[0] < 0.5 < high[0] < low[1] <= high[1] <= 1
    assert found.top(1)[0].site == SITE


def test_a_direction_goes_into_an_edit(model, found):
    direction = found.directions[SITE]
    assert (direction @ PLANTED > 0.9, np.linalg.norm(direction)) == (True, pytest.approx(1))
    row = model.run(PROMPTS[0], [SITE], experiment=ProjectOut(SITE, direction))[SITE][-1]
    assert row @ direction == pytest.approx(0, abs=1e-4)


def test_no_group_straddles_a_split(model, run, found, tmp_path):
    assert all(len(set(found.folds[family::11])) == 1 for family in range(11))
    assert len(set(found.folds)) == 5
    # A label that only the group tells is learned by heart, unless groups are held out.
    twice = [{"tokens": ids, "label": n % 2} for n, ids in enumerate(PROMPTS[:40])] * 2
    for position in ("prompt_final", "all"):
        options = {"layers": [1], "token_position": position}
        repeated = research.extract(model, twice, tmp_path / position, **options)
        assert research.probe(repeated, "label").scores[0] < 0.7
    assert research.probe(repeated, "label", groups=range(80)).scores[0] > 0.8


def test_several_classes_and_quantities(run):
    rows = run[SITE].astype(float)
    thirds = research.probe(run, np.where(IS_YES, 10, np.where(rows[:, 3] > 0, 2, 1)), sites=SITE)
    assert (thirds.classes, thirds.directions[SITE].shape) == (["1", "2", "10"], (3, 96))
    assert thirds.scores[0] == pytest.approx(
        balanced_accuracy_score(thirds.targets, thirds.predictions[0])
    )
    measured = research.probe(run, quantity := 2 * rows[:, 5] + 1, sites="*:after_layer")
    assert (measured.classes, measured.directions[SITE].argmax()) == (None, 5)
    assert measured.scores == pytest.approx([r2_score(quantity, x) for x in measured.predictions])
    assert measured.scores[1] > 0.95 > 0.1 > measured.control[1]


def test_labels_as_tables_spell_them(run, found):
    for no, yes in ((0, 1), ("0", "1.0"), (" 0", "1"), (False, "TRUE")):
        labels = [
            (yes if each else no) if n else str(yes if each else no)
            for n, each in enumerate(IS_YES)
        ]
        assert research.probe(run, labels, "family").scores.tolist() == found.scores.tolist()


def test_the_same_bits_on_any_threads(run, found):
    for threads in (1, 3):
        assert bits(research.probe(run.path, "label", "family", threads=threads)) == bits(found)
    assert (research.probe(run, "label", "family", seed=1).folds != found.folds).any()


def test_it_is_saved_replayed_and_drawn_without_the_model(tiny_file, tmp_path):
    model = ember.load(shutil.copy(tiny_file(), tmp_path))
    found = research.probe(extracted(model, tmp_path / "run"), "label")
    model.path.unlink()
    found.save(path := tmp_path / "probe.json")
    assert str(tmp_path) not in path.read_text()
    jsonschema.validate(json.loads(path.read_text()), research.result_schema())
    loaded = research.load_result(path)
    assert bits(loaded) == bits(pickle.loads(pickle.dumps(found))) == bits(found)
    outcome = research.replay(path)
    assert (outcome.ok, outcome.notes) == (True, [])
    loaded.to_html(tmp_path / "probe.html")
    assert "extracted under an experiment" in (tmp_path / "probe.html").read_text()
    assert loaded.plot().axes
    assert list(loaded.to_frame()) == ["site", "control", "score", "low", "high"]

    loaded.directions[SITE][0] += 1e-7
    assert "last bits depend on the CPU" in research.replay(loaded).notes[0]
    loaded.predictions[0, 0] = 1 - loaded.predictions[0, 0]
    assert research.replay(loaded).field == "values.predictions[0][0]"
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(EmberError, match="cannot find the extraction"):
        research.replay(path)
    np.load(moved / "layers/layer_0000.npy", "r+")[0, 0] += 1
    assert "its activations are not those" in research.replay(path, moved).causes[0]


def test_it_is_compared_with_another_quantization(model, found, tiny_file, tmp_path):
    other = extracted(ember.load(tiny_file("llama", "f32")), tmp_path / "other")
    twin = research.probe(other, "label", "family")
    for given in (other, other.path, twin):
        compared = research.compare_results(found, given)
        assert (compared.other.tolist(), compared.beyond_interval) == (twin.scores.tolist(), [])
    with pytest.raises(EmberError, match="extract the same samples"):
        research.compare_results(found, model)
    with pytest.raises(EmberError, match="not of one job"):
        research.compare_results(found, research.probe(other, "label"))
    with pytest.raises(EmberError, match="its samples, positions, edits"):
        research.compare_results(found, extracted(model, tmp_path / "earlier", positions=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "one"}, "the label 'one' has only one class, 'same'"),
        ({"label": "colour"}, "has no field 'colour'"),
        ({"label": [0, 1]}, "2 labels, for 120 samples"),
        ({"label": [None, *IS_YES[1:]]}, "sample 0 has no label"),
        ({"label": ["rare", *IS_YES[1:]]}, "the class 'rare' .* too few samples"),
        ({"label": range(N)}, 'give task="regression"'),
        ({"groups": "label"}, "the class 'no' .* too few groups"),
        ({"groups": "one"}, "2 folds need as many distinct groups"),
        ({"groups": "family", "folds": 12}, "12 folds need"),
        ({"task": "regression"}, "needs numbers"),
        ({"sites": "3:heads"}, "has no '3:heads'"),
        ({"penalty": 0}, "above 0"),
    ],
)
def test_bad_probes(run, options, message):
    with pytest.raises(EmberError, match=message):
        research.probe(run, **{"label": "label"} | options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Yes", "no", "yes"], "both 'Yes' and 'yes'"),
        (["NA", "no", "yes"], "'NA', which may be a missing value"),
        (["0", "1", "?"], "'\\?', which may be a missing value"),
        (["1", "1.5", "#DIV/0!"], "a missing value"),
        (["1", "1,5", "2"], "decimal comma"),
    ],
)
def test_doubtful_labels_are_refused_unless_they_are_listed(model, tmp_path, labels, message):
    samples = {"tokens": PROMPTS[:6], "label": labels * 2}
    run = research.extract(model, samples, tmp_path / "run", layers=[0])
    with pytest.raises(EmberError, match=message):
        research.probe(run, "label")
    assert sorted(research.probe(run, run.field("label")).classes) == sorted(labels)


@pytest.mark.parametrize(("n_rows", "accuracy"), [(24, 0.95), (100, 0.98), (60, 0.7)])
def test_the_interval_of_a_high_score_has_a_width(n_rows, accuracy):
    targets = np.arange(n_rows) % 2.0
    is_right = np.random.RandomState(0).rand(2000, n_rows) < accuracy
    found = np.where(is_right, targets, 1 - targets)
    low, high = HeldOut.of(targets, found, np.arange(n_rows) // 2, True).interval(0.95)
    assert ((low < accuracy) & (accuracy <= high)).mean() > 0.95
    assert np.median(high - low) < 3 / np.sqrt(n_rows)


def test_random_labels_seldom_beat_chance():
    """Nearest class means stand in for the probe, since they are quick."""
    draws, targets, folds = np.random.RandomState(0), np.arange(60) % 2.0, np.arange(60) % 5
    x, found = draws.randn(2000, 60, 30), np.empty((2000, 60))
    for fold in range(5):
        weights = np.einsum("r,srw->sw", (2 * targets - 1) * (folds != fold), x)
        found[:, folds == fold] = np.einsum("srw,sw->sr", x[:, folds == fold], weights) > 0
    low, high = HeldOut.of(targets, found, np.arange(60), True).interval(0.95)
    assert 0.93 < ((low < 0.5) & (high > 0.5)).mean() < 0.99


def test_it_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(EmberError, match="`probe` extra"):
        research.probe(run, "label")


def test_the_command(cli, run, found):
    files = "--save", "p.json", "--json", "o.json", "--csv", "o.csv", "--html", "o.html"
    code, out, err = cli(
        "probe", run.path, "--label", "label", "--groups", "family", *files, prefix=()
    )
    assert code == 0, err
    assert out.splitlines()[-1].split()[:2] == [SITE, f"{found.scores[1]:.4g}"]
    assert json.loads(Path("o.json").read_text())["control"] == found.control.tolist()
    assert cli("replay", "p.json", prefix=())[0] == 0
    assert (
        "No difference exceeds"
        in cli("replay", "p.json", "--compare", "-m", run.path, prefix=())[1]
    )
    flags = "--label", "label", "--save", run.path / "manifest.json"
    assert cli("probe", run.path, *flags, prefix=())[0] == 1


def test_a_pinned_probe_replays():
    assert research.replay(PINNED / "probe/probe.json").ok


def test_a_direction_among_streams_serves_edits_as_it_is(tiny_file, tmp_path):
    model, site = ember.load(tiny_file("qwen4_exp", "f32")), "1:after_layer"
    samples = [{"prompt": [3 + n, 7 + n % 2], "label": n % 2} for n in range(4)]
    run = research.extract(model, samples, tmp_path / "run", layers=[1])
    direction = research.probe(run, "label", folds=2).directions[site]
    left = model.run([3, 7], site, experiment=ProjectOut(site, direction))[site]
    np.testing.assert_allclose(left.reshape(2, -1) @ direction, 0, atol=1e-5)
