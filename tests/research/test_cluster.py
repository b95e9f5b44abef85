"""On a real cluster of worker processes, on the loopback address."""

import importlib
import inspect
import os
import shutil
import signal
from pathlib import Path

import distributed
import numpy as np
import pytest
import stream_norms
from helpers import rewrite
from job_cases import JOB_CASES, bits
from sae_cases import random_tensors, write_sae
from tiny import IDS
from transcoder_sets import write_set

import ember
from ember.experiments import Edits, Scale
from ember.research import SAE, attribution_graph, extract, logit_difference, patch_sweep, sweep

MANY = [f"prompt {i}" + " word" * (i % 17) for i in range(400)]


@pytest.fixture(scope="module")
def cluster():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
        "silence_logs": 50,
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def dying_once(marker):
    """Kills the worker process that first reaches it after some work."""
    client, marker = os.getpid(), str(marker)

    def die():
        if os.getpid() != client:
            with Path(marker + ".calls").open("a+") as calls:
                calls.write(".")
                due = calls.tell() > 12
            if due and not Path(marker).exists():
                Path(marker).touch()
                os.kill(os.getpid(), signal.SIGKILL)

    return die


def test_extraction_survives_a_killed_worker(model, cluster, tmp_path):
    die = dying_once(tmp_path / "died")

    class Halve(ember.Experiment):
        def sites(self, model):
            return ["0:after_mlp"]

        def on_site(self, event, values):
            die()
            values *= 0.5

    local = extract(model, MANY, tmp_path / "local", experiment=Halve())
    shared = extract(
        model, MANY, tmp_path / "shared", experiment=Halve(), scheduler=cluster.scheduler_address
    )
    assert (tmp_path / "died").exists()
    for name in local.names:
        assert shared[name].tobytes() == local[name].tobytes()


def test_firings_come_back(model, cluster, tmp_path):
    edits = Edits(Scale("1:heads", 2))
    with distributed.Client(cluster) as client:
        extract(model, MANY, tmp_path / "out", experiment=edits, scheduler=client)
        assert client.status == "running"
    assert edits.firings == [len(MANY)]


def test_a_sweep_survives_a_killed_worker(model, cluster, tmp_path):
    die = dying_once(tmp_path / "died")
    clean, corrupt = ([[*IDS[i : i + 20], last] for i in range(10)] for last in (1, 2))
    for metric in (logit_difference(3, range(4, 14)), lambda logits: die() or logits[5]):
        local, shared = (
            patch_sweep(model, clean, corrupt, metric=metric, scheduler=scheduler)
            for scheduler in (None, cluster.scheduler_address)
        )
        for name in ("values", "clean", "corrupt"):
            np.testing.assert_array_equal(getattr(shared, name), getattr(local, name))
    assert (tmp_path / "died").exists()


def test_a_worker_with_another_file_refuses(model, cluster, tmp_path):
    path = Path(shutil.copy(model.path, tmp_path / "m.gguf"))
    ours = ember.load(path)
    rewrite(model.path, tmp_path / "other.gguf", {"general.name": "other"}).replace(path)
    with pytest.raises(ember.EmberError, match="a worker has another model"):
        extract(ours, MANY[:3], tmp_path / "out", scheduler=cluster.scheduler_address)
    assert not (tmp_path / "out").exists()


def test_workers_splice_the_same_sae(model, cluster, tmp_path):
    spliced = model.splice(SAE.load(write_sae(tmp_path / "sae", random_tensors(96))))
    found = []
    for name, scheduler in (("local", None), ("shared", cluster.scheduler_address)):
        run = extract(spliced, MANY, tmp_path / name, sites=["1:features"], scheduler=scheduler)
        options = {"metric": logit_difference(3, 4), "scheduler": scheduler}
        sweep = patch_sweep(spliced, IDS[:5], IDS[5:10], "features", **options)
        found.append((run.sparse("1:features").tobytes(), sweep.values.tobytes()))
    assert found[0] == found[1]


