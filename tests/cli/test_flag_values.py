"""Each flag counts as it was meant, or is refused. So is a file of another kind."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_bits

from ember.cli.arguments import index_list, number_list, typed_text
from ember.cli.flags.generation import parse
from ember.experiments import Add, Cap, Knockout, ProjectOut, Replace, Zero

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("0 -1", [0, -1]),
        ("-3 -1", [-3, -1]),
        ("0 - 2", [0, 1, 2]),
        ("0- 2", [0, 1, 2]),
        ("-3 - -2", [-3, -2]),
        ("0, -1;-4--3 5-6", [0, -1, -4, -3, 5, 6]),
        ("7,100", [7, 100]),
    ],
)
def test_a_list_of_numbers(text, numbers):
    assert index_list(text) == numbers


@pytest.mark.parametrize("text", ["0 -2", "1,024", "3-1", "0:3", "4.11", "1-2-3", "2-", ""])
def test_a_list_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match=r"expected numbers|a comma separates"):
        number_list(text)


def test_a_list_that_is_given_twice_counts_whole(cli, model):
    sweep = "ablate", "-m", model.path, "-p", "xyz", "--metric", "loss", "--over", "mlp"
    lists = "--layers", 0, "--layers", "0 -1", "--positions", 1, "--positions", -1
    assert cli(*lists, "--json", "o.json", prefix=sweep)[0] == 0
    report = json.loads(Path("o.json").read_text())
    assert (report["layers"], report["positions_by_prompt"]) == ([0, 1], [[1, 2]])

    edit = "zero 0:heads heads=1 positions=0 heads=3 positions=-1"
    assert cli("-p", "xyz", "--edit", edit, "--dump-logits", "l.npy")[0] == 0
    expected = model.run("xyz", experiment=Zero("0:heads", heads=[1, 3], positions=[0, 2]))
    assert_same_bits(np.load("l.npy"), expected.logits)


def test_names_that_mislead_nobody_are_taken(cli, model):
    Path("others.txt").write_text("xxz\n")
    flags = "--ablation", "position-mean", "--mean-of", "others.txt", "--checkpoint", "kept.json"
    sweep = "ablate", "-m", model.path, "-p", "xyz", "--metric", "loss"
    assert cli(*flags, prefix=sweep)[0] == 0
    assert "12 run(s) are reused from kept.json" in cli(*flags, prefix=sweep)[2]


def test_a_later_setting_overrides_and_an_equal_value_may_be_repeated(cli):
    alias = "-n", 9, "-t", 0, "--seed", 1, "--threads", 1, "-p", "a"
    settings = "-n", 4, "-t", 2, "--seed", 2, "--threads", 2, "-p", "a"
    assert parse(["-m", "a.gguf", "-m", "b.gguf"]).model == "b.gguf"
    assert cli(*alias, *settings) == cli(*settings)


def test_images_and_clips_keep_the_order_typed():
    typed = [("audio", "a"), ("image", "b"), ("audio", "c")]
    assert parse([word for kind, path in typed for word in (f"--{kind}", path)]).media == typed


@pytest.mark.parametrize(
    ("typed", "escape", "meant"),
    [
        (r"\n\n", None, "\n\n"),
        (r"\n", False, r"\n"),
        (r"a\nb\t\\n", True, "a\nb\t\\n"),
        (r'print("\n")', False, r'print("\n")'),
        ('def f():\n    print("\\n")', None, 'def f():\n    print("\\n")'),
        (r"\frac{a}{\rho} \\ \d", None, r"\frac{a}{\rho} \\ \d"),
        ("", None, ""),
    ],
)
def test_backslashes(typed, escape, meant):
    assert typed_text(typed, escape) == meant


def test_every_text_follows_the_one_rule(cli, model):
    args = parse(["--stop", r"\n", "--stop=--", "--stop", "a"])
    assert args.stop == ["\n", "--", "a"]
    args = parse(["--escape", "-p", r"a\nb", "--system", r"c\td", "--stop", r"\nQ:"])
    assert (args.prompt, args.system, args.stop) == ("a\nb", "c\td", ["\nQ:"])
    score = "score", "-m", model.path, "--json", "-p", r"a\nb", "--continuation", r"\n"
    for flag, text in [("--escape", "a\nb\n"), ("--no-escape", r"a\nb\n")]:
        assert json.loads(cli(flag, prefix=score)[1])["tokens"] == model.tokenize(text)


def test_an_edits_file_may_have_an_equals_sign_in_its_path(cli, model):
    Path("runs").mkdir()
    vector = np.arange(model.info.hidden_size, dtype=np.float32)
    np.save("runs/lr=3.npy", vector)
    assert cli("-p", "xy", "--edit", "add 0:after_mlp runs/lr=3.npy", "--dump-logits", "l")[0] == 0
    expected = model.run("xy", experiment=Add("0:after_mlp", vector))
    assert_same_bits(np.load("l"), expected.logits)


def test_an_edit_can_say_what_a_refusal_asks_for(cli, model):
    basis = np.random.default_rng(0).normal(size=(3, model.info.hidden_size)).astype(np.float32)
    np.save("b.npy", basis)
    dump, edit = ("-p", "xyz", "--dump-logits", "l", "--edit"), "project-out 0:after_layer b.npy"
    assert "subspace=True" in cli(*dump, edit)[2]
    for typed, meant in [
        (f"{edit} subspace=True", ProjectOut("0:after_layer", basis, subspace=True)),
        (f'{edit} subspace=False axes="all"', ProjectOut("0:after_layer", basis, subspace=False)),
        ("replace after_logits -inf", Replace("after_logits", -np.inf)),
    ]:
        assert cli(*dump, typed)[0] == 0
        assert_same_bits(np.load("l"), model.run("xyz", experiment=meant).logits)


def test_edits_of_directions_and_keys_are_those_of_the_library(cli, model):
    site = "0:after_layer"
    direction = np.random.default_rng(0).normal(size=model.info.hidden_size).astype(np.float32)
    np.save("d.npy", direction)
    for typed, meant in [
        (f"add {site} d.npy relative=0.5", Add(site, direction, relative=0.5)),
        (f"project-out {site} d.npy fraction=0.6", ProjectOut(site, direction, fraction=0.6)),
        (f"cap {site} d.npy -20", Cap(site, direction, -20)),
        ("knockout 0-1 queries=-1 keys=1:3 heads=1", Knockout("0-1", -1, slice(1, 3), 1)),
    ]:
        assert cli("-p", "wxyz", "--dump-logits", "l", "--edit", typed)[0] == 0
        assert_same_bits(np.load("l"), model.run("wxyz", experiment=meant).logits)
        assert (np.load("l") != model.run("wxyz").logits).any()


def test_a_refusal_of_the_librarys_names_the_flag(cli, model):
    pair = "--clean", "xy", "--corrupt", "xz", "--metric", "kl", "--direction", "noise"
    code, _, err = cli(*pair, prefix=("attribution-patch", "-m", model.path))
    assert (code, err.endswith('"denoise" (here, direction is --direction)\n')) == (1, True)


def test_the_demo_is_greedy_unless_it_is_given_a_temperature():
    assert parse(["--demo"]).sampler is None
    assert parse(["--demo", "-t", "0.5"]).temperature == 0.5


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-t 8", "--threads 8 or --temperature 8"),
        ("-p a -p b", "-p/--prompt: it is given twice"),
        ("--regex a --regex b", "given twice"),
        ("--dump-logits a.npy --dump-logits b.npy", "given twice"),
        ("--escape --no-escape", "given twice"),
        ("--edit 'noise 0:heads 1 seed=1 seed=2'", "seed= is given twice"),
        ("--logit-bias 1=2 --logit-bias 1=3", "twice"),
        (r"-p 'a\nb'", r"--escape if \n is a line end, or --no-escape"),
        (r"--stop '\nQ:'", "--stop: add --escape"),
        (r"-p '\theta'", r"\t is a tab"),
        (r"--escape -p '\frac\n'", r"and not \f"),
        ("--tokenizer ''", "--tokenizer: it is empty"),
        ("compare a.gguf ''", "it is empty"),
        ("-packed", "write --packed"),
        ("-prompt=a", "write --prompt"),
        ("--temp 0", "unrecognized"),
        ("--min-keep 3 --top-k 1", "--min-keep needs --top-p"),
        ("--repeat-last-n 9", "needs a penalty"),
        ("--one-tile", "needs --image"),
        ("--json --delay-ms 5", "--delay-ms paces"),
        ("--dump-logits l.npy --logit-bias 1=2", "--logit-bias does not go with a dump"),
        ("--dump-logits l.npy -t 0.5", "--temperature does not go with a dump"),
        ("--dump-layers l.npy", "raw float32 values, which .npy does not stand for"),
        ("--dump-logits l.csv", "Name it l.npy"),
        ("--activation-stats s.csv", "Name it s.json"),
        ("--probe --probe-stimuli s.json", "`ember extract`"),
        ("ablate -p a --metric loss --metric kl", "given twice"),
        ("ablate -p a --over heads --over mlp", "given twice"),
        ("lens -p a --positions all --positions 1", "given twice"),
        ("lens -p a --csv o.xlsx", "Name it o.csv"),
        ("lens -p a --html o.pdf", "Name it o.html"),
        ("lens -p a --save o.pkl", "Name it o.json"),
        ("compare a.gguf --precisions high --precisions fast", "given twice"),
        (r"patch --clean 'a\nb' --corrupt c", "--clean: add --escape"),
    ],
)
def test_what_would_be_lost_or_misread_is_refused_before_a_model_loads(cli, line, said):
    code, out, err = cli(*shlex.split(line), prefix=())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert said in err


def test_replay_says_what_another_file_is(cli, model):
    Path("prompts.txt").write_text("a b")
    Path("other.json").write_text('{"schema_version": 7}')
    on = ["-m", model.path]
    cli("extract", *on, "--samples", "prompts.txt", "--out", "out", prefix=())
    cli("ablate", *on, "-p", "a b", "--metric", "kl", "--json", "sweep.json", prefix=())
    cli("--dump-logits", "l.npy", "--trace-out", "trace.json", "--activation-stats", "stats.json")
    for name, kind in {
        "out": "an extraction, which `ember validate-run` checks",
        "out/manifest.json": "the manifest of an extraction",
        "sweep.json": "the result of a research job",
        "l_metadata.json": "the sidecar of a dump",
        "trace.json": "a trace",
        "stats.json": "a file of activation statistics",
        "other.json": "JSON of another kind",
        model.path: "a GGUF file",
    }.items():
        code, _, err = cli("replay", name, prefix=())
        assert code == 1
        assert f"{name} is {kind}" in err


def test_two_files_get_a_summary_and_no_tolerance(cli, model, tiny_file):
    files = ["compare", tiny_file("llama", "f32"), model.path, "--no-attribution"]
    code, out, _ = cli(*files, "--json", "r.json", prefix=())
    report = json.loads(Path("r.json").read_text())
    assert (code, report["passed"], report["tolerance"]) == (0, True, None)
    assert report["mean_kl"] > 1e-5
    heads = [site for site in report["sites"] if site["site"].endswith(":heads")]
    worst = max(heads, key=lambda site: site["relative_error"])
    assert [site for site in heads if site["site"] in out] == [worst]
    assert all(site in cli(*files, "--all-sites", prefix=())[1] for site in model.sites[:3])

    same = ["compare", model.path, shutil.copy(model.path, "copy.gguf"), "--no-attribution"]
    code, _, err = cli(*same, "--precisions", "high,fast", prefix=())
    assert code == 1
    assert "above the tolerance, 1e-05" in err
