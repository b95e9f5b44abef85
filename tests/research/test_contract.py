"""What every job has because it is declared: one test for all, and a new job of a few lines."""

import csv
import dataclasses
import inspect
import io
import json
import pickle
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from checkpoint_cases import PINNED, pinned_call
from first_checkpoints import CALLS, first_call
from job_cases import JOB_CASES, bits
from result_cases import CASES, CLEAN, CORRUPT, METRIC, OTHERS, steering
from stream_norms import stream_norms

import ember
from ember import EmberError, research
from ember.cli import commands
from ember.experiments import ActivationStats, Scale
from ember.records.result import Savable
from ember.research.runner import progress, runner
from ember.research.runner.declaration import JOBS, job
from ember.text import sampling

ROOT = Path(__file__).parents[2]
TEXTS = ("steering", "completions")  # They have no correlation.
#: The items of an earlier job in the same case: scoring edges, and the whole model's held-out runs.
BEFORE_THE_CHECKPOINT = {"circuit-held-out": len(CLEAN), "validation": len(CLEAN) + len(OTHERS)}
pytestmark = pytest.mark.filterwarnings("ignore:the SAE's", "ignore:this model's heads share")


def check_file(result, model, path):
    result.save(path)
    jsonschema.validate(json.loads(path.read_text()), research.result_schema())
    loaded = research.load_result(path)
    assert bits(loaded) == bits(result)
    assert bits(pickle.loads(pickle.dumps(result))) == bits(result)
    for sample in (None, 1):
        outcome = research.replay(path, model, sample=sample)
        assert outcome.ok, outcome
        assert outcome.values_checked > 0
    return loaded


def check_shown(result, folder):
    result.to_csv(folder / "table.csv")
    header, *rows = csv.reader((folder / "table.csv").open(encoding="utf-8-sig", newline=""))
    frame = result.to_frame()
    assert (header, len(rows)) == (list(frame.columns), len(frame))
    assert rows
    result.to_html(folder / "page.html")
    if not isinstance(result, dict | list):  # A batch may be only a table.
        columns = [x for x in result.to_frame(mean=True).columns if x not in ("low", "high")]
        assert list(result.top(1)[0]._fields) == columns
        assert result.plot().axes


