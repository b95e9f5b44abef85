"""Flags with two readings, and files of another kind than a command expects."""

import json
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("always::UserWarning")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-t", 8], "--threads 8 for those, or --temperature 8"),
        (["-t", 3], None),
        (["--temperature", 8], None),
        (["-p", "a", "-p", "b"], "only the last counts"),
        (["--seed", 2], None),
        (["--logit-bias", "1=2", "--logit-bias", "1=3"], "names a token twice"),
        (["-p", r"a\nb"], "two characters"),
        (["--stop", r"\n\n"], "two characters"),
        (["-p", "a\nb", "--stop", "\n"], None),
    ],
)
def test_a_warning_only_where_there_is_doubt(cli, flags, said):
    code, _, err = cli("-n", 1, "--seed", 1, *flags)
    assert code == 0
    assert said in err if said else not err


def test_replay_says_what_another_file_is(cli, model):
    Path("prompts.txt").write_text("a")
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
