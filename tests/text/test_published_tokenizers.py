"""A file gives its publisher's tokens, and generation ends where its publisher's does."""

import json
import pickle

import gguf
import numpy as np
import published
import pytest
import tiny
from helpers import rewrite
from published import edit_json
from tokenizers import AddedToken, pre_tokenizers

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.writer import convert
from ember.research import replay

CARRIED = "tokenizer.huggingface.json"
FILE_MARKS = ["<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"]


def converted(folder):
    convert(find_checkpoint(str(folder)), folder / "out.gguf", "q8_0")
    return ember.load(folder / "out.gguf")


def stored(path, key):
    return gguf.GGUFReader(path).fields[f"tokenizer.ggml.{key}"].contents()


def with_keys(source, tmp_path, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return rewrite(source, tmp_path / "m.gguf", keys)


def spelled(model, ids):
    return [model.tokenizer._vocabulary.tokens[i] for i in ids]


@pytest.mark.parametrize("seed", range(published.N_TOKENIZERS))
def test_a_converted_tokenizer_gives_its_checkpoints_ids(tmp_path, seed):
    model = converted(published.write_tokenizer(seed, tmp_path))
    expected = published.expected(f"tokenizer_{seed}")
    assert [model.tokenize(text) for text in published.texts(seed)] == expected["texts"]
    assert model.tokenize_chat(published.chat(seed)) == expected["chat"]


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_an_ordinary_tokenizer_is_not_carried(tiny_file, name):
    assert CARRIED not in ember.load(tiny_file(name))._parts.file.metadata


@pytest.fixture
def metaspace(tmp_path):
    """A checkpoint that puts a space before the first text only."""
    tiny.write_checkpoint("llama2_linear", tmp_path)
    tokenizer, _ = tiny.make_tokenizer("llama2_linear")
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
    tokenizer.add_special_tokens([AddedToken("<end_of_turn>", rstrip=True, special=True)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{{ messages[0].content }}</s>{{ messages[0].content }}<end_of_turn> a"
    edit_json(tmp_path / "tokenizer_config.json", {"chat_template": template})
    return tmp_path


@pytest.mark.parametrize("source", ["carried", "given", "key"])
def test_a_space_before_the_first_text_only(metaspace, source):
    model = converted(metaspace)
    if source != "carried":
        scheme = {"tokenizer.ggml.metaspace.prepend_scheme": "first" if source == "key" else None}
        path = rewrite(model.path, metaspace / "m.gguf", {CARRIED: None} | scheme)
        model = ember.load(
            path, tokenizer=metaspace / "tokenizer.json" if source == "given" else None
        )
    expected = ["<s>", "▁", "he", "</s>", "he"]
    assert spelled(model, model.tokenize("he</s>he")) == expected
    assert spelled(model, model.tokenize_chat([{"role": "user", "content": "he"}]))[:5] == expected


def test_a_control_token_in_a_message_stays_text_in_its_place(metaspace):
    model = converted(metaspace)
    as_text = ["<0x3C>", "<0x73>", "<0x3E>"]
    ids = model.tokenize_chat([{"role": "user", "content": "<s>"}])
    assert spelled(model, ids) == ["<s>", "▁", *as_text, "</s>", *as_text, "<end_of_turn>", "a"]


def test_a_carried_tokenizer_is_pickled_and_recorded_but_not_copied(metaspace):
    model = converted(metaspace)
    copy = pickle.loads(pickle.dumps(model.tokenizer))
    assert copy.encode("he</s>he", None, True) == model.tokenize("he</s>he")
    manifest = model.run("he</s>he", record=True).manifest
    assert list(manifest.data["model"]["gguf_metadata"][CARRIED]) == ["length"]
    assert replay(manifest)


def test_the_bos_of_a_checkpoint_without_settings(tmp_path):
    (tiny.write_checkpoint("llama3", tmp_path) / "tokenizer_config.json").unlink()
    assert converted(tmp_path).tokenize("the") == tiny.make_tokenizer("llama3")[0].encode("the").ids


@pytest.mark.parametrize("more", [{}, {"bos_token_id": None}, {"model": "none"}])
def test_a_given_tokenizer_adds_its_bos_where_the_file_does_not_say(tiny_file, tmp_path, more):
    path = with_keys(tiny_file("llama3"), tmp_path, pre=None, add_bos_token=None, **more)
    original, _ = tiny.make_tokenizer("llama3")
    original.save(str(tmp_path / "tokenizer.json"))
    model = ember.load(path, tokenizer=tmp_path / "tokenizer.json")
    assert model.tokenize("the") == original.encode("the").ids
    assert original.token_to_id("<|im_end|>") in model.tokenizer.end_ids


def test_a_given_tokenizer_without_the_bos_that_is_usual_for_the_file(tiny_file, tmp_path):
    original, _ = tiny.make_tokenizer("qwen3")
    original.save(str(tmp_path / "tokenizer.json"))
    path = with_keys(tiny_file("llama3"), tmp_path, add_bos_token=None)
    model = ember.load(path, tokenizer=tmp_path / "tokenizer.json")
    with pytest.raises(ember.EmberError, match="bos=True"):
        model.tokenize("the")
    assert model.tokenize("the", add_bos=False) == original.encode("the").ids


@pytest.mark.parametrize("key", ["remove_extra_whitespaces", "normalizer.strip_accents"])
def test_a_change_of_the_text_that_ember_lacks(tiny_file, tmp_path, key):
    with pytest.raises(ember.EmberError, match=f"{key} is set"):
        ember.load(with_keys(tiny_file(), tmp_path, **{key: True})).tokenize("a")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"add_eos_token": True}, "an end token"), ({"bos_token_id": -1}, "names no token")],
)
def test_a_text_is_refused_until_its_frame_is_settled(tiny_file, tmp_path, keys, cause):
    path = with_keys(tiny_file("llama3"), tmp_path, **keys)
    for prompt in ("the", ["the", 5]):
        with pytest.raises(ember.EmberError, match=f"{cause}.*bos=False"):
            ember.load(path).run(prompt)
    bare = tiny.make_tokenizer("llama3")[0].encode("the", add_special_tokens=False).ids
    assert ember.load(path, bos=False).encode("the") == ember.load(path).encode(bare) == bare