@pytest.mark.parametrize("case", JOB_CASES)
def test_the_contract(case, job_model, batches, tmp_path):
    def call(**options):
        batches.clear()
        return JOB_CASES[case](job_model(case), **options)

    expected = bits(result := call())
    if isinstance(result, Savable):
        loaded = check_file(result, job_model(case), tmp_path / "result.json")
        check_shown(loaded, tmp_path)
        if case not in TEXTS:
            same = research.compare_results(loaded, job_model(case))
            assert same.saved.tobytes() == same.other.tobytes()
            assert same.saved.any()
    if case in ("score", "runs", "completions", "scores"):  # A model's methods take no options.
        return

    assert bits(call(memory=1)) == expected
    assert set(batches) == {1}
    n_items, path = len(batches), tmp_path / "job.checkpoint"
    if case == "fit":  # Its checkpoint keeps whole steps, as test_fit.py shows.
        return
    n_before = BEFORE_THE_CHECKPOINT.get(case, 0)
    batches.limit = n_before + (n_kept := (n_items - n_before) // 2)
    with pytest.raises(KeyboardInterrupt):
        call(memory=1, checkpoint=path)
    batches.limit = None
    assert bits(call(checkpoint=path)) == expected
    assert sum(batches) == n_items - n_kept
    assert bits(call(checkpoint=path)) == expected
    assert sum(batches) == n_before
    with pytest.raises(EmberError, match="is of a job with another model"):
        call(checkpoint=path, checkpoint_key="another")


@pytest.mark.parametrize("case", [case for case in JOB_CASES if not case.startswith("sae-")])
def test_the_same_bits_on_many_threads(case, model, monkeypatch):
    monkeypatch.setattr(sampling.os, "urandom", bytes)  # A chain without a seed takes this one.
    few, many = (ember.load(model.path, threads) for threads in (1, 64))
    assert bits(JOB_CASES[case](many)) == bits(JOB_CASES[case](few))


def test_the_contract_has_every_job(job_model, monkeypatch):
    names, begin = set(), runner.Runner.__init__
    monkeypatch.setattr(runner.Runner, "__init__", lambda *a: names.add(a[1]) or begin(*a))
    for case, call in JOB_CASES.items():
        if isinstance(result := call(job_model(case)), Savable):
            names.add(result.origin.job)
    research.mean_ablation(job_model(""), CLEAN, "0:heads")
    assert names == JOBS.keys() - {"probe"}  # It has no model, and its own tests.


@pytest.mark.parametrize("name", sorted(JOBS.keys() & set(research.__all__) - {"probe"}))
def test_help_shows_a_jobs_real_signature(name):
    call = getattr(research, name)
    parameters = inspect.signature(call).parameters
    assert next(iter(parameters)) == "model"
    assert list(parameters)[-5:] == [*runner.Options.__annotations__]
    assert not any(
        each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values()
    )
    assert "checkpoint:" in call.__doc__
    with pytest.raises(TypeError, match=name):
        call(None, sample=np.ones(1, bool))


@pytest.mark.parametrize(
    "method",
    [
        *(getattr(research.Circuit, name) for name in ("on", "run", "faithfulness", "validate")),
        research.AttributionGraph.verify,
    ],
)
def test_help_shows_the_options_of_a_results_method(method):
    names = ["progress", "checkpoint", "checkpoint_key", "scheduler", "memory"]
    parameters = inspect.signature(method).parameters
    assert list(parameters)[-5:] == names
    assert "options" not in parameters
    assert all(f"{name}:" in method.__doc__ for name in names)


def test_a_new_job_needs_only_its_own_file_and_its_command(model, cli, monkeypatch):
    monkeypatch.setattr(
        commands, "__path__", [*commands.__path__, str(ROOT / "tests/support/new_commands")]
    )
    flags = "--prompt", "the rain", "--prompt", "in spain", "--edit", "scale 0:after_mlp 2"
    code, out, err = cli(
        "stream-norms", "-m", model.path, *flags, "--save", "r.json", "--csv", "r.csv", prefix=()
    )
    assert code == 0, err
    runs = [
        model.run(p, ["*:after_layer"], experiment=Scale("0:after_mlp", 2)) for p in flags[1:4:2]
    ]
    expected = np.array(
        [[np.abs(rows[-1]).max() for rows in run.captures.values()] for run in runs]
    )
    assert research.load_result("r.json").norms.tolist() == expected.tolist()
    assert out.startswith("Size of the stream")
    assert f"{expected.mean(axis=0).max():.4g}" in out
    assert Path("r.csv").read_text("utf-8-sig").startswith("prompt,layer,norm\n0,0,")
    assert cli("replay", "r.json", prefix=())[0] == 0
    assert "stream-norms" in cli("--help", prefix=())[1]


def test_the_manual_shows_that_job():
    manual = (ROOT / "docs/architecture.md").read_text("utf-8")
    for path, start in (("stream_norms.py", "SITES = "), ("new_commands/stream_norms.py", "def ")):
        code = (ROOT / "tests/support" / path).read_text()
        assert code[code.index(start) :] in manual


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "asked", "is_shown"),
    [
        (Terminal, 0, None, True),
        (type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"}), 0, None, True),
        (Terminal, 60, None, False),
        (Terminal, 0, False, False),
        (io.StringIO, 0, None, False),
        (io.StringIO, 60, True, True),
    ],
)
def test_a_long_job_shows_progress_where_someone_watches(
    stream, delay, asked, is_shown, model, monkeypatch
):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_UNASKED_AFTER", delay)
    stream_norms(model, CLEAN, progress=asked)
    assert ("measuring: 100%" in sys.stderr.getvalue()) == is_shown
    assert bool(sys.stderr.getvalue()) == is_shown


