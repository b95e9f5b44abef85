"""Extraction of conversations, ids and long documents, and the fields that it keeps."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import Probe, assert_same_bits

import ember
from ember.backends.cpu.backend import NativeSession
from ember.experiments import Replace, Scale, Zero, ZeroLayerOutput
from ember.research import Extraction, extract, validate_run
from ember.research.extraction import shards

PINNED = Path(__file__).parents[1] / "pinned"
SITE = "1:after_layer"
DOCUMENT = [3 + (i * i) % 200 for i in range(45)]


def said(role, content):
    return {"role": role, "content": content}


def rows_of(model, prompt, experiment=None):
    return model.run(prompt, [SITE], experiment=experiment)[SITE]


def test_samples_may_be_text_ids_or_messages(chat_model, tmp_path):
    chat, closed = [said("user", "é hi")], [said("user", "a"), said("assistant", "b")]
    prompts = ["x y", [5, 6, 7], chat, closed, [8, 9], chat]
    samples = [*prompts[:3], {"messages": closed}, {"tokens": np.array([8, 9])}, {"prompt": chat}]
    run = extract(chat_model, samples, tmp_path / "out", layers=[1])
    assert_same_bits(np.array(run[SITE]), np.stack([rows_of(chat_model, p)[-1] for p in prompts]))
    rows = list(run.samples())
    assert [row.get("prompt_kind") for row in rows[:3]] == [None, "tokens", "messages"]
    assert (rows[3]["messages"], rows[3]["fields"]) == (closed, {})
    validate_run(run.path)


def test_a_table_may_have_tokens_or_messages(chat_model, tmp_path):
    tables = {
        'tokens,label\n"[5, 6]",a\n': [5, 6],
        'messages,label\n"[{""role"": ""user"", ""content"": ""x""}]",a\n': [said("user", "x")],
    }
    for number, (text, prompt) in enumerate(tables.items()):
        (tmp_path / "in.csv").write_text(text)
        [row] = extract(chat_model, tmp_path / "in.csv", tmp_path / str(number)).samples()
        assert (row["token_ids"], row["fields"]) == (chat_model.encode(prompt), {"label": "a"})


def test_the_templates_text_becomes_a_users_message(chat_model, tmp_path):
    options = {"prompt_template": "Say {x}", "system": "Be brief", "layers": -1}
    run = extract(chat_model, [{"x": "hi"}], tmp_path / "out", **options)
    last = f"{chat_model.info.n_layers - 1}:after_layer"
    alone = chat_model.run([said("system", "Be brief"), said("user", "Say hi")], [last])
    assert_same_bits(np.array(run[last]), alone[last][-1:])


@pytest.mark.parametrize(
    ("prompt", "word", "options", "before"),
    [
        ("user", "user", {"system": "a user"}, "user:"),
        ("é, calm", "calm", {"system": "s"}, "user:é, "),
        ([said("system", "  an assistant "), said("user", "x")], "assistant", {}, "an "),
        ([said("user", "a cat"), said("assistant", "my cat")], "cat", {"occurrence": 2}, ":my "),
        ([said("user", [{"type": "text", "text": "b user"}])], "user", {}, "user:b "),
    ],
)
def test_a_word_is_never_the_templates(chat_model, tmp_path, prompt, word, options, before):
    row, options = {"prompt": prompt, "word": word}, {"token_position": "word_mean"} | options
    run = extract(chat_model, [row], tmp_path / "out", layers=[1], **options)
    [sample] = run.samples()
    start, end = sample["source_byte_span"]
    text, chosen = sample["prompt"].encode(), sample["selected_token_positions"]
    assert text[:end].decode().endswith(before + word)
    assert text[start:end].decode() == word
    assert chat_model.detokenize(sample["token_ids"][at] for at in chosen).strip() == word
    mean = rows_of(chat_model, sample["token_ids"])[chosen].mean(0, np.float64)
    assert_same_bits(np.array(run[SITE][0]), mean.astype(np.float32))


def test_a_word_among_ids(model, tmp_path):
    row = {"tokens": model.encode("é the rain"), "word": "rain"}
    [sample] = extract(model, [row], tmp_path / "out", token_position="word_mean").samples()
    assert sample["selected_token_positions"] == model.find(row["tokens"], "rain")


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"prompt": "x", "word": "user"}, {"chat": True, "token_position": "word_mean"}, "not in"),
        ([5, 6], {"chat": True}, "cannot be put in a chat"),
        ([said("system", "a"), said("user", "b")], {"system": "c"}, "system message already"),
        ([5, 10**6], {}, r"samples\[0\]: token id 1000000"),
        ([5, 10**6], {"window": 4}, r"samples\[0\]: token id 1000000"),
        ([{"content": "x"}], {"window": 4}, "dict with a role"),
        ({"tokens": ["a", "b"]}, {}, "a list of token ids or of messages"),
        ({"tokens": "a b"}, {}, "expected token ids"),
        ({"messages": "hello"}, {}, "not JSON"),
        ([5] * 800, {}, "give a window"),
        ("x", {"stride": 2}, "give a window too"),
        ("x", {"window": 2, "stride": 3}, "must not exceed the window"),
        ("x", {"window": 10**6}, "nor that the context"),
        (DOCUMENT, {"window": 8, "sites": ["0:pattern"]}, "in windows"),
        ({"prompt": "x", "tokens": [5]}, {}, "both 'prompt' and 'tokens'"),
        ('[{"role": "user", "content": "x"}]', {}, "text that spells messages"),
        ("x", {"keep_fields": ["lable"]}, "no row has the field 'lable'"),
        ("x", {"sample_id_field": "uid"}, "no row has the field 'uid'"),
        ({"prompt": "x y", "w": "x"}, {"word_field": "w"}, "give token_position"),
        ({"id": "hills_1", "prompt": "Hills"}, {"prompt_hashes_only": True}, "spells a part"),
        (DOCUMENT[:9], {"window": 8, "stride": 8}, "position 8 is the first of its window"),
    ],
)
def test_bad_prompts(chat_model, tmp_path, sample, options, message):
    with pytest.raises(ember.EmberError, match=message):
        extract(chat_model, [sample], tmp_path / "out", **options)


def test_a_shared_start_is_computed_once(model, tmp_path, monkeypatch):
    prompts, n_rows, begin = [[*DOCUMENT, n, 5] for n in range(3, 23)], [], NativeSession.begin
    expected = np.stack([rows_of(model, prompt)[-1] for prompt in prompts])

    def counted(self, plan, request, rows):
        n_rows.append(len(rows.tokens))
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", counted)
    run = extract(model, prompts, tmp_path / "out", layers=[1])
    assert sum(n_rows) == len(DOCUMENT) + 2 * len(prompts)
    assert_same_bits(np.array(run[SITE]), expected)


def in_windows(model, ids, window, stride, experiment=None):
    """Each position's row, from a plain run of the first window that has it."""
    rows = {}
    for first in range(0, len(ids), stride):
        for at, row in enumerate(rows_of(model, ids[first : first + window], experiment), first):
            rows.setdefault(at, row)
    return np.stack(list(rows.values()))


