"""How subcommands are found, and what a new one gets from the shared parts."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from ember.cli import commands
from ember.cli.flags.jobs import JobParser
from ember.cli.json_report import write_report
from ember.research import head_scores

NEW_COMMAND = '''"""Score heads on short prompts."""

from ember.cli import reports
from ember.cli.flags.jobs import JobParser
from ember.research import head_scores


def main(argv):
    parser = JobParser("ember short-scores", __doc__, head_scores)
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    model = reports.load(args)
    reports.finish(args, model, head_scores(model, 3, **parser.options(args, model)))
'''


def test_a_new_file_is_a_new_command(cli, model, tmp_path, monkeypatch, request):
    (folder := tmp_path / "more").mkdir()
    (folder / "short_scores.py").write_text(NEW_COMMAND)
    monkeypatch.setattr(commands, "__path__", [*commands.__path__, str(folder)])
    request.addfinalizer(lambda: sys.modules.pop("ember.cli.commands.short_scores", None))
    assert "  short-scores       Score heads on short prompts.\n" in cli("--help")[1]

    outputs = "--json", "o.json", "--csv", "o.csv", "--save", "s.json", "--html", "o.html"
    code, out, _ = cli(*outputs, "--top", 1, prefix=("short-scores", "-m", model.path))
    expected, figures = head_scores(model, 3), json.loads(Path("o.json").read_text())
    assert (code, out.splitlines()[0]) == (0, "Kinds of head")
    assert out.split()[-3] == f"{expected.top(1)[-1].score:.4g}"
    assert (figures["length"], figures["induction"]) == (3, expected.induction.tolist())
    assert all(Path(name).exists() for name in outputs[1::2])


def test_a_generation_imports_no_subcommand(tiny_file):
    script = "import sys; from ember.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-Pc", script, "-m", tiny_file(), "-p", "a", "-n", "0"]
    modules = subprocess.check_output(command, text=True).split()
    unused = "ember.cli.commands.", "ember.cli.reports", "ember.research", "ember.formats.sae.sae"
    assert "ember.cli.generate" in modules
    assert [name for name in modules if name.startswith(unused)] == []


def job(model, how: Literal["one_way", "eap-ig"] = "one_way", rule: "Literal['a'] | None" = None):
    pass


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], {"how": "one_way"}),
        (["--how", "EAP_IG", "--rule", "a"], {"how": "eap-ig", "rule": "a"}),
        (["--how", "one-way", "--checkpoint", "c"], {"how": "one_way", "checkpoint": Path("c")}),
        (["--scheduler", "address"], {"how": "one_way", "scheduler": "address"}),
    ],
)
def test_a_jobs_signature_gives_choices_and_defaults(argv, expected):
    parser = JobParser("ember job", "A job.", job)
    parser.add("--how", "the way")
    parser.add("--rule", "the rule")
    assert parser.options(parser.parse_args(argv), None) == expected | {"progress": True}


LONG = "patch attribution-patch path-patch ablate attribute circuit head-scores features"


@pytest.mark.parametrize("command", LONG.split())
def test_a_long_command_can_resume_and_share_its_work(cli, command):
    assert {"--checkpoint", "--scheduler"} <= set(cli(command, "--help", prefix=())[1].split())


def test_a_report_is_strict_json(tmp_path):
    figures = {"grid": np.array([[1.5, np.nan]]), "none": np.zeros((0, 2)), "empty": {}}
    figures["rows"] = [{"é": (np.inf, 1), "scores": np.float32([0.1])}, []]
    write_report(tmp_path / "o.json", {}, figures)
    assert json.loads((tmp_path / "o.json").read_text(), parse_constant=pytest.fail) == {
        "schema_version": 1,
        "grid": [[1.5, None]],
        "none": [],
        "empty": {},
        "rows": [{"é": [None, 1], "scores": [float(np.float32(0.1))]}, []],
    }
