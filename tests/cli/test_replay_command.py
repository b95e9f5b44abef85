"""--save and --html on the subcommands, and `ember replay` on what they wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from result_cases import CASES, CLEAN
from sae_cases import exact_tensors, write_sae

from ember import research

ANSWERS = ("--ids", "--right", "40", "--wrong", "50")
PAIR = ("--clean", "11,52,203,7", "--corrupt", "11,64,203,7", *ANSWERS)
ONE = ("-p", "11,52,203,7", *ANSWERS)
COMMANDS = {
    "patch": (research.PatchSweep, *PAIR, "--over", "mlp"),
    "attribution-patch": (research.PatchSweep, *PAIR, "--verify", 1),
    "path-patch": (research.PathPatch, *PAIR, "--layers", 1),
    "circuit": (research.Circuit, *PAIR, "--method", "eap", "--sizes", 5),
    "ablate": (research.AblationSweep, *ONE, "--ablation", "mean", "--zero-layer-output", "0:mlp"),
    "attribute": (research.Attribution, *ONE),
    "saliency": (research.Saliency, *ONE),
    "lens": (research.Lens, "-p", "the rain"),
    "fit-lens": (research.FittedLens, "-p", "the rain", "--skip-first", 1),
    "graph": (research.AttributionGraph, "-p", "the rain", "--max-nodes", 9),
    "attention": (research.Patterns, "-p", "the rain", "--heads", "1.0"),
    "head-scores": (research.HeadScores, "--length", 3, "--samples", 1),
    "features": (research.FeatureSurvey, "-p", "the rain", "--sae", "sae"),
    "steer": (research.StrengthSweep, "-p", "a", "--positive=a b", "--negative=a c", "-n", 2),
    "score": (object, "-p", "the", "--continuation", " rain"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_saves_a_result_that_replays_and_a_page_that_says_how(command, cli, model):
    kind, *flags = COMMANDS[command]
    write_sae(Path("sae"), exact_tensors(96), prepend_bos=False)
    outputs = "--save", "a b.json", "--html", "page.html"
    code, _, err = cli(command, "-m", model.path, *flags, *outputs, prefix=())
    assert code == 0, err
    assert isinstance(research.load_result("a b.json"), kind)
    page = Path("page.html").read_text()
    assert model.sha256 in page
    assert "ember replay &#39;a b.json&#39;" in page
    code, out, err = cli("replay", "a b.json", "--threads", 1, prefix=())
    assert (code, out.partition(":")[0]) == (0, "identical"), err


def test_a_changed_value_fails_and_a_sample_says_its_seed(cli, model):
    CASES["patch"](model).save("f.json")
    code, out, err = cli("replay", "f.json", "--sample", 3, "--seed", 4, prefix=())
    assert code == 0
    assert "3 of the 24 cells were drawn, with the seed 4" in err
    document = json.loads(Path("f.json").read_text())
    document["values"]["values"]["data"][1][0][4] = 7.5
    Path("f.json").write_bytes(json.dumps(document, sort_keys=True).encode("utf-16"))
    code, out, err = cli("replay", "f.json", prefix=())
    assert (code, out) == (1, "")
    assert "values.values[1][0][4] (prompt 1, layer 0, head 4) is 7.5 in the file" in err


def test_the_command_says_that_a_function_must_be_passed_in(cli, model):
    research.ablation_sweep(model, CLEAN, metric=np.max, layers=1).save("own.json")
    code, _, err = cli("replay", "own.json", prefix=())
    assert code == 1
    assert "never stores or imports. Pass it in from Python: research.replay('own.json', me" in err


def test_a_json_report_is_told_from_a_saved_result(cli, model):
    assert cli("lens", "-m", model.path, "-p", "a", "--json", "report.json", prefix=())[0] == 0
    assert "Run the same command with --save FILE" in cli("replay", "report.json", prefix=())[2]


def test_compare_prints_and_writes_the_agreement(cli, model, tiny_file):
    other = tiny_file("llama", "f32")
    CASES["patch"](model).save("f.json")
    outputs = "--json", "c.json", "--csv", "c.csv", "--plot", "c.svg", "--html", "c.html"
    flags = "--model", other, "--compare", "--top", 3, "--save", "other.json"
    code, out, err = cli("replay", "f.json", *flags, *outputs, prefix=())
    assert code == 0, err
    report = json.loads(Path("c.json").read_text())
    assert report["correlation"] == pytest.approx(
        np.corrcoef(report["saved"], report["other"])[0, 1]
    )
    assert f"correlation         {report['correlation']:.6f}" in out
    assert f"shared top          {len(report['shared_top'])} of 3" in out
    assert "changed signs" in out
    assert len(Path("c.csv").read_text().splitlines()) == 1 + 12
    assert report["saved_top"][0] in Path("c.html").read_text()
    assert "<svg" in Path("c.svg").read_text()
    assert research.load_result("other.json").origin.model.path == str(other)
    assert (
        "precision fast" in cli("replay", "f.json", "--compare", "--precision=fast", prefix=())[1]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--compare"], "needs the other model"),
        (["--plot", "p.png"], "--plot needs --compare"),
        (["--compare", "-m", "x", "--sample", 1], "--sample does not go with --compare"),
        (["--compare", "-m", "x", "--json", "f.json"], "would overwrite an input"),
        (["--seed", 1], "--seed needs --sample"),
    ],
)
def test_flags_that_do_not_agree(flags, message, cli):
    code, _, err = cli("replay", "f.json", *flags, prefix=())
    assert code != 0
    assert message in err
