import csv
import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import ember
from ember.experiments import Add, Edits, Scale, Zero
from ember.research import (
    ControlVector,
    Extraction,
    Patterns,
    ablation_sweep,
    direct_attribution,
    head_scores,
    kl_divergence,
    logit_difference,
    mean_ablation,
    patch_sweep,
)

OUTPUTS = ["--json", "o.json", "--csv", "o.csv", "--plot", "o.svg"]


@pytest.fixture
def run(cli, model):
    def call(command, *arguments, code=0):
        result = cli(*arguments, prefix=(command, "-m", model.path))
        assert result[0] == code, result
        return result[1] if code == 0 else result[2]

    return call


def outputs():
    with Path("o.csv").open(encoding="utf-8-sig", newline="") as file:
        return json.loads(Path("o.json").read_text()), list(csv.DictReader(file))


def drawn(path="o.svg"):
    return [node.text for node in ElementTree.parse(path).findall(".//{*}text")]


def test_patch(run, model):
    Path("in.csv").write_text("Clean;Corrupt;Right;Wrong\r\nx=z;y=z;x;y\r\n\r\nxyz;xxz;z;x\r\n")
    out = run("patch", "--input", "in.csv", "--exact-answers", "--over", "mlp", *OUTPUTS)
    metric = logit_difference(["x", "z"], ["y", "x"])
    sweep = patch_sweep(model, ["x=z", "xyz"], ["y=z", "xxz"], "mlp", metric=metric)
    figures, rows = outputs()
    assert figures["recovered"] == sweep.recovered.tolist()
    assert [float(row["value"]) for row in rows] == sweep.values.ravel().tolist()
    assert rows[1]["token"] == "'="
    assert "“=” [1]" in drawn()
    assert f"{sweep.clean.mean():.3g} when clean" in out
    assert [line.split() for line in out.splitlines()[3:]] == [
        line.split() for line in str(sweep.top(10)).splitlines()
    ]
    sweep.to_csv("own.csv")
    assert Path("o.csv").read_bytes() == Path("own.csv").read_bytes()


def test_a_bad_pair_is_named_with_its_tokens(run):
    Path("in.csv").write_text("clean,corrupt\nx,y\nxy,z\n")
    error = run("patch", "--input", "in.csv", "--metric", "kl", code=1)
    assert "in.csv, line 3: the clean prompt has 2 tokens, 'x' 'y', but" in error
    assert "--right" in run("patch", "--clean", "x", "--corrupt", "y", code=2)
    assert "overwrite an input" in run(
        "patch", "--input", "in.csv", "--metric", "kl", "--csv", "in.csv", code=1
    )


def test_answers_get_their_space(cli, model):
    flags = ["-p", "x", "--right", "the", "--wrong", "."]
    assert "' the' minus '.'" in cli(*flags, prefix=("attribute", "-m", model.path))[2]


def test_ablate(run, model):
    Path("others.txt").write_text("zz\nyx\n")
    run(
        "ablate",
        "-p",
        "xyz",
        "--metric",
        "kl",
        "--ablation",
        "mean",
        "--mean-of",
        "others.txt",
        *OUTPUTS,
    )
    sweep = ablation_sweep(
        model, "xyz", metric=kl_divergence(), ablation="mean", mean_of=["zz", "yx"]
    )
    assert outputs()[0]["change"] == sweep.change.tolist()
    assert "Mean ablation of heads" in drawn()


def test_lens(run, model):
    out = run(
        "lens", "-p", "xyz", "--positions", "all", "--top", 2, "--edit", "zero 0:heads", *OUTPUTS
    )
    _, rows = outputs()
    best = model.run("xyz", experiment=Edits(Zero("0:heads"))).logits.argmax()
    assert (len(rows), rows[-2]["layers_run"], int(rows[-2]["next_id"])) == (18, "2", best)
    assert len(out.splitlines()) == 10
    assert {"embedding", "1", "“z” [2]"} <= set(drawn())


def test_attribute(run, model):
    run("attribute", "-p", "xyz", "--right", "x", "--wrong", "y", "--exact-answers", *OUTPUTS)
    figures, rows = outputs()
    result = direct_attribution(model, "xyz", logit_difference("x", "y"))
    assert figures["heads"] == result.heads.tolist()
    assert sum(float(row["value"]) for row in rows) == pytest.approx(result.total[0])
    assert "MLP" in drawn()


def test_attention_and_head_scores(run, model):
    run("attention", "-p", "xyz", "--heads", "1.2,0", *OUTPUTS)
    figures, rows = outputs()
    expected = model.run("xyz", ["1:pattern"])["1:pattern"][:, 2]
    assert figures["patterns"][0] == {"layer": 1, "head": 2, "pattern": expected.tolist()}
    assert len(rows) == 7 * 6
    assert {"1.2", "0.5", "“z” [2]"} <= set(drawn())

    run("head-scores", "--length", 9, "--seed", 3, *OUTPUTS)
    assert outputs()[0]["induction"] == head_scores(model, 9, seed=3).induction.tolist()
    assert "Previous token" in drawn()