@pytest.mark.parametrize(("window", "stride"), [(16, 16), (16, 5), (44, 1)])
def test_windows_give_each_position_once(model, tmp_path, monkeypatch, window, stride):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 20)  # So that shards end inside a document.
    documents, edit = [DOCUMENT, [5, 6], DOCUMENT[::-1]], Scale("0:heads", 0.5)
    expected = [in_windows(model, ids, window, stride, edit) for ids in documents]
    options = {"window": window, "stride": stride, "experiment": edit, "write_logits": True}
    for position, pooled in {
        "all": lambda rows: rows,
        "prompt_final": lambda rows: rows[-1:],
        "full_prompt_mean": lambda rows: rows.mean(0, np.float64, keepdims=True).astype("f4"),
    }.items():
        own = {"token_position": position, "first_position": "included", "layers": 1}
        run = extract(model, documents, tmp_path / position, **own, **options)
        assert_same_bits(np.array(run[SITE]), np.concatenate(list(map(pooled, expected))))
        last_rows = np.stack([rows[-1] for rows in expected])
        assert_same_bits(np.array(run["logits"]), model.unembed(last_rows))
        validate_run(run.path)
    score = model.score([*DOCUMENT, 5], edit, window=window, stride=stride, capture=[SITE])
    assert_same_bits(score[SITE], expected[0])


