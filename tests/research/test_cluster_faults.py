"""A cluster that cannot do the job says why."""

import sys
import threading
import types

import distributed
import pytest

import ember
from ember.research import extract
from ember.research.runner import cluster as shards

LOCAL = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": 50,
    "protocol": "tcp",
}


class Failing(ember.Experiment):
    def __init__(self, at):
        self.at = at

    def _reach(self, here):
        if here == self.at:
            raise FileNotFoundError(2, "No such file", "directions.npy")

    def sites(self, model):
        return ["0:heads"]

    def before_prefill(self, prompts):
        self._reach("start")

    def on_site(self, event, values):
        self._reach("site")

    def on_generation_complete(self, outcome):
        self._reach("end")


@pytest.mark.parametrize("at", ["samples", "start", "site", "end"])
def test_the_callers_own_error_is_no_failure_to_write(model, tmp_path, at):
    failing = Failing(at)
    samples = (failing._reach("samples") or text for text in ("a b", "b c"))
    with pytest.raises(FileNotFoundError, match=r"directions.npy"):
        extract(model, samples, tmp_path / "out", experiment=failing)


@pytest.fixture
def empty(monkeypatch):
    """Its workers will be threads of this process."""
    monkeypatch.setattr(shards, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr(shards, "_PAUSED_SECONDS", 0.1)
    with (
        distributed.LocalCluster(n_workers=0, processes=False, memory_limit=0, **LOCAL) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_without_a_worker_it_says_so_and_waits(model, empty, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(shards._Watch, "note_silence", lambda _: empty.cluster.scale(1))
    assert extract(model, ["a b"], tmp_path / "out", scheduler=empty).manifest["sample_count"] == 1
    assert capsys.readouterr().err.count("the scheduler has no worker") == 1


def test_a_worker_with_no_room_for_the_model(model, empty, tmp_path):
    empty.cluster.new_spec["options"]["memory_limit"] = 10_000_000
    empty.cluster.scale(1)
    empty.sync(empty.cluster._correct_state)
    [worker] = empty.cluster.workers.values()
    empty.sync(worker.memory_manager.memory_monitor, worker)
    with (
        pytest.warns(UserWarning, match=r"stop at 8 MB.*--memory-limit 0"),
        pytest.raises(ember.EmberError, match=r"every worker is paused.*--memory-limit 0"),
    ):
        extract(model, ["a b"], tmp_path / "out", scheduler=empty)


def test_an_experiment_that_cannot_reach_a_worker(model, tmp_path, monkeypatch):
    module = types.ModuleType("only_here")
    silent = {"on_generation_complete": ember.Experiment.on_generation_complete}
    module.Mine = type("Mine", (Failing,), silent | {"__module__": "only_here"})
    monkeypatch.setitem(sys.modules, "only_here", module)
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **LOCAL) as cluster:
        options = {"out": tmp_path / "out", "scheduler": cluster.scheduler_address}
        with pytest.raises(ember.EmberError, match=r"cannot load the job.*'only_here'"):
            extract(model, ["a b"], experiment=module.Mine(None), **options)
        with pytest.raises(ember.EmberError, match="cannot be pickled"):
            extract(model, ["a b"], experiment=module.Mine(threading.Lock()), **options)
