"""`ember features`, and `--sae` in the other commands."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_bits
from sae_cases import exact_tensors, write_sae
from transcoder_sets import write_set

from ember.experiments import Add
from ember.research import SAE, Extraction, survey_features

TEXTS = ["=the rain in spain", "1234, he said"]


@pytest.fixture
def run(cli, model):
    write_sae(Path("sae"), exact_tensors(96), prepend_bos=False)
    Path("texts.txt").write_text("\n".join(TEXTS))

    def call(command, *arguments, code=0):
        result = cli(*arguments, prefix=(*command.split(), "-m", model.path, "--sae", "sae"))
        assert result[0] == code, result
        return result[1] if code == 0 else result[2]

    return call


def test_a_table_json_csv_and_a_plot(run, model):
    outputs = "--json", "o.json", "--csv", "o.csv", "--plot", "o.svg"
    out = run("features", "Site=0:after_MLP", "--input", "texts.txt", "--top", 2, *outputs)
    sae = SAE.load("sae", site="0:after_mlp")
    survey = survey_features(model.splice(sae), TEXTS)
    strongest = int(survey.largest.argmax())
    first = survey.examples(strongest)[0]
    assert "L0 96.0, explained variance 1.000" in out
    assert out.splitlines()[2].split()[0] == str(strongest)
    assert f"[[{first.token}]]" in out.splitlines()[2]
    saved = json.loads(Path("o.json").read_text())
    assert (saved["site"], saved["frequency"]) == ("0:features", survey.frequency.tolist())
    assert saved["model"]["saes"][0]["sha256"] == sae.sha256
    assert saved["examples"][0].items() >= first._asdict().items()
    with Path("o.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(saved["examples"])
    assert not any(row["before"].startswith("=") for row in rows)
    picture = Path("o.svg").read_text()
    assert all(text in picture for text in ("L0 96.0", ">100%<"))
    assert "mathdefault" not in picture


def test_chosen_features_of_one_prompt(run):
    out = run("features", "-p", "he", "--add-bos", "--features", "3,99", "--json", "o.json")
    assert json.loads(Path("o.json").read_text())["n_tokens"] == 1
    assert sorted(line.split()[1] for line in out.splitlines()[2:]) == ["0.00%", "100.00%"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "give --input FILE"),
        (["--sae", "sae", "-p", "a b"], 2, "give one SAE"),
        (["centre=true", "-p", "a b"], 1, "must be one of site, "),
        (["center=maybe", "-p", "a b"], 1, "expected true or false"),
        (["-p", "a b", "--json", "sae/cfg.json"], 1, "would overwrite an input"),
    ],
)
def test_mistakes(run, arguments, code, message):
    assert message in run("features", *arguments, code=code)


def test_other_commands_take_a_splice(run, cli, model):
    edit = "--edit", "add 1:features -2.5 neurons=7"
    run("", "-p", "the", *edit, "--dump-logits", "logits.npy")
    steered = model.splice(SAE.load("sae")).run(
        "the", experiment=Add("1:features", -2.5, neurons=7)
    )
    assert_same_bits(np.load("logits.npy"), steered.logits)
    run("", "-p", "the", "-n", 2, *edit, "--write-run-manifest", "run.json")
    assert cli("replay", "run.json", prefix=())[0] == 0
    out = run("ablate", "-p", "the rain", "--right", "a", "--wrong", "the", "--over", "features")
    assert out.splitlines()[3].split()[:2] == ["layer", "feature"]
    run("extract", "--samples", "texts.txt", "--out", "out", "--sites", "1:features")
    expected = model.splice(SAE.load("sae")).run(TEXTS[1], ["1:features"])["1:features"]
    assert_same_bits(Extraction("out")["1:features"][1], expected[-1])


@pytest.mark.filterwarnings("ignore:.*SAE's")
def test_a_whole_set_is_surveyed_by_layer_and_edited(cli, model):
    write_set("set", 2, 96, 9, cross_layer=True)
    flags = "-m", model.path, "--sae", "set"
    survey = "-p", "the rain", "--add-bos", "--json", "o.json"
    assert "give the layer" in cli(*survey, prefix=("features", *flags))[2]
    assert cli(*survey, "--layer", 1, prefix=("features", *flags))[0] == 0
    assert json.loads(Path("o.json").read_text())["site"] == "1:features"
    edit = "--edit", "add 0:features 20 neurons=3", "--write-run-manifest", "run.json"
    assert cli("-p", "he", "-n", 2, *edit, prefix=flags)[0] == 0
    assert len(json.loads(Path("run.json").read_text())["saes"]) == 2
    assert cli("replay", "run.json", prefix=())[0] == 0
