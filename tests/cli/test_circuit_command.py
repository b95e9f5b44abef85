"""`ember circuit`."""

import csv
import json
from pathlib import Path

import pytest

import ember
from ember import research
from ember.research import find_circuit, logit_difference

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

HEADER = "clean,corrupt,right,wrong\n"


@pytest.fixture
def run(cli, tiny_file):
    Path("pairs.csv").write_text(HEADER + "x+y=,x-y=,1,2\na*b+c=,b*b+c=,3,4\n")
    prefix = "circuit", "-m", tiny_file("gpt2"), "--input", "pairs.csv", "--exact-answers"
    return lambda *arguments: cli(*arguments, prefix=prefix)


def test_the_table_and_the_files_have_the_librarys_figures(run, tiny_file):
    files = "--json", "o.json", "--csv", "o.csv", "--plot", "o.svg"
    code, out, err = run("--edges", 30, "--sizes", "110,10", "--steps", 2, "--top", 2, *files)
    assert (code, "scoring edges" in err, "running circuits" in err) == (0, True, True)

    pairs, metric = (["x+y=", "a*b+c="], ["x-y=", "b*b+c="]), logit_difference([*"13"], [*"24"])
    model = ember.load(tiny_file("gpt2"), 1)
    expected = find_circuit(model, *pairs, metric=metric, steps=2, n_edges=30)
    shares, saved = expected.faithfulness([10, 30, 110]), json.loads(Path("o.json").read_text())
    assert expected.to_graph().items() <= saved.items()
    assert [size["faithfulness"] for size in saved["sizes"]] == shares
    lines = [line.split() for line in out.splitlines()]
    assert ["30", str(len(expected.edges)), str(len(expected.nodes)), f"{shares[1]:.3f}"] in lines
    assert lines[-2:] == [[edge, f"{expected.scores[edge]:.4g}"] for edge in expected.edges[:2]]
    with Path("o.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["edge"]: float(row["score"]) for row in rows} == dict(expected.scores)
    assert [row["edge"] for row in rows if row["in_circuit"] == "True"] == expected.edges
    assert f"faithfulness of {shares[1]:.2f}" in Path("o.svg").read_text()


@pytest.mark.parametrize(
    ("row", "flags", "status", "message"),
    [
        ("x+y=,x-y=,1,2", ["--sizes", "5,x"], 2, "such as 50,200,1000"),
        ("x+y=,x-y=,1,2", ["--sizes", "111"], 1, "has only 110"),
        ("x+y=,x-y=,1,2", ["--method", "eap", "--steps", 2], 1, "steps go with"),
        ("x+y=,x-y=,1,2", ["--plot", "o.gif"], 1, "must end in"),
        ("x+y=,x-y=,1,2", ["--held-out", 1], 1, "would leave none"),
        ("x+y=,x-y=,1,2", ["--curve", "c.png"], 2, "needs held-out pairs"),
        ("x+y=,x-=,1,2", [], 1, "pairs.csv"),
        ("x+y=,x+y=,1,2", [], 1, "pairs.csv"),
    ],
)
def test_bad_input_fails_before_the_work(run, row, flags, status, message):
    Path("pairs.csv").write_text(HEADER + row)
    code, _, err = run(*flags, "--json", "o.json")
    assert (code, message in err, "scoring edges" in err) == (status, True, False)
    assert not Path("o.json").exists()


def test_a_circuit_with_no_path_has_its_scores_but_no_picture(run):
    Path("pairs.csv").write_text(HEADER + "x+y=,x-y=,1,2")
    code, _, err = run("--edges", 1, "--method", "eap", "--json", "o.json", "--plot", "o.svg")
    assert (code, "ask for more" in err, Path("o.svg").exists()) == (1, True, False)
    assert len(json.loads(Path("o.json").read_text())["edges"]) == 110


def test_with_enough_pairs_some_are_held_out(cli, tiny_file):
    prompts = [(f"{n}+y=", f"{n}-y=") for n in "abcdefgh"]
    prompts += [pair[::-1] for pair in prompts]
    Path("pairs.csv").write_text("clean,corrupt\n" + "\n".join(map(",".join, prompts)))
    prefix = "circuit", "-m", tiny_file("gpt2"), "--input", "pairs.csv", "--metric", "kl"
    flags = "--edges", 30, "--steps", 2, "--random", 3, "--json", "o.json"
    code, out, err = cli(*flags, "--curve", "c.svg", "--curve", "c.json", prefix=prefix)
    assert code == 0, err
    saved, checked = json.loads(Path("o.json").read_text()), research.load_result("c.json")
    held = saved["held_out"]["pairs"]
    assert (len(held), [n + 8 for n in held[:4]], checked.n_seen) == (8, held[4:], 0)

    def sides(is_held):
        return zip(*(x for n, x in enumerate(prompts) if (n in held) == is_held), strict=True)

    model, metric = ember.load(tiny_file("gpt2"), 1), research.kl_divergence()
    circuit = find_circuit(model, *map(list, sides(False)), metric=metric, steps=2, n_edges=30)
    expected = circuit.validate(*map(list, sides(True)), metric=metric, random=3)
    assert checked.random.tolist() == saved["held_out"]["random"] == expected.random.tolist()
    assert [size["low"] for size in saved["sizes"]] == expected.interval().low.tolist()
    assert f"held-out faithfulness of {expected.faithfulness[2]:.2f}" in out
    assert "random circuits" in Path("c.svg").read_text()
    assert "of 16 pair(s)" in cli(*flags, "--held-out", 0, prefix=prefix)[1]


@pytest.mark.parametrize("flags", [[], ["--held-out", 1, "--random", 2]])
def test_a_checkpoint_keeps_the_scores_and_the_circuits_runs(run, flags):
    flags = "--edges", 30, "--steps", 2, *flags
    for sizes, n_reused in (("10", 0), ("10", 2), ("20", 1), ("10", 2)):
        code, out, err = run(*flags, "--sizes", sizes, "--checkpoint", "c.jsonl")
        assert (code, err.count("are reused")) == (0, n_reused), err
        assert out == run(*flags, "--sizes", sizes)[1]
