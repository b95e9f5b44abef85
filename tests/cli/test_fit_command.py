"""`ember fit`, and its edits in other commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from job_cases import bits

from ember import research
from ember.experiments import Add, Interchange, LowRank, Patch, Scale

ROWS = [
    {"prompt": tiny.IDS[n : n + 4], "source": tiny.IDS[n + 30 : n + 35], "right": n, "wrong": 99}
    for n in range(16)
]
ONE = "--ids", "-p", "5,6,7", "--right", 3, "--wrong", 4


@pytest.fixture
def fit(cli, model):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return lambda *flags: cli(*flags, prefix=("fit", "-m", model.path))


def test_it_is_the_librarys_fit_with_rows_held_out(fit, cli, model):
    flags = "--input", "rows.jsonl", "--learn", "Vector 0:after_layer positions=-1", "--steps", 4
    flags += "--rate", 0.1, "--max-norm", 2, "--batch-size", 3, "--seed", 5, "--minimize"
    files = "--save", "f.json", "--json", "o.json", "--csv", "o.csv", "--html", "o.html"
    code, out, err = fit(*flags, *files, "--plot", "o.png", "--checkpoint", "c.jsonl")
    assert code == 0, err
    figures = json.loads(Path("o.json").read_text())
    rows = [ROWS[number] for number in figures["rows"]]
    assert sorted(figures["rows"]) == list(range(16)) != figures["rows"]
    prompts, metric = (
        [x["prompt"] for x in rows],
        research.logit_difference([x["right"] for x in rows], 99),
    )
    options = {"rate": 0.1, "max_norm": 2, "batch_size": 3, "minimize": True, "held_out": 8}
    edit = Add("0:after_layer", np.zeros(96), positions=-1)
    expected = research.fit(model, prompts, edit, metric, 4, 5, **options)
    assert bits(research.load_result("f.json")) == bits(expected)
    assert figures["history"] == expected.history.tolist()
    assert f"{expected.held_out.mean():.4g}" in next(x for x in out.splitlines() if "held out" in x)
    assert cli("replay", "f.json", prefix=())[0] == 0

    flags = "--ids", "-p", "5,6,7", "--edit", "fitted f.json", "--save", "lens.json"
    assert cli(*flags, prefix=("lens", "-m", model.path))[0] == 0
    lens = research.logit_lens(model, [5, 6, 7], experiment=expected.edits)
    assert bits(research.load_result("lens.json").logits) == bits(lens.logits)
    code, _, err = cli(
        "--ids", "-p", "5", "--edit", "fitted lens.json", prefix=("lens", "-m", model.path)
    )
    assert code and "not a file of ember fit" in err


@pytest.mark.parametrize(
    ("words", "kind", "shapes"),
    [
        ("vector *:heads heads=4,1", Add, [(2, 16)] * 2),
        ("das 0:after_layer rank=2 positions=-1", Interchange, [(2, 96)]),
        ("loreft 0:heads heads=1", LowRank, [(4, 16), (4, 16), (4,)]),
        ("mask *:neurons", Scale, [(160,)] * 2),
        ("mask 0:pattern", Scale, [(6,)]),
        ("patch_mask 0:heads positions=-1", Patch, [(6,)]),
    ],
)
def test_each_kind(fit, words, kind, shapes):
    code, _, err = fit("--input", "rows.jsonl", "--learn", words, "--steps", 5, "--save", "f.json")
    assert code == 0, err
    fitted = research.load_result("f.json")
    assert type(fitted.edits[0]._for(0)) is kind
    assert [each.values.shape for each in fitted.arrays] == shapes
    assert fitted.history[-1] > fitted.history[0]


def test_sparsity_and_a_source_from_flags(fit):
    code, out, err = fit(
        *ONE, "--source", "8,9,10", "--learn", "patch-mask *:heads", "--sparsity", 50
    )
    assert code == 0, err
    assert "The masks patch 12 of 12 entries" in out
    assert "were not kept" in err


def test_a_fit_that_diverges_still_writes_its_last_good_step(fit):
    code, _, err = fit(*ONE, "--learn", "vector 0:after_layer", "--rate", 1e30, "--save", "f.json")
    assert code and "diverged at step 1" in err
    assert len(research.load_result("f.json").history) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learn", "add 0:heads"], "vector"),
        (["--learn", "vector"], "expected 'vector SITE'"),
        (["--learn", "vector 0:heads rank=2"], "an edit's option"),
        (["--learn", "das 0:heads rank=0"], "--learn"),
        (["--learn", "das 0:heads"], "--source"),
        (["--learn", "vector 0:heads", "--source", "1"], "read only by das"),
        (["--learn", "vector 0:scores"], "only a mask fits"),
        (["--learn", "loreft 0:heads rank=97"], "[rank, width]"),
        (["--learn", "vector 0:heads", "--held-out", 1], "would leave none"),
    ],
)
def test_bad_flags(fit, flags, message):
    code, _, err = fit(*ONE, *flags)
    assert code and message in err


def test_edits_with_sources_are_not_given_to_other_prompts(fit, cli, model):
    flags = "--input", "rows.jsonl", "--learn", "das 0:after_layer positions=-1", "--steps", 1
    assert fit(*flags, "--save", "f.json")[0] == 0
    code, _, err = cli(*flags[:2], "--edit", "fitted f.json", prefix=("ablate", "-m", model.path))
    assert code == 1 and "an edit for each of its own prompts" in err
