import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors
import tiny
from helpers import LEVELS, Probe, assert_same_bits, load_at
from safetensors.numpy import load_file, save_file

import ember
from ember import Batch
from ember.experiments import ZeroLayerOutput

IDS = tiny.IDS
PINNED = Path(__file__).parents[1] / "pinned"


def test_a_batch_of_interleaved_sequences(model):
    context = model.context()
    batch = Batch(
        [5, 9, 6, 8, 7], [0, 0, 1, 1, 2], [3, 0, 3, 0, 3], [True, False, False, True, True]
    )
    a, b = (model.run(ids, logits="all").logits for ids in ([5, 6, 7, 1], [9, 8, 2]))
    assert_same_bits(context.decode(batch), np.stack([a[0], b[1], a[2]]))
    probe = Probe(["0:heads"])
    assert_same_bits(
        context.decode(Batch([2, 1], sequences=[0, 3]), experiment=probe), np.stack([b[2], a[3]])
    )
    assert probe.seen[0][0].phase == "decode"
    assert context.sequences == {3: [5, 6, 7, 1], 0: [9, 8, 2]}


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (Batch([]), "empty"),
        (Batch([1, 999]), "outside the vocabulary"),
        (Batch([1, 2], positions=[2]), "positions must list 2"),
        (Batch([1, 2], positions=[2, 4]), "row 1 has position 4.* is 3"),
        (Batch([1], positions=[0]), "truncate first"),
        (Batch([1], sequences=[-1]), "sequence id"),
        (Batch([1], sequences=[2**31]), "sequence id"),
        (Batch([1, 2], logits="all"), "logits must list 2"),
        (Batch([1, 2], logits=[0, 5]), "True or False"),
        (Batch([1] * 4, sequences=[1, 0, 0, 0]), "context of 4"),
    ],
)
def test_a_bad_batch_changes_nothing(model, batch, cause):
    context = model.context(4)
    context.decode([1, 2])
    with pytest.raises(ember.EmberError, match=cause):
        context.decode(batch)
    assert context.sequences == {0: [1, 2]}


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_forks_cuts_and_saves_gives_the_bits_of_a_fresh_run(
    tiny_file, tmp_path, seed
):
    model = ember.load(
        tiny_file(*[("llama", "q8_0"), ("gemma3", "f32"), ("gemma4", "q8_0")][seed % 3])
    )
    rng, context, expected = np.random.default_rng(seed), model.context(), {}
    for _ in range(60):
        sequence, other = map(int, rng.permutation(3)[:2])
        held, action = expected.setdefault(sequence, []), rng.integers(6)
        if held and action < 2:
            context.clear(other)
            if action:
                context.fork(sequence, other)
            else:
                context.save(tmp_path / "cache", sequence)
                context.load(tmp_path / "cache", other)
            expected[other] = list(held)
        elif action == 2 or len(held) > 200:
            del held[rng.choice([rng.integers(len(held) + 1), 64, 128]) :]
            context.truncate(len(held), sequence)
        else:
            new = rng.integers(0, 307, rng.choice([1, 1, 30, 64])).tolist()
            held += new
            logits = context.decode(Batch(new, sequences=[sequence] * len(new)))
            assert_same_bits(logits, model.run(held).logits)
        assert context.sequences == {key: ids for key, ids in expected.items() if ids}


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_saved_cache_keeps_an_edit_and_moves_between_levels(tiny_file, tmp_path, backend):
    context = ember.load(tiny_file(), backend=backend).context()
    context.decode(IDS, experiment=ZeroLayerOutput("0:mlp"))
    context.save(tmp_path / "cache")
    assert context.fork() == 1
    context.truncate(3)
    expected = context.decode(Batch([7], sequences=[1]))
    for level in LEVELS:
        other = load_at(level, tiny_file(), backend=backend, threads=1).context()
        other.load(tmp_path / "cache")
        assert other.tokens == IDS
        assert_same_bits(other.decode([7]), expected)


