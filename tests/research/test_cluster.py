"""On a real cluster of worker processes, on the loopback address."""

import os
import shutil
import signal
from pathlib import Path

import distributed
import numpy as np
import pytest
from helpers import rewrite
from sae_cases import random_tensors, write_sae
from tiny import IDS

import ember
from ember.experiments import Edits, Scale
from ember.research import SAE, extract, logit_difference, patch_sweep

MANY = [f"prompt {i}" + " word" * (i % 17) for i in range(400)]


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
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