@pytest.mark.parametrize("case", ["patch", "estimates", "circuit", "lens", "patterns", "saliency"])
def test_what_cannot_fit_is_refused_before_any_work(case, model, batches, monkeypatch):
    monkeypatch.setattr("ember.backends.capacity.spare_memory", lambda: 1000)
    monkeypatch.setattr("ember.backends.capacity._UNCHECKED_BYTES", 0)
    with pytest.raises(EmberError, match="not enough memory: the "):
        CASES[case](model)
    assert not batches


def test_a_circuit_is_pickled_with_or_without_its_model(tiny_file, tmp_path):
    model = ember.load(tiny_file())
    circuit = research.find_circuit(model, CLEAN, CORRUPT, metric=METRIC, steps=2)
    assert pickle.loads(pickle.dumps(circuit)).run().tolist() == circuit.run().tolist()
    circuit.save(tmp_path / "circuit.json")
    loaded = research.load_result(tmp_path / "circuit.json", model)
    loaded.on([[20, 21, 22]], [[20, 23, 22]], metric=research.loss()).save(tmp_path / "on.json")
    assert research.replay(tmp_path / "on.json").ok
    model.close()
    without = pickle.loads(pickle.dumps(circuit))
    assert without.edges == circuit.edges
    with pytest.raises(EmberError, match="give its model"):
        without.run()


@pytest.mark.parametrize("name", ["find_circuit", "survey_features", "patch_sweep"])
def test_a_pinned_checkpoint_is_resumed(name, batches, tmp_path):
    (path := tmp_path / "job.checkpoint").write_bytes(
        (PINNED / f"{name}-2.checkpoint").read_bytes()
    )
    resumed = pinned_call(name, checkpoint=path)
    assert batches == [1]
    fresh = pinned_call(name)
    if name == "find_circuit":  # This file has no spread of the scores, so there is no interval.
        fresh = dataclasses.replace(fresh, _deviations=None)
    assert bits(resumed) == bits(fresh)


@pytest.mark.parametrize("name", CALLS)
def test_a_checkpoint_of_version_1_is_resumed(name, tmp_path, capsys):
    (path := tmp_path / "job.checkpoint").write_bytes(
        (PINNED / f"{name}-1.checkpoint").read_bytes()
    )
    resumed = first_call(name, checkpoint=path)
    assert "shard(s) are reused" in capsys.readouterr().err
    assert bits(resumed) == bits(first_call(name))


def test_many_circuits_of_a_few_pairs_are_resumed(model, batches, tmp_path):
    circuit = research.find_circuit(model, CLEAN, CORRUPT, metric=METRIC, steps=2)
    sizes, path = range(0, 80, 2), tmp_path / "runs.checkpoint"
    expected = [circuit.faithfulness(size) for size in sizes]
    batches[:], batches.limit = [], 1
    with pytest.raises(KeyboardInterrupt):
        circuit.faithfulness(sizes, checkpoint=path)
    batches[:], batches.limit = [], None
    assert circuit.faithfulness(sizes, checkpoint=path) == expected
    assert batches == [len(CLEAN)]  # The last eight circuits.


def test_a_resumed_sweep_keeps_the_seed_that_it_drew(model, batches, tmp_path):
    batches.limit = 1
    with pytest.raises(KeyboardInterrupt):
        steering(model, memory=1, checkpoint=tmp_path / "c")
    batches.limit = None
    resumed = steering(model, checkpoint=tmp_path / "c")
    assert batches == [1, 2]
    assert bits(resumed) == bits(steering(model, seed=resumed[0].seed))
    assert research.replay(resumed, model).ok


@pytest.mark.parametrize("to", ["logits", "1:mlp_input"])
def test_an_observer_gathers_the_same_under_any_budget(model, to):
    def n_records(memory):
        stats = ActivationStats()
        options = {"metric": METRIC, "experiment": stats, "memory": memory}
        research.path_patch(model, CLEAN, CORRUPT, to, **options)
        return stats.n_records

    assert n_records(1) == n_records(None) > 0


def test_a_declaration_that_would_mislead_a_replay_is_refused():
    def patch_sweep(run): ...

    with pytest.raises(TypeError, match="already has a job named patch_sweep"):
        job()(patch_sweep)
    with pytest.raises(TypeError, match='must begin with "prompt"'):
        job("layer")(lambda run: None)