def test_tokens_stay_text_in_plots(tmp_path):
    tokens = ["$x$", r"$\bad{$", "<b>", "=1+1", "a\nb"]
    shown = ["$x$", r"$\bad{$", "<b>", "=1+1", r"a\nb"]
    figure = Patterns([0] * 5, tokens, {(0, 0): np.eye(5)}).plot()
    figure.savefig(tmp_path / "a.svg")  # Outside ember's own call.
    assert {f"“{text}” [{i}]" for i, text in enumerate(shown)} <= set(drawn(tmp_path / "a.svg"))


def test_a_plot_that_cannot_be_drawn_fails_first(run, monkeypatch):
    assert ".png, .svg, .pdf" in run("head-scores", "--plot", "o.txt", code=1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`plot` extra" in run("head-scores", "--plot", "o.png", "--json", "o.json", code=1)
    assert not list(Path().iterdir())


def test_steer(run, model):
    Path("in.jsonl").write_text('{"positive": "xx", "negative": "zy"}\n')
    assert not run("steer", "--input", "in.jsonl", "--save-vector", "v.gguf")
    flags = ["-p", "x", "-n", 6, "--strengths", "-8,0,8", "--seed", 1, *OUTPUTS[:4]]
    out = run("steer", "--vector", "v.gguf", *flags)
    assert [cell.strip() for cell in out.splitlines()[0].split("|")] == [
        f"strength {n}" for n in (-8, 0, 8)
    ]
    edits, sampler = ControlVector.load("v.gguf").edits(8), ember.SamplerChain(1).temperature(0.8)
    expected = model.complete("x", 6, sampler, experiment=edits)
    assert outputs()[0]["completions"][2]["tokens"] == expected.tokens


def test_edit_flags(cli, model):
    vector = np.linspace(-1, 1, 96, dtype=np.float32)
    np.save("my v.npy", vector)
    Path("p.txt").write_text("zz\nyx\n")
    typed = [
        "Zero 0:heads heads=1,3-4 positions=2",
        "scale 1:after_mlp -0.5",
        "add 0:after_layer 'my v.npy' phase=prefill",
        "mean 1:heads p.txt heads=0",
        "zero 1:neurons phase=decode",
    ]
    flags = [part for text in typed for part in ("--edit", text)]
    code, _, err = cli(
        "-p", "xyz", "--dump-logits", "l.npy", "--write-run-manifest", "m.json", *flags
    )
    edits = [
        Zero("0:heads", heads=[1, 3, 4], positions=2),
        Scale("1:after_mlp", -0.5),
        Add("0:after_layer", vector),
        *mean_ablation(model, ["zz", "yx"], "1:heads", heads=0),
    ]
    assert np.load("l.npy").tolist() == model.run("xyz", experiment=Edits(edits)).logits.tolist()
    assert (code, err.count("fired 1 time")) == (0, 4)
    assert "Zero('1:neurons', phase='decode') fired 0 time(s)" in err
    assert cli("replay", "m.json", prefix=())[0] == 0
    for text, message in {
        "halve 0:heads": "zero, scale",
        "scale 0:heads": "scale SITE FACTOR",
        "zero 0:heads head=1": "heads, neurons",
        "zero 0:heads heads=a": "such as 0,4-7",
    }.items():
        code, _, err = cli("--edit", text)
        assert code == 2
        assert message in err


def test_extract_from_a_config_with_overrides(cli, model):
    Path("in.jsonl").write_text('{"key": "k", "prompt": "a cat", "word": "cat"}\n')
    Path("c.toml").write_text(f"""
        model_path = "{model.path}"
        prompt_template = "Say: {{prompt}}"
        input_jsonl_path = "in.jsonl"
        output_dir = "runs"
        run_id = "first"
        layers = [0]
        token_position = "word_mean"
        sample_id_field = "key"
        batch_size = 1
        resume = false
        run_metadata = {{who = "é", more = {{n = [1, 2]}}}}
    """)
    code, out, _ = cli("extract", "--config", "c.toml", "--layers", "1", prefix=())
    run = Extraction(out.strip())
    assert (code, run.path.name, run.names) == (0, "first", ["1:after_layer"])
    assert [(s["sample_id"], s["prompt"]) for s in run.samples()] == [("k", "Say: a cat")]
    assert (
        json.loads(cli("validate-run", run.path, "--require-layers", prefix=())[1])["status"]
        == "pass"
    )

    assert cli("extract", "--config", run.path / "config.toml", "--out", "again", prefix=())[0] == 0
    again = Extraction("again/first")
    assert again.manifest["job"] == run.manifest["job"]
    assert again.manifest["extraction_config"]["run_metadata"] == {
        "who": "é",
        "more": {"n": [1, 2]},
    }

    Path("c.toml").write_text("layer = [1]")
    assert "unknown key 'layer'" in cli("extract", "--config", "c.toml", prefix=())[2]


def test_a_runs_config_refuses_another_model_of_the_same_name(cli, tiny_file):
    shutil.copy(tiny_file("llama", "f32"), "m.gguf")
    Path("p.txt").write_text("a b\n")
    assert cli("extract", "-m", "m.gguf", "--samples", "p.txt", "--out", "run", prefix=())[0] == 0
    again = "extract", "--config", "run/config.toml", "--out"
    assert cli(*again, "same", prefix=())[0] == 0
    Path("m.gguf").unlink()
    shutil.copy(tiny_file("llama", "q8_0"), "m.gguf")
    assert "differs from the model that the run" in cli(*again, "other", prefix=())[2]
    assert cli(*again, "other", "-m", "m.gguf", prefix=())[0] == 0
