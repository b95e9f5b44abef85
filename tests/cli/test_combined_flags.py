"""Experiments in the order typed, parts of sweeps, and prompts that are chats or ids."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_bits, log_softmax

from ember.experiments import Noise, Patch, Replace, Scale, Zero, ZeroLayerOutput
from ember.research import Extraction, mean_ablation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FILES = "--json", "o.json", "--csv", "o.csv"
CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "xy"}]


@pytest.fixture
def run(cli, model):
    def call(command, *arguments, on=model, code=0):
        result = cli(*arguments, prefix=(command, "-m", on.path))
        assert result[0] == code, result
        return result[1:]

    return call


def figures():
    return json.loads(Path("o.json").read_text())


def rows():
    with Path("o.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(name, *each):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in each))


def difference(model, prompt, right, wrong, experiment=None):
    [logits] = model.run(prompt, experiment=experiment).logits
    return float(logits[right] - logits[wrong])


@pytest.mark.parametrize("order", [1, -1])
def test_experiment_flags_act_in_order_and_replay(cli, model, order):
    typed = [
        (["--activation-stats", "s.json"], None),
        (["--zero-layer-output", "0:mlp"], ZeroLayerOutput(0, "mlp")),
        (["--edit", "noise 0:after_mlp 0.5 seed=3"], Noise("0:after_mlp", 0.5, 3)),
        (["--edit", "scale -1:heads -2 positions=-1"], Scale("1:heads", -2, positions=2)),
        (["--edit", "zero 0-1:heads heads=1"], [Zero(f"{n}:heads", heads=1) for n in (0, 1)]),
    ][::order]
    flags = [word for words, _ in typed for word in words]
    code, _, err = cli("-p", "xyz", "--dump-logits", "l.npy", "--write-run-manifest", "m", *flags)
    expected = model.run("xyz", experiment=[experiment for _, experiment in typed]).logits
    assert_same_bits(np.load("l.npy"), expected)
    assert (code, err.count(" fired "), err.count("1 intervention")) == (0, 3, 1)
    records = json.loads(Path("s.json").read_text())["records"]
    first_mlp = next(record for record in records if record["stage"] == "after_mlp")
    assert (first_mlp["l2_norm"] == 0) == (order == -1)
    assert cli("replay", "m", prefix=())[0] == 0
    assert cli("-p", "xyz", "-n", 3, "--write-run-manifest", "m", *flags)[0] == 0
    assert cli("replay", "m", prefix=())[0] == 0


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("noise 0:heads", 2, "noise SITE SCALE"),
        ("noise 0:heads -1", 2, "a scale of 0 or more"),
        ("noise 0:heads 1 seed=-1", 2, "a seed is a whole number"),
        ("zero 0:heads seed=1", 2, "an edit's option"),
        ("zero 0:heads heads=-1", 2, "numbers from 0"),
        ("zero 0:heads positions=-2-1", 2, "a range has one sign"),
        ("zero -3:heads", 1, "from the end -1 to -2"),
    ],
)
def test_bad_edits(cli, text, code, message):
    result = cli("--edit", text)
    assert (result[0], message in result[2]) == (code, True)


def test_a_part_of_a_sweep_has_its_true_layers_and_positions(run, model):
    pairs = [([5, 6, 7], [9, 6, 7]), ([5, 6, 7, 8, 9], [5, 10, 7, 8, 9])]
    write_rows(
        "in.jsonl", *({"clean": a, "corrupt": b, "right": [3], "wrong": [4]} for a, b in pairs)
    )
    part = "--over", "residual", "--layers", "-1", "--positions", "-1,-2"
    out, _ = run("patch", "--input", "in.jsonl", *part, "--edit", "zero 0:heads heads=1", *FILES)
    places = [tuple(int(row[key]) for key in ("prompt", "layer", "position")) for row in rows()]
    assert places == [(0, 1, 2), (0, 1, 1), (1, 1, 4), (1, 1, 3)]
    behind = Zero("0:heads", heads=1)
    for (prompt, _, position), row in zip(places, rows(), strict=True):
        clean, corrupt = pairs[prompt]
        donor = model.run(clean, ["1:before_layer"], experiment=behind)
        patch = Patch("1:before_layer", donor, positions=position)
        assert float(row["value"]) == difference(model, corrupt, 3, 4, [behind, patch])
        assert row["token"] == model.token_labels(clean)[position]
    assert sorted(line.split()[:2] for line in out.splitlines()[4:]) == [["1", "1"], ["1", "2"]]
    assert "The tokens are the first prompt's" in out
    assert (figures()["layers"], figures()["positions_by_prompt"]) == ([1], [[2, 1], [4, 3]])
    assert figures()["experiment"]["name"] == "edits"


def test_neurons_with_a_checkpoint(run, model):
    flags = "-p", "5,6,7", "--ids", "--right", 3, "--wrong", 4, "--over", "neurons", "--layers", 1
    flags += "--positions", "-1", "--checkpoint", "c.txt", *FILES
    out, _ = run("ablate", *flags)
    layer, neuron = map(int, out.splitlines()[4].split()[:2])
    zero = Zero("1:neurons", neurons=neuron, positions=2)
    assert (layer, rows()[neuron]["layer"], rows()[neuron]["neuron"]) == (1, "1", str(neuron))
    assert float(rows()[neuron]["value"]) == difference(model, [5, 6, 7], 3, 4, zero)
    again, err = run("ablate", *flags)
    assert (again, "reused from c.txt" in err) == (out, True)
    assert "another" in run("ablate", *flags, "--edit", "zero 0:heads", code=1)[1]
    assert "overwrite" in run("ablate", *flags, "--save", "c.txt", code=1)[1]


def test_resampling_with_a_long_answer(run, model):
    Path("pool.txt").write_text("zzy\nx\n")
    flags = "--ablation", "resample", "--resample-from", "pool.txt", "--seed", 2, "--layers", 1
    run("ablate", "-p", "xyz", "--right", "xzy", "--metric", "log-probability", *flags, *FILES)
    prompt, answer = model.encode("xyz"), model.encode(" xzy")
    donor = model.run(model.encode("zzy") + answer[:-1], ["1:heads"])
    changed = Patch("1:heads", donor, heads=2)
    logits = model.run(prompt + answer[:-1], logits="all", experiment=changed).logits
    expected = log_softmax(logits)[range(2, len(logits)), answer].sum()
    assert figures()["values"][0][0][2] == pytest.approx(expected, abs=1e-9)
    assert (figures()["right"], figures()["seed"]) == ([answer], 2)


def test_loss(run, model):
    run("ablate", "-p", "xyz", "--metric", "loss", *FILES)
    score = model.score("xyz", Zero("1:heads", heads=3))
    assert figures()["values"][0][1][3] == pytest.approx(-score.total / 2, abs=1e-9)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--right", "x"], 2, "--right is not read by --metric kl"),
        (["--input-format", "csv"], 2, "needs --input"),
        (["--first-position", "included"], 2, "needs --ablation mean"),
        (["--seed", 1], 2, "need --ablation resample"),
        (["--ablation", "resample"], 2, "--resample-from"),
        (["--ablation", "resample", "--mean-of", "x"], 2, "--mean-of needs"),
        (["--layers", "-3"], 1, "no layer -3"),
        (["--positions", "3"], 1, "no position 3"),
        (["--ids"], 1, "expected token ids"),
        (["--ids", "--chat"], 1, "cannot go with --chat"),
        (["--chat"], 1, "plain prompts only"),
        (["--checkpoint", "missing/c"], 1, "cannot write missing/c"),
    ],
)
def test_bad_sweeps(run, flags, code, message):
    assert message in run("ablate", "-p", "xyz", "--metric", "kl", *flags, code=code)[1]


def test_an_answer_after_a_chat_gets_no_space(run, chat_model):
    right, wrong = (chat_model.tokenize(f"={letter}")[-1] for letter in "ae")
    assert chat_model.tokenizer.labels([right, wrong]) == ["a", "e"]
    write_rows("in.jsonl", {"messages": CHAT, "right": "a", "wrong": "e"})
    typed = "-p", "xy", "--system", "s", "--right", "a", "--wrong", "e"
    for flags in (typed, ("--input", "in.jsonl")):
        _, err = run("ablate", *flags, "--layers", 0, *FILES, on=chat_model)
        assert (figures()["tokens"], "warning" in err) == ([chat_model.encode(CHAT)], False)
        assert figures()["baseline"] == [difference(chat_model, CHAT, right, wrong)]
    run("attribute", *typed, *FILES, on=chat_model)
    assert figures()["right"] == [right]


def test_a_number_as_the_answer_to_a_prompt_of_ids(run):
    flags = "--input", "in.jsonl", "--metric", "log-probability", "--layers", -1, *FILES
    write_rows("in.jsonl", {"tokens": [5], "right": 7})
    run("ablate", *flags)
    assert figures()["right"] == [[7]]
    write_rows("in.jsonl", {"tokens": [5], "right": "7"})
    assert "could be an id or a text" in run("ablate", *flags, code=1)[1]


def test_means_are_of_chats_too(run, chat_model):
    Path("p.txt").write_text("zz\n")
    other = [CHAT[0], {"role": "user", "content": "zz"}]
    edits = mean_ablation(chat_model, [other], "0:heads", heads=1)
    flags = "-p", "xy", "--system", "s"
    of_raw_text = mean_ablation(chat_model, ["zz"], "0:heads", heads=1)
    for option, expected in [("", edits), ("chat=true", edits), ("chat=false", of_raw_text)]:
        edit = f"mean 0:heads p.txt heads=1 {option}"
        out, _ = run("score", *flags, "--json", "--edit", edit, on=chat_model)
        assert json.loads(out)["total"] == chat_model.score(CHAT, expected).total
    means = "--ablation", "mean", "--mean-of", "p.txt", "--metric", "loss", "--layers", 0
    run("ablate", *flags, *means, *FILES, on=chat_model)
    expected = -chat_model.score(CHAT, edits).logprobs.mean()
    assert figures()["values"][0][0][1] == pytest.approx(expected, abs=1e-9)


def test_one_prompt_as_a_chat_or_ids(run, chat_model):
    ids, answer = chat_model.encode(CHAT), chat_model.tokenizer.encode_continuation("the")
    Path("chat.json").write_text(json.dumps(CHAT))
    for flags, continuation in [
        (["-p", "xy", "--system", "s"], "the"),
        (["--messages", "chat.json"], "the"),
        (["--ids", "-p", ids], answer),
    ]:
        out, _ = run("score", *flags, "--continuation", continuation, "--json", on=chat_model)
        assert (
            json.loads(out)["logprobs"]
            == chat_model.score(ids, continuation=answer).logprobs.tolist()
        )
        run("lens", *flags, "--positions", "-2--1", *FILES, on=chat_model)
        assert (figures()["tokens"], rows()[0]["position"]) == (ids, str(len(ids) - 2))
        run("attention", *flags, "--heads", "0.0", *FILES, on=chat_model)
        assert figures()["tokens"] == ids
    Path("chat.json").write_text('["xy"]')
    assert "chat.json: expected messages" in run("score", "--messages", "chat.json", code=1)[1]


def test_extract(run, cli, chat_model):
    Path("in.csv").write_text("prompt,label,other\nxy,a,b\n")
    flags = "--samples", "in.csv", "--out", "o", "--system", "s", "--keep-fields", "label"
    flags += "--layers", "-1", "--sites", "-1,0:heads,0:key", "--window", 500, "--stride", 9
    edits = "--zero-layer-output", "0:mlp", "--edit", "noise 0:after_mlp 1 positions=-1"
    assert "fired 1 time" in run("extract", *flags, *edits, on=chat_model)[1]
    made, sites = Extraction("o"), ["-1:after_layer", "-1:heads", "0:heads", "0:key"]
    listed = [Replace("0:after_mlp", 0.0), Noise("0:after_mlp", 1, positions=-1)]
    alone = chat_model.run(CHAT, sites, experiment=listed).captures
    assert (set(made.names), next(made.samples())["fields"]) == (set(alone), {"label": "a"})
    for site, values in alone.items():
        assert_same_bits(np.array(made[site]), values[-1:])
    assert "is reused" in cli("extract", "--config", "o/config.toml", *edits, prefix=())[2]


def test_generation_steering_and_comparing_take_chats_and_ids(run, cli, chat_model):
    ids = chat_model.encode(CHAT)
    Path("chat.json").write_text(json.dumps({"messages": CHAT[1:]}))
    greedy, expected = ("-n", 3, "-t", 0), chat_model.complete(ids, 3)
    for flags in (["--messages", "chat.json", "--system", "s"], ["--ids", "-p", ids]):
        code, out, _ = cli(*flags, *greedy, "--json", prefix=("-m", chat_model.path))
        assert (code, json.loads(out)["tokens"]) == (0, expected.tokens)
        sides = "--positive", "4,5", "--negative", "4,6", "--layers", 0, "--strengths", 0
        run("steer", *flags, *sides, *greedy, *FILES, on=chat_model)
        assert figures()["completions"][0]["text"] == expected.text
    both, reports = ("compare", chat_model.path, "--json", "o.json"), []
    for flags in (["-p", "xy", "--system", "s"], ["--ids", "-p", ids], ["-p", "xy"]):
        assert cli(*flags, "--sites", "0,-1:heads", prefix=both)[0] == 0
        reports.append(figures())
    assert reports[0] == reports[1] != reports[2]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--ids"], 1, "give the ids"),
        (["--ids", "-p", "5,99999"], 1, "token id 99999"),
        (["--ids", "--demo"], 2, "a whole prompt"),
        (["--ids", "--messages", "m.json"], 1, "cannot go with"),
        (["--messages", "m.json"], 1, "cannot read m.json"),
    ],
)
def test_bad_whole_prompts(cli, flags, code, message):
    result = cli(*flags)
    assert (result[0], message in result[2]) == (code, True)


def test_path_patching_takes_the_same_flags(run, chat_model):
    flags = "--clean", "xy", "--corrupt", "xz", "--system", "s", "--metric", "log-probability"
    flags += "--right", "xzy", "--layers", "-2--1", "--positions", "-1", "--checkpoint", "c"
    out, err = run("path-patch", *flags, "--edit", "zero 0:heads heads=1", *FILES, on=chat_model)
    answer = chat_model.tokenizer.encode_continuation("xzy")
    score = chat_model.score(CHAT, Zero("0:heads", heads=1), continuation=answer)
    assert figures()["clean"] == [pytest.approx(score.total, abs=1e-9)]
    assert (figures()["experiment"]["name"], " fired " in err) == ("edits", True)
    again, err = run("path-patch", *flags, "--edit", "zero 0:heads heads=1", on=chat_model)
    assert (again, "reused from c" in err) == (out, True)


def test_a_difference_between_sets_of_tokens(run, model):
    x, y, z = model.encode("=xyz")[-3:]
    [chances] = np.exp(log_softmax(model.run("x=").logits))
    write_rows("in.jsonl", {"prompt": "x=", "right": ["x", z], "wrong": "y"})
    flags = "--metric", "probability-difference", "--exact-answers", "--layers", 1, *FILES
    for given in (["-p", "x=", "--right", "x, z", "--wrong", "y"], ["--input", "in.jsonl"]):
        assert "is 'x' 'z' minus 'y'" in run("ablate", *given, *flags)[1]
        assert figures()["baseline"] == [pytest.approx(chances[x] + chances[z] - chances[y])]
        run("saliency", *given, *flags[:3], *FILES)
        assert figures()["values"] == [pytest.approx(chances[x] + chances[z] - chances[y])]
    typed = "ablate", "-p", "x=", "--wrong", "y", *flags, "--right"
    assert "must be one token" in run(*typed, "x zy", code=1)[1]
    assert "missing or empty" in run(*typed, ",", code=1)[1]