def test_workers_make_the_same_graph(model, cluster, tmp_path):
    write_set(tmp_path, 2, 96, 50, cross_layer=True)
    for own in (model, model.splice(SAE.load(tmp_path))):
        here, shared = (
            attribution_graph(own, IDS[:6], max_nodes=80, verify=2, scheduler=scheduler)
            for scheduler in (None, cluster.scheduler_address)
        )
        assert bits(here) == bits(shared)


def gatherers():
    """Each keeps values in another place. None says that it only observes."""
    found, sums, draws = {}, np.zeros(1), np.random.default_rng(0)

    class Counting(ember.Experiment):
        n_rows = 0

        def sites(self, model):
            return ["0:after_mlp"]

        def on_site(self, event, values):
            self.n_rows += len(values)
            values *= 2

    class InItsClass(Counting):
        seen = []  # noqa: RUF012

        def on_site(self, event, values):
            self.seen.append(len(values))

    def add_up(event, values):
        sums[0] += np.abs(values).sum()

    keep = ember.hook("*:heads", lambda event, values: found.update({event.site: values}))
    noisy = ember.hook("0:heads", lambda event, values: values * draws.random())
    return [keep, ember.hook("0:heads", add_up), noisy, Counting(), InItsClass()]


def test_code_whose_findings_would_stay_on_the_workers_is_refused(
    model, cluster, tmp_path, monkeypatch
):
    (tmp_path / "gathering.py").write_text("kept = []\ndef keep(event, v): kept.append(v.max())")
    monkeypatch.syspath_prepend(tmp_path)
    by_its_name = ember.hook("0:heads", importlib.import_module("gathering").keep)
    metric, kept = logit_difference(3, 4), []
    said = "what it keeps there would stay on the workers"
    with distributed.Client(cluster) as client:
        client.upload_file(str(tmp_path / "gathering.py"))
        for gatherer in [*gatherers(), by_its_name]:
            with pytest.raises(ember.EmberError, match=said):
                sweep(model, IDS[:5], [Scale("1:heads", 2)], metric, gatherer, scheduler=client)
        with pytest.raises(ember.EmberError, match=said):
            sweep(model, IDS[:5], gatherers()[:1], metric, scheduler=client)
        with pytest.raises(ember.EmberError, match=said):
            sweep(model, IDS[:5], [[]], lambda logits: kept.append(logits) or 0, scheduler=client)
        with pytest.raises(ember.EmberError, match=said):
            extract(model, MANY[:3], tmp_path / "out", experiment=gatherers()[0], scheduler=client)


def test_code_that_keeps_nothing_runs_on_the_workers(model, cluster):
    carried, factors = {}, {"0:heads": np.float32(0.5)}

    def skip_a_layer(event, values):
        if event.site.stage == "after_layer":
            return carried.pop("stream")
        carried["stream"] = values.copy()

    class Prepared(ember.Experiment):
        def on_model_loaded(self, model):
            self.info, self.own_sites = model, [f"{model.n_layers - 1}:heads"]

        def sites(self, model):
            return self.own_sites

        def on_site(self, event, values):
            values /= self.info.n_heads

    variants = [
        Prepared(),
        ember.hook(["1:before_layer", "1:after_layer"], skip_a_layer),
        ember.hook("0:heads", lambda event, values: np.tanh(values) * factors[event.site]),
    ]
    local, shared = (
        sweep(model, IDS[:5], variants, logit_difference(3, 4), scheduler=scheduler)
        for scheduler in (None, cluster.scheduler_address)
    )
    assert local.change.all()
    np.testing.assert_array_equal(shared.values, local.values)


@pytest.mark.filterwarnings("ignore:the SAE's")
def test_every_job_has_the_same_bits_on_workers(job_model, cluster):
    with distributed.Client(cluster, set_as_default=False) as client:
        client.upload_file(inspect.getfile(stream_norms))
        for case, call in JOB_CASES.items():
            if case not in ("score", "runs", "completions", "scores"):  # A model's own methods.
                on_workers = call(job_model(case), scheduler=client, memory=1)
                assert bits(on_workers) == bits(call(job_model(case))), case
