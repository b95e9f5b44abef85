"""An argument of any type is accepted, or refused by an EmberError before any work."""

import gc
import tomllib
import warnings
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import Probe

import ember
from ember.formats.rows import read_rows
from ember.research import compare, extract, replay

ODD = [None, True, np.True_, np.int64(2), np.float32(0.5), 2.0, -1, "zq", b"x", "a\0b", Path("no")]
ODD += [np.array(1), np.array([0, 1]), np.array([[1]]), np.where([0, 1]), [], [None], {1}, {1: 2}]
MESSAGES = [{"role": "user", "content": "a"}]
GENERATING = dict.fromkeys(["sampler", "logprobs", "record", "trace", "speculate"])
CALLS = {
    "tokenize": {"text": "a", "add_bos": None, "special": True},
    "detokenize": {"ids": [1]},
    "context": {"n_ctx": 5},
    "run": {"prompt": [1], "logits": "last", "record": False},
    "complete_batch": {"prompts": [[1]], "max_tokens": 1, "stop": ()},
    "chat": {"messages": MESSAGES, "max_tokens": 1, "variables": None} | GENERATING,
    "tokenize_chat": {"messages": MESSAGES, "add_generation_prompt": True},
    "score": {"prompt": [1, 2, 3], "continuation": None, "window": 2, "stride": 1},
}


def try_each(function, given, names=None):
    for name in names or given:
        for value in ODD:
            with suppress(ember.EmberError), warnings.catch_warnings(action="ignore"):
                function(**given | {name: value})


@pytest.mark.parametrize("method", CALLS)
def test_a_models_methods(chat_model, method):
    try_each(getattr(chat_model, method), CALLS[method])


def test_the_functions(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest = model.run([1], record=True).manifest
    try_each(ember.load, {"source": model.path}, ["threads", "type", "packed", "tokenizer"])
    try_each(compare, {"reference": model, "other": model, "prompt": [1], "sites": []})
    try_each(replay, {"manifest": manifest, "model": model}, ["manifest", "media", "device"])
    try_each(manifest.save, {"path": "m.json"})
    try_each(model.weights.rows, {"name": "token_embd.weight", "rows": [1]})


def test_extract_fails_before_any_work_or_not_at_all(model, tmp_path):
    def call(**options):
        probe, out = Probe(["0:heads"]), tmp_path / str(len(list(tmp_path.iterdir())))
        try:
            extract(out=out, experiment=probe, **options)
        except ember.EmberError:
            assert not probe.seen

    names = ["model", "layers", "max_seq_len", "input_format", "run_id", "run_metadata"]
    try_each(call, {"model": model, "samples": ["a b"]}, names)


def test_numpy_values_mean_what_pythons_do(model, tmp_path):
    options = {"max_seq_len": np.int64(50), "layers": np.where([0, 1]), "write_logits": np.True_}
    run = extract(model, ["a b"], tmp_path / "out", run_metadata={"n": np.int32(3)}, **options)
    config = tomllib.loads((run.path / "config.toml").read_text())
    assert [config[key] for key in (*options, "run_metadata")] == [50, [1], True, {"n": 3}]


def test_what_would_be_misread_is_refused(model, tmp_path):
    with pytest.raises(ember.EmberError, match="add_bos must be True or False"):
        model.tokenize("a", add_bos="false")
    with pytest.raises(ember.EmberError, match="no order"):
        model.run({3, 1})
    with pytest.raises(ember.EmberError, match="no row has the field 'uid'"):
        extract(model, [{"id": 5, "prompt": "a b"}], tmp_path / "out", sample_id_field="uid")
    with pytest.raises(ember.EmberError, match="already loaded"):
        replay(model.run([1], record=True).manifest, model, tokenizer="other.json")


def test_a_very_long_line_is_refused_before_most_of_it_is_read(chat_model, tmp_path, monkeypatch):
    line, encoding = "word " * 1_600_000, ember.Tokenizer._encoding

    def watched(self, text, special):
        assert len(text) < 100_000
        return encoding(self, text, special)

    monkeypatch.setattr(ember.Tokenizer, "_encoding", watched)
    for call in (
        lambda: chat_model.run(line),
        lambda: chat_model.complete_batch([["a", line]]),
        lambda: chat_model.score("a", continuation=line),
        lambda: chat_model.chat([{"role": "user", "content": [{"type": "text", "text": line}]}]),
        lambda: extract(chat_model, [line], tmp_path / "out"),
    ):
        with pytest.raises(ember.EmberError, match="8,000,000 characters do not fit"):
            call()


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_an_abandoned_stream_lets_go_without_a_collection(model, how):
    probe = Probe(["0:heads"])
    stream, held = model.stream([1, 2], 20, experiment=probe), weakref.ref(probe)
    del probe
    next(stream)
    gc.disable()
    try:
        if how == "drop":
            del stream
        else:
            stream.close() if how == "close" else stream.__enter__().__exit__()
            assert (list(stream), stream.completion) == ([], None)
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("written", ["1.10", "1e3", "-0", "2.50E-1", "0.1234567890123456789", "7"])
def test_a_json_number_as_text_is_what_the_file_has(tmp_path, written):
    for text in (f'{{"a": {written}}}', f'[{{"a": {written}}}]'):
        (tmp_path / "rows.json").write_text(text)
        [record] = read_rows(tmp_path / "rows.json", ["a"])
        assert record.text("a") == written


def test_ragged_lists_are_refused(model):
    rows = np.ones((2, model.info.hidden_size))
    ragged, piece = [rows[0].tolist(), [1.0]], model.piece("0:mid_layer", "0:after_mlp")
    for call in (
        lambda: model.unembed(ragged),
        lambda: model.matmul(ragged, rows),
        lambda: model.matmul(rows, ragged),
        lambda: piece(ragged, [0, 1]),
        lambda: piece(rows, [[0], [1, 2]]),
        lambda: piece.gradient(rows, [0, 1], ragged),
        lambda: model.direct_path("0:after_mlp", "before_logits").pull_back(ragged, rows),
        lambda: model.run([1, 2], experiment=ember.hook("0:after_mlp", lambda *_: ragged)),
        lambda: model.context().decode(ember.Batch([1, 2], logits=[rows[:, 0], rows])),
        lambda: ember.Audio(ragged, 16000),
    ):
        with pytest.raises(ember.EmberError, match="rows of one length"):
            call()