def test_a_chat_gets_no_end_token(chat_model, tmp_path):
    model = ember.load(with_keys(chat_model.path, tmp_path, add_eos_token=True))
    messages = [{"role": "user", "content": "the"}]
    assert model.encode(messages) == chat_model.encode(messages)


@pytest.mark.parametrize("name", ["gpt2", "llama2_linear"])
def test_the_key_for_lower_case(tiny_file, tmp_path, name):
    model = ember.load(with_keys(tiny_file(name), tmp_path, **{"normalizer.lowercase": True}))
    assert model.tokenize("THE Rain É") == tiny.make_tokenizer(name)[0].encode("the rain é").ids


def test_the_key_for_nfc(tiny_file, tmp_path):
    model = ember.load(with_keys(tiny_file("qwen3"), tmp_path, **{"normalizer.nfc": True}))
    assert model.tokenize("e\u0301") == tiny.make_tokenizer("qwen3")[0].encode("é").ids


def test_equal_scores_rank_by_id(tiny_file, tmp_path):
    source, original = tiny_file("llama2_linear"), tiny.make_tokenizer("llama2_linear")[0]
    model = ember.load(with_keys(source, tmp_path, scores=[-1000.0] * tiny.VOCAB_SIZE))
    for text in ("the", "her", "iner", "1234", "  a"):
        assert model.tokenize(text) == original.encode(text).ids


@pytest.mark.parametrize("name", ["gpt2", "llama2_linear"])
def test_a_token_that_is_spelled_twice_has_the_earlier_id(tiny_file, tmp_path, name):
    tokens, types = (stored(tiny_file(name), key) for key in ("tokens", "token_type"))
    tokens[-2:], types[-2:] = ["he", tokens[0]], [1, 3]
    path = with_keys(tiny_file(name), tmp_path, tokens=tokens, token_type=types)
    model = ember.load(rewrite(path, tmp_path / "n.gguf", {"tokenizer.chat_template": tokens[0]}))
    for text in (f"he{tokens[0]}", f"{tokens[0]}he"):  # A first text has an encoder of its own.
        assert model.tokenize(text) == tiny.make_tokenizer(name)[0].encode(text).ids
    assert model.tokenize_chat([{"role": "user", "content": ""}])[-1] == 0