@pytest.mark.parametrize("bos", [False, True])
def test_windows_overlap_so_that_no_later_row_is_a_first_one(model, tmp_path, bos):
    ids = [model.tokenizer.bos_id] * bos + DOCUMENT[bos:12]
    run = extract(model, [ids], tmp_path / "out", window=8, token_position="all")
    second = [ids[0 if bos else 4], *ids[5:]]
    expected = np.concatenate([rows_of(model, ids[:8]), rows_of(model, second)[4:]])
    assert_same_bits(np.array(run[SITE]), expected)


@pytest.mark.parametrize(("position", "row"), [(3, 3), (11, 11), (-1, 23)])
def test_an_edits_position_counts_in_the_whole_sample(model, tmp_path, position, row):
    options = {"window": 8, "token_position": "all", "experiment": Zero(SITE, positions=position)}
    run = extract(model, [DOCUMENT[:24]], tmp_path / "out", **options)
    assert np.flatnonzero(~run[SITE].any(axis=1)).tolist() == [row]


def test_a_word_in_a_document_longer_than_the_context(model, tmp_path):
    row = {"prompt": "a b " * 30 + "zebra" + " c d" * 400, "word": "zebra"}
    options = {"token_position": "word_final_subtoken", "window": 32, "stride": 16, "layers": 1}
    run = extract(model, [row], tmp_path / "out", write_logits=True, **options)
    [sample] = run.samples()
    assert sample["token_count"] > model.info.context_length
    expected = in_windows(model, sample["token_ids"], 32, 16)
    assert_same_bits(np.array(run[SITE]), expected[sample["selected_token_positions"]])
    assert_same_bits(np.array(run["logits"]), model.unembed(expected[-1:]))
    with pytest.raises(ember.EmberError, match="another extraction"):
        extract(model, [row], tmp_path / "out", write_logits=True, **options | {"stride": 8})


def test_a_mean_leaves_out_the_start_of_each_window(model, tmp_path):
    options = {"window": 16, "stride": 16, "token_position": "full_prompt_mean"}
    run = extract(model, [DOCUMENT], tmp_path / "out", **options)
    rows = np.delete(in_windows(model, DOCUMENT, 16, 16), [0, 16, 32], 0)
    assert_same_bits(np.array(run[SITE][0]), rows.mean(0, np.float64).astype(np.float32))


