"""What a model holds, what outlives it, and how it travels to another process."""

import gc
import multiprocessing
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import Probe, assert_same_bits, rewrite

import ember
from ember.experiments import Edits, Scale

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def copy(tiny_file, tmp_path):
    return shutil.copy(tiny_file("llama", "f32"), tmp_path / "m.gguf")


def is_open(path):
    files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return str(path) in Path("/proc/self/maps").read_text() or str(path) in files


@ON_LINUX
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_arrays_outlive_the_model_and_its_mapping(copy, model, backend):
    with ember.load(copy, backend=backend) as own:
        probe = Probe(own.sites)
        run = own.run(tiny.IDS, own.sites, "all", probe)
        arrays = [run.logits, *run.captures.values(), *own.weights.values()]
        arrays += [part for event, values in probe.seen for part in (event.positions, values)]
        arrays += [own.context().decode([1]), own.complete("a", 2, logprobs=0).logprobs]
        expected = [array.tobytes() for array in arrays]
        assert is_open(copy)
    assert not is_open(copy)
    model.run(tiny.IDS[::-1], model.sites, "all")  # Reuses whatever was freed.
    assert [array.tobytes() for array in arrays] == expected
    with pytest.raises(ember.EmberError, match="closed"):
        own.run([1])


@ON_LINUX
def test_a_context_and_a_stream_keep_the_file_until_they_go(copy):
    own = ember.load(copy)
    expected, text = own.run([1, 2]).logits, own.complete("a", 3).text
    context, stream = own.context(), own.stream("a", 3)
    own.close()
    assert_same_bits(context.decode([1, 2]), expected)
    assert "".join(stream) == text
    del context, stream
    assert not is_open(copy)


def test_runs_and_loads_leave_no_objects_behind(copy):
    def count_after(n_loads):
        for _ in range(n_loads):
            own = ember.load(copy)
            for length in range(1, 20):
                own.run([1] * length, ["*:heads"], experiment=Edits(Scale("0:key", 2)))
            own.complete("a", 3)
        gc.collect()
        return len(gc.get_objects())

    settled = count_after(5)
    assert count_after(30) - settled < 30


def logits_of(model, prompt):
    return model.run(prompt).logits


def test_spawned_workers_get_models_by_reference(tiny_file, seeing, monkeypatch):
    monkeypatch.chdir(tiny_file().parent)
    json_path = tiny_file("llama3").parent / "llama3/tokenizer.json"
    fast = ember.load(tiny_file().name, 1, "fast", tokenizer=json_path)
    monkeypatch.chdir("..")
    picture = ember.Image(np.arange(60, dtype=np.uint8).reshape(4, 5, 3))
    jobs = [(fast, "1234 in"), (seeing, [picture, "a"]), (seeing, [1, 2])]
    assert all(len(pickle.dumps(model)) < 2000 for model, _ in jobs)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for run, job in zip(pool.starmap(ember.Model.run, jobs), jobs, strict=True):
            assert_same_bits(run.logits, logits_of(*job))
        assert pool.apply(fast.tokenizer.encode, ["1234"]) == fast.tokenize("1234")


def test_a_pickle_accepts_the_same_bytes_only(copy, tmp_path):
    own = ember.load(copy)
    sent, tokenizer = pickle.dumps(own), pickle.dumps(own.tokenizer)
    shutil.copy(copy, tmp_path / "same").replace(copy)
    assert_same_bits(logits_of(pickle.loads(sent), "a"), logits_of(own, "a"))
    rewrite(copy, tmp_path / "other", {"tokenizer.ggml.eos_token_id": 9}).replace(copy)
    with pytest.raises(ember.EmberError, match="has another model at"):
        pickle.loads(sent)
    with pytest.raises(ember.EmberError, match="another vocabulary"):
        pickle.loads(tokenizer)
    copy.unlink()
    with pytest.raises(ember.EmberError, match="needs the model at the same path"):
        pickle.loads(sent)


def test_results_pickle_and_a_context_says_that_it_does_not(model):
    done = model.complete("a", 2, ember.SamplerChain(1).top_k(3), record=True)
    assert pickle.loads(pickle.dumps(done)).manifest.data == done.manifest.data
    with pytest.raises(ember.EmberError, match="use its save"):
        pickle.dumps(model.context())