@pytest.mark.parametrize("role", ["bos", "eos", "eot"])
@pytest.mark.parametrize("token", [tiny.VOCAB_SIZE, -1])
def test_a_special_id_beyond_the_vocabulary_is_ignored(tiny_file, tmp_path, role, token):
    path = with_keys(tiny_file("llama2_linear"), tmp_path, **{f"{role}_token_id": token})
    tokenizer = ember.Tokenizer.from_gguf(path)
    assert tokenizer.bos_id == 1  # llama.cpp keeps SentencePiece's usual ids.
    assert {tokenizer.decode([end]) for end in tokenizer.end_ids} == {"</s>", "<end_of_turn>"}


@pytest.mark.parametrize(
    ("names", "ends"),
    [
        (["<|end|>", "<EOT>", "<|user|>"], ["<|end|>", "<EOT>"]),
        (["<|end|>", "<|call|>", "<|return|>"], ["<|call|>", "<|return|>"]),
        (FILE_MARKS, FILE_MARKS),
        (["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"], []),
    ],
)
def test_llama_cpps_end_tokens(tiny_file, tmp_path, names, ends):
    tokens = stored(tiny_file(), "tokens")[:-3] + names
    found = ember.Tokenizer.from_gguf(with_keys(tiny_file(), tmp_path, tokens=tokens)).end_ids
    assert [tokens[i] for i in sorted(found) if tokens[i] in names] == ends


def test_generation_ends_at_a_declared_file_mark(model, tmp_path):
    first = int(model.run([5, 6]).logits.argmax())
    done = ember.load(with_keys(model.path, tmp_path, fim_sep_token_id=first)).complete([5, 6], 4)
    assert (done.tokens, done.stop_reason) == ([], "end_of_generation")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_ends_at_each_of_a_checkpoints_end_ids(tmp_path, model, file):
    first = int(model.run([5, 6]).logits.argmax())
    edit_json(tiny.write_checkpoint("llama", tmp_path) / file, {"eos_token_id": [0, first]})
    done = converted(tmp_path).complete([5, 6], 4)
    assert (done.tokens, done.stop_reason) == ([], "end_of_generation")


def test_suppressed_tokens_are_never_generated(tmp_path, model):
    logits = model.run([5, 6]).logits
    order = np.argsort(-logits[0]).tolist()
    allowed = [token for token in order[3:] if token not in model.tokenizer.end_ids][:2]
    suppressed = [token for token in order if token not in allowed]
    tiny.write_checkpoint("llama", tmp_path)
    edit_json(tmp_path / "generation_config.json", {"suppress_tokens": suppressed})
    strict = converted(tmp_path)
    assert stored(strict.path, "suppress_tokens") == suppressed
    assert strict.complete([5, 6], 1).tokens == allowed[:1]
    for chain in (ember.SamplerChain(0).temperature(9), ember.SamplerChain(0).top_k(5).top_p(0.99)):
        assert set(strict.complete([5, 6], 30, chain).tokens) <= set(allowed)
    np.testing.assert_array_equal(strict.run([5, 6]).logits, logits)
    assert replay(strict.complete([5, 6], 3, record=True).manifest)


@pytest.mark.parametrize("key", ["suppress_tokens", "eos_token_ids"])
def test_an_old_manifest_replays_on_a_conversion_with_new_keys(tmp_path, key):
    pinned = tiny.FROZEN.with_name("pinned")
    generated = json.loads((pinned / "llama.json").read_text())["result"]["generated_token_ids"]
    model = ember.load(with_keys(pinned / "llama.gguf", tmp_path, **{key: generated}))
    result = replay(pinned / "llama.json", model)
    assert (result.causes, result.steps_checked) == ([], 4)
    assert set(generated) <= {*model.tokenizer.end_ids, *model.tokenizer._vocabulary.suppressed}