def test_a_kill_inside_a_document_resumes(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 16)
    options = {"window": 16, "stride": 8, "token_position": "all"}
    compute, calls = shards.compute_shard, []

    def failing_once(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return compute(*arguments)

    monkeypatch.setattr(shards, "compute_shard", failing_once)
    with pytest.raises(KeyboardInterrupt):
        extract(model, [DOCUMENT], tmp_path / "out", **options)
    run = extract(model, [DOCUMENT], tmp_path / "out", **options)
    assert len(calls) == 5 + 1
    assert_same_bits(np.array(run[SITE]), in_windows(model, DOCUMENT, 16, 8))


def test_an_experiment_sees_one_window_at_a_time(model, tmp_path):
    probe, options = Probe(["0:heads"]), {"window": 16, "stride": 16, "token_position": "all"}
    extract(model, [DOCUMENT], tmp_path / "out", experiment=probe, **options)
    assert [event.positions.tolist() for event, _ in probe.seen] == [
        list(range(*ends)) for ends in ((0, 16), (16, 32), (32, 45))
    ]


def test_a_list_of_experiments(model, tmp_path):
    listed = [ZeroLayerOutput(0, "mlp"), Replace("0:after_mlp", 1.0, positions=-1)]
    run = extract(model, ["x y", "z x"], tmp_path / "out", experiment=listed)
    expected = [rows_of(model, prompt, listed)[-1] for prompt in ("x y", "z x")]
    assert_same_bits(np.array(run[SITE]), np.stack(expected))
    assert run.manifest["experiment"]["firings"] == [2]


def test_only_unseen_keys_may_be_infinite(model, tmp_path):
    extract(model, ["x y", "z x"], tmp_path / "fine", sites=["0:scores"], token_position="all")
    spoil = ember.hook("0:query", lambda _, values: values * np.nan)
    with pytest.warns(UserWarning, match="not finite"):
        extract(model, ["x y"], tmp_path / "out", sites=["0:scores"], experiment=spoil)


def test_other_fields_are_kept(model, tmp_path):
    first = {"Label": np.int64(1), "day": datetime.date(2020, 1, 2), "v": np.array([0.5, np.nan])}
    samples = [
        {"id": "a", "prompt": "x y", **first},
        {"prompt": "y z", "split": "test", "v": "", 7: 0},
    ]
    run = extract(model, samples, tmp_path / "out")
    assert [sample["fields"] for sample in run.samples()] == [
        {"Label": 1, "day": "2020-01-02", "v": [0.5, None]},
        {"split": "test", "v": None, "7": 0},
    ]
    assert run.field("Label") == run.field("label") == [1, None]
    with pytest.raises(ember.EmberError, match="no field 'labels', only"):
        run.field("labels")
    assert extract(model, samples, tmp_path / "out").path == run.path
    with pytest.raises(ember.EmberError, match="other values of their fields"):
        extract(model, [samples[0], {"prompt": "y z", "split": "train"}], tmp_path / "out")
    some = extract(model, samples, tmp_path / "some", keep_fields=["label"])
    assert [sample["fields"] for sample in some.samples()] == [{"label": 1}, {"label": None}]

    path = run.path / "fields.jsonl"
    path.write_text(path.read_text().replace("test", "tent"))
    with pytest.raises(ember.EmberError, match=r"fields\.jsonl has changed"):
        validate_run(run.path)


def test_hidden_prompts_are_in_no_field(chat_model, tmp_path):
    options = {"prompt_hashes_only": True, "chat": True}
    nested = [{"p": {"en": "hills", "fr": "collines"}, "label": "geo"}]
    run = extract(chat_model, nested, tmp_path / "a", prompt_template="In {p.en}", **options)
    assert next(run.samples())["fields"] == {"label": "geo"}
    ids = chat_model.tokenize("The hills", add_bos=False)
    row = {"prompt": "The hills", "source": ["near Hills"], "ids": ids, "label": "user"}
    with pytest.warns(UserWarning, match="'ids', 'source' would spell"):
        run = extract(
            chat_model, [row, row | {"source": "x"}], tmp_path / "b", system="s-s", **options
        )
    assert [sample["fields"] for sample in run.samples()] == [{"label": "user"}] * 2
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert b"hills" not in stored.lower()
    assert b"s-s" not in stored


def test_a_directory_of_0_4_0_is_reused(tmp_path, capsys):
    out = shutil.copytree(PINNED / "extraction", tmp_path / "out")
    samples = [{"prompt": "x y", "label": 1}, {"prompt": "é", "label": 0}]
    run = extract(ember.load(PINNED / "llama.gguf"), samples, out, layers=[1], sites=["0:key"])
    assert "is reused. An earlier ember wrote it" in capsys.readouterr().err
    with pytest.raises(ember.EmberError, match="kept no other fields"):
        run.field("label")


def test_an_earlier_embers_run_is_not_reused_if_its_rows_had_another_meaning(tmp_path):
    """Its edit of position 3 acted in each of its windows."""
    out = shutil.copytree(PINNED / "extraction-edited", tmp_path / "out")
    options = {"layers": 1, "token_position": "all", "window": 8, "stride": 8}
    model, edit = ember.load(PINNED / "llama.gguf"), Zero(SITE, positions=3)
    with pytest.raises(ember.EmberError, match="whose values differ"):
        extract(model, [list(range(5, 17))], out, experiment=edit, **options)
    assert validate_run(out)["status"] == "pass"
    assert np.flatnonzero(~Extraction(out)[SITE].any(axis=1)).tolist() == [3, 11]
    assert list(tmp_path.iterdir()) == [out]


def test_fields_of_a_later_version_are_refused(model, tmp_path):
    run = extract(model, ["x y"], tmp_path / "out")
    (run.path / "manifest.json").write_text(json.dumps(run.manifest | {"fields_version": 2}))
    with pytest.raises(ember.EmberError, match="fields_version 2"):
        Extraction(run.path)
