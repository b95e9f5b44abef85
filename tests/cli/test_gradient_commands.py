"""`ember attribution-patch` and `ember saliency`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from ember.experiments import Patch, Zero
from ember.research import (
    attribution_patching,
    integrated_gradients,
    log_probability,
    logit_difference,
    saliency,
)
from ember.research.sweeping.cells import STAGES

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

CLEAN, CORRUPT = [5, 6, 7, 8], [5, 9, 7, 8]
ANSWERS = "--ids", "--right", 3, "--wrong", 4
PAIR = "attribution-patch", "--clean", CLEAN, "--corrupt", CORRUPT, *ANSWERS
METRIC = logit_difference(3, 4)


@pytest.fixture
def run(cli, model):
    """Returns stdout, stderr, the JSON and the CSV's rows."""

    def call(command, *arguments):
        files = "--json", "o.json", "--csv", "o.csv"
        code, out, err = cli(*arguments, *files, prefix=(command, "-m", model.path))
        assert code == 0, err
        with Path("o.csv").open(encoding="utf-8-sig", newline="") as file:
            return out, err, json.loads(Path("o.json").read_text()), list(csv.DictReader(file))

    return call


@pytest.mark.parametrize("over", [name for name in STAGES if name not in ("features", "experts")])
def test_estimates_are_the_librarys(run, model, over):
    _, err, figures, rows = run(*PAIR, "--over", over, "--direction", "noise")
    rule = "exact" if over == "neurons" else "relp"
    options = {"metric": METRIC, "rule": rule, "direction": "noise"}
    expected = attribution_patching(model, CLEAN, CORRUPT, over, **options)
    assert [float(row["value"]) for row in rows] == expected.values.ravel().tolist()
    assert figures["change"] == (expected.values[0] - expected.clean[0]).tolist()
    assert (figures["rule"], len(figures["verification"]["exact"])) == (rule, min(10, len(rows)))
    assert "estimating" in err


@pytest.mark.parametrize(("verify", "top"), [(1, 2), (2, 1)])
def test_verified_cells_stand_beside_their_estimates(run, model, verify, top):
    part = "--over", "mlp", "--layers", 1, "--positions", "-1,1", "--edit", "zero 0:heads heads=1"
    out, _, figures, _ = run(*PAIR, *part, "--verify", verify, "--top", top, "--plot", "o.svg")
    behind = Zero("0:heads", heads=1)
    donor = model.run(CLEAN, ["1:after_mlp"], experiment=behind)
    patched = METRIC(model, CORRUPT, [behind, Patch("1:after_mlp", donor, positions=3)])
    exact = patched - METRIC(model, CORRUPT, behind)
    _, largest, verified = (part.splitlines()[2:] for part in out.split("\n\n"))
    assert (len(largest), len(verified)) == (top, verify)
    assert largest[0].split()[:2] == verified[0].split()[:2] == ["1", "3"]
    assert verified[0].split()[-1] == f"{exact:.4g}"
    found = figures["verification"]
    assert (found["cells"][0], found["exact"][0], len(found["exact"])) == ([1, 0], exact, verify)
    assert (found["correlation"] is None) == (verify == 1)
    assert "estimated share" in Path("o.svg").read_text()


@pytest.mark.parametrize("command", ["patch", "attribution-patch"])
def test_noising_shows_what_is_lost(cli, model, command):
    flags = "--clean", "xyz", "--corrupt", "xxz", "--metric", "loss", "--direction", "noise"
    code, out, _ = cli(*flags, "--csv", "o.csv", prefix=(command, "-m", model.path))
    assert code == 0 and "lost" in out and "recovered" not in out
    with Path("o.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[-3:] == ["clean", "corrupt", "lost"]
    value, clean, corrupt, lost = np.array(rows, float).T[-4:]
    np.testing.assert_allclose(lost, (clean - value) / (clean - corrupt), atol=1e-12)


def test_each_row_has_its_own_answer(run, model):
    Path("in.csv").write_text('Tokens;Right\r\n"5,6,7";3 4\r\n8 9;10\r\n')
    flags = "--input", "in.csv", "--ids", "--metric", "log-probability", "--site", "-1:mid_layer"
    flags += "--method", "gradient-norm", "--rule", "relp", "--edit", "zero 0:heads heads=1"
    out, err, figures, rows = run("saliency", *flags, "--top", 1, "--plot", "o.svg")
    options = {"site": "1:mid_layer", "rule": "relp", "experiment": Zero("0:heads", heads=1)}
    expected = [
        saliency(model, prompt, log_probability(answer), "gradient_norm", **options)
        for prompt, answer in (([5, 6, 7], [3, 4]), ([8, 9], 10))
    ]
    assert figures["scores"] == [each.scores.tolist() for each in expected]
    assert figures["values"] == [each.value for each in expected]
    assert [(row["prompt"], row["id"]) for row in rows[2:4]] == [("0", "7"), ("1", "8")]
    assert out.splitlines()[5].split()[0] == str(np.argmax(expected[1].scores))
    assert "the plot is of the first prompt" in err
    assert "Gradient norm" in Path("o.svg").read_text()


def test_integrated_gradients(run, model):
    method = "--method", "integrated-gradients", "--steps", 8
    expected = integrated_gradients(model, CLEAN, METRIC, CORRUPT, 8)
    row = {"prompt": CLEAN, "baseline": CORRUPT, "right": [3], "wrong": [4]}
    Path("in.jsonl").write_text(json.dumps(row))
    for flags in (["-p", CLEAN, "--baseline", CORRUPT, *ANSWERS], ["--input", "in.jsonl"]):
        out, err, figures, _ = run("saliency", *flags, *method)
        assert figures["scores"] == [expected.scores.tolist()]
        assert figures["baseline_values"] == [METRIC(model, CORRUPT)]
        assert [line.split()[0] for line in out.splitlines()[2:]] == list("0123")
        assert "integrating" in err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--steps", 3], 2, "need --method integrated"),
        (["--metric", "kl"], 2, "invalid choice"),
        (["--site", "0:pattern"], 1, "no value for each token"),
        (["--site", "*:heads"], 1, "one site"),
        (["--method", "integrated-gradients", "--rule", "relp"], 2, "only with --rule exact"),
        (["--method", "integrated-gradients", "--baseline", "5"], 1, "has a baseline"),
        (["--method", "integrated-gradients"], 1, "line 3: it has no baseline"),
    ],
)
def test_bad_saliency(cli, model, flags, code, message):
    Path("in.csv").write_text("prompt,baseline,right,wrong\n5,6,3,4\n7,,3,4\n")
    result = cli("--input", "in.csv", "--ids", *flags, prefix=("saliency", "-m", model.path))
    assert (result[0], message in result[2]) == (code, True), result


def test_a_baseline_of_another_length(cli, model):
    flags = "-p", CLEAN, *ANSWERS, "--method", "integrated-gradients", "--baseline", "5,6"
    code, _, err = cli(*flags, prefix=("saliency", "-m", model.path))
    assert (code, "one has 2" in err) == (1, True)
