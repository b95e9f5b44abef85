import random
import unicodedata

import pytest
import tiny
import tokenizers
from helpers import GPT2, PYTHIA, SMOLLM2, rewrite

import ember
from ember.formats import hub
from ember.text import tokenizer as tokenizer_module

NAMES = ["gpt2", "llama", "llama3", "qwen3", "llama2_linear", "gemma3", "gemma4"]
PIECES = [" the", "he", " ", "  ", "\n", "\r\n", "\t", "1234", "a", " in", "ine", "'ll", "'S", "."]
PIECES += ["é", "e\u0301", "日本語", "🙂", "عربي", "<think>", "</s>", "<|im_end|>", "<end_of_turn>"]


def texts(count=200):
    rng = random.Random(0)
    return ["", *("".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count))]


@pytest.mark.parametrize("name", NAMES)
def test_equals_the_tokenizer_that_the_file_was_made_from(tiny_file, name):
    model, (original, _) = ember.load(tiny_file(name)), tiny.make_tokenizer(name)
    for text in texts():
        assert model.tokenize(text) == original.encode(text).ids
        plain = model.tokenize(text, add_bos=False, special=False)
        assert model.detokenize(plain) == text
        assert not model.tokenizer.end_ids.intersection(plain)


@pytest.mark.real
@pytest.mark.parametrize("repo", [GPT2, SMOLLM2, PYTHIA])
def test_real_vocabularies(real_file, repo):
    ours = ember.Tokenizer.from_gguf(real_file(repo))
    original = tokenizers.Tokenizer.from_file(str(hub.download(repo, "tokenizer.json")))
    for text in texts():
        ids = ours.encode(text, add_bos=None, special=True)
        assert ids == original.encode(text).ids
        assert ours.decode(ids) == (unicodedata.normalize("NFC", text) if repo == PYTHIA else text)
    assert ours.end_ids == {GPT2: {50256}, SMOLLM2: {0, 2, 4}, PYTHIA: {0}}[repo]


@pytest.mark.parametrize(
    ("name", "keys", "adds"),
    [
        ("gpt2", {"add_bos_token": None}, False),
        ("qwen3", {"add_bos_token": None}, False),
        ("llama3", {"add_bos_token": None}, True),
        ("llama3", {"add_bos_token": False}, False),
        ("gemma3", {"add_bos_token": None}, True),
        ("gemma4", {"add_bos_token": False}, True),
    ],
)
def test_the_bos_rule(tiny_file, tmp_path, name, keys, adds):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    model = ember.load(rewrite(tiny_file(name), tmp_path / "m.gguf", keys))
    bos, plain = model.tokenizer.bos_id, model.tokenize("the", add_bos=False)
    assert model.tokenize("the") == [bos] * adds + plain
    assert model.tokenize("the", add_bos=True) == [bos, *plain]
    assert model.tokenize(model.detokenize([bos]) + "the", add_bos=True) == [bos, *plain]


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3", {"<|endoftext|>", "<|im_end|>"}),
        ("llama2_linear", {"</s>", "<end_of_turn>"}),
        ("gemma4", {"<eos>", "<end_of_turn>"}),
    ],
)
def test_the_end_set_holds_more_than_the_declared_token(tiny_file, name, ends):
    tokenizer = ember.Tokenizer.from_gguf(tiny_file(name))
    assert {tokenizer.decode([token]) for token in tokenizer.end_ids} == ends


def test_end_tokens_typed_as_normal(tiny_file, tmp_path):
    tokens = ember.load(tiny_file("gemma4"))._parts.file.metadata["tokenizer.ggml.tokens"]
    tokens[-2:] = ["</s>", "<turn|>"]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * len(tokens)}
    tokenizer = ember.Tokenizer.from_gguf(rewrite(tiny_file("gemma4"), tmp_path / "m.gguf", keys))
    assert tokenizer.end_ids & {305, 306} == {306}
    assert tokenizer.encode("<turn|>", special=True) == [306]


def test_a_file_with_only_a_vocabulary(tiny_file, tmp_path, model):
    path = rewrite(
        tiny_file(), tmp_path / "m.gguf", tensors=dict.fromkeys(model._parts.file.tensors)
    )
    assert ember.Tokenizer.from_gguf(path).encode("in the") == model.tokenize("in the")


def test_running_ids_builds_no_tokenizer(tiny_file, monkeypatch):
    monkeypatch.delattr(tokenizer_module, "read_vocabulary")
    assert ember.load(tiny_file()).run([1, 2]).logits.shape == (1, tiny.VOCAB_SIZE)


def test_an_unknown_pre_tokenizer_is_refused_unless_a_tokenizer_json_is_given(tiny_file, tmp_path):
    path = rewrite(tiny_file(), tmp_path / "m.gguf", {"tokenizer.ggml.pre": "falcon"})
    with pytest.raises(ember.EmberError, match="unknown pre-tokenizer 'falcon'"):
        ember.load(path).tokenize("a")
    other, _ = tiny.make_tokenizer("qwen3")
    other.add_tokens(["rain"])
    other.save(str(tmp_path / "tokenizer.json"))
    model = ember.load(path, tokenizer=tmp_path / "tokenizer.json")
    assert model.tokenize("é rain") == other.encode("é rain").ids
    assert model.detokenize(model.tokenize("é rain")) == "é rain"


def test_bad_tokenizer_files(tiny_file, tmp_path):
    path = tmp_path / "tokenizer.json"
    too_large = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 307}, [])).to_str()
    for content, cause in ((None, "No such file"), ("{}", "not a tok"), (too_large, "not fit")):
        if content:
            path.write_text(content)
        with pytest.raises(ember.EmberError, match=cause):
            ember.load(tiny_file(), tokenizer=path)


def test_broken_characters(model):
    assert model.detokenize(model.tokenize("a🙂")[:-1]) == "a\ufffd"
    with pytest.raises(ember.EmberError, match="not valid Unicode at character 1"):
        model.tokenize("a\udcff")


@pytest.mark.parametrize(
    "source", ["gpt2", "llama", "llama3", "qwen2", pytest.param(SMOLLM2, marks=pytest.mark.real)]
)
def test_a_models_first_text_is_encoded_as_later_ones_are(tiny_file, real_file, source):
    path = real_file(source) if "/" in source else tiny_file(source)
    whole, draw = ember.Tokenizer.from_gguf(path), random.Random(0)
    parts = [" the", "in", "e", " ", "\n", "123", "é", "🙂", "'s", "<|im_end|>", "<think>", "ing"]
    for _ in range(20):
        text, special = "".join(draw.choices(parts, k=draw.randrange(30))), draw.random() < 0.5
        first = ember.load(path).tokenizer
        assert first.encode(text, special=special) == whole.encode(text, special=special)
        assert first.byte_offsets(text) == whole.byte_offsets(text)
        assert first.encode("the other") == whole.encode("the other")