def test_the_file_holds_the_keys_and_values_as_documented(model, tmp_path):
    context, run = model.context(), model.run(IDS, ["1:key", "1:value"])
    context.decode(IDS)
    context.save(tmp_path / "cache")
    assert_same_bits(
        load_file(tmp_path / "cache")["cache.1"], np.stack([run["1:key"], run["1:value"]])
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_sha256": "0" * 64}, "damaged"),
        ({"precision": "fast"}, "damaged"),
        ({"format_version": "1"}, "damaged"),
        ({"format_version": "4"}, "format_version 4"),
        (lambda data: data.replace(b"[2,3,2,16]", b"[2,2,3,16]", 1), "damaged"),
        ({"format": "pt"}, "not a saved cache"),
        (lambda data: data[:-1], "cannot read"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "damaged"),
    ],
)
def test_caches_that_are_refused(model, tmp_path, change, cause):
    context, path = model.context(), tmp_path / "cache"
    context.decode([1, 2, 3])
    context.save(path)
    if callable(change):
        path.write_bytes(change(path.read_bytes()))
    else:
        save_file(load_file(path), path, safetensors.safe_open(path, "numpy").metadata() | change)
    with pytest.raises(ember.EmberError, match=cause):
        context.load(path, 1)
    assert context.sequences == {0: [1, 2, 3]}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "widening"),
    [("cache.0", "I32", 1), ("tokens", "F32", 1), ("cache.1", "F8_E4M3", 4)],
)
def test_a_changed_type_is_damage(tmp_path, is_old, name, dtype, widening):
    context, path = ember.load(PINNED / "llama.gguf").context(), tmp_path / "cache"
    context.decode([5, 6, 7])
    context.save(path)
    data = (PINNED / "llama.cache" if is_old else path).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[name]["dtype"] = dtype
    header[name]["shape"][-1] *= widening
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(ember.EmberError, match="damaged"):
        context.load(path, 1)


def test_requests_that_would_lose_or_invent_tokens(model, tiny_file, tmp_path):
    context = model.context()
    context.decode([1, 2, 3])
    context.save(tmp_path / "cache")
    for call, cause in [
        (lambda: context.truncate(4), "has 3"),
        (lambda: context.fork(5), "sequence 5 is empty"),
        (lambda: context.fork(0, 0), "in use"),
        (lambda: context.load(tmp_path / "cache"), "in use"),
        (lambda: context.load(tmp_path / "nothing", 1), "cannot read"),
        (lambda: context.decode(Batch([1]), logits="all"), "leave out"),
        (
            lambda: ember.load(model.path, precision="fast").context().load(tmp_path / "cache"),
            "saved with precision high, not fast",
        ),
        (lambda: model.context(2).load(tmp_path / "cache"), "context of 2"),
        (
            lambda: ember.load(tiny_file("llama", "f16")).context().load(tmp_path / "cache"),
            "sha256",
        ),
    ]:
        with pytest.raises(ember.EmberError, match=cause):
            call()


def test_contexts_run_at_once_but_one_context_cannot_be_entered_twice(model):
    contexts, meeting = [model.context(), model.context()], threading.Barrier(3, timeout=60)
    wait_twice = Probe(["0:after_mlp"], lambda *_: (meeting.wait(), meeting.wait()))
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(each.decode, IDS, experiment=wait_twice) for each in contexts]
        meeting.wait()
        for enter in (lambda: contexts[0].decode([1]), lambda: contexts[1].truncate(0)):
            with pytest.raises(ember.EmberError, match="already running"):
                enter()
        meeting.wait()
    for result in results:
        assert_same_bits(result.result(), model.run(IDS).logits)


def test_a_fork_does_not_search_the_other_sequences(model):
    """Or many forks would take quadratic time."""

    class NeverWalked(dict):
        def __iter__(self):
            raise AssertionError("every sequence was looked at")

        keys = values = items = __iter__

    context = model.context()
    context.decode([1, 2])
    sequences = context._sequences
    sequences.tokens = context._tokens = NeverWalked({0: sequences.tokens[0]})
    assert [context.fork() for _ in range(100)] == list(range(1, 101))
