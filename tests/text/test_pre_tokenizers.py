"""The ways of cutting text that OLMo, Phi, Mistral and Qwen3.5 have, against `tokenizers`."""

import random

import gguf
import pytest
import tiny
from helpers import rewrite
from tokenizers import AddedToken, Regex, pre_tokenizers

import ember
from ember.cli.main import main
from ember.formats.encoders import build_encoder
from ember.text.tokenizer import by_rules, vocabulary_of

# As the published tokenizer.json files spell them.
GPT_4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = GPT_4O.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
PIECES = [" the", "The", "ÉTÉ", "he", " ", "  ", "\n", "1234", "'ll", "./", "e\u0301", "日本", "🙂"]


def texts(pieces):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 10))) for _ in range(100)]


def converted(name, tokenizer, folder):
    tokenizer.save(str(tiny.write_checkpoint(name, folder) / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    assert main(["convert", str(folder), "--output", str(folder / "m.gguf")]) == 0
    return folder / "m.gguf"


@pytest.mark.parametrize(
    ("pre", "pattern", "behavior"),
    [
        ("dbrx", GPT_4, "removed"),
        ("gpt-4o", GPT_4O, "removed"),
        ("inkling2", GPT_4O, "isolated"),
        ("tekken", TEKKEN, "isolated"),
        ("qwen35", tiny.QWEN_35_SPLIT, "isolated"),
    ],
    ids=["dbrx", "gpt-4o", "inkling2", "tekken", "qwen35"],
)
def test_byte_level_patterns(tmp_path, pre, pattern, behavior):
    original, _ = tiny.make_tokenizer("olmo2")
    original.model.ignore_merges = pre in ("inkling2", "tekken")
    original.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    name = "inkling" if pre == "inkling2" else "olmo2"
    fields = gguf.GGUFReader(path := converted(name, original, tmp_path)).fields
    assert fields["tokenizer.ggml.pre"].contents() == pre
    assert "tokenizer.huggingface.json" not in fields
    ours = ember.Tokenizer.from_gguf(path)
    cut = build_encoder(vocabulary_of(ours), "olmo2").pre_tokenizer.pre_tokenize_str
    for text in texts(PIECES):
        assert cut(text) == original.pre_tokenizer.pre_tokenize_str(text)
        assert ours.encode(text) == original.encode(text).ids


def test_phi_3s_marks_swallow_the_space_after_them(tmp_path):
    original, _ = tiny.make_tokenizer("llama2_linear")
    marks = ["</s>", "<end_of_turn>", "<|im_start|>", "<|endoftext|>"]
    original.add_special_tokens(
        [AddedToken(mark, rstrip=mark != "<|endoftext|>", special=True) for mark in marks]
    )
    template = "{{ messages[0].content }}<end_of_turn>\n a"
    # llama.cpp's files carry no tokenizer.json that would say so.
    keys = {"tokenizer.huggingface.json": None, "tokenizer.chat_template": template}
    model = ember.load(rewrite(converted("phi3", original, tmp_path), tmp_path / "bare.gguf", keys))
    for text in texts([*PIECES, *marks, "<s>"]):
        assert model.tokenize(text, add_bos=False) == original.encode(text).ids[1:]
    chat = model.tokenize_chat([{"role": "user", "content": "the"}])
    assert chat[-3:] == original.encode("the<end_of_turn>a").ids[1:]


def test_smollm3_takes_a_word_whole_where_no_merge_leads_to_it(tiny_file, tmp_path):
    """Its tokenizer.json has ignore_merges and no BOS, and llama.cpp's converter says smaug-bpe."""
    merges = gguf.GGUFReader(tiny_file("llama3")).fields["tokenizer.ggml.merges"].contents()
    keys = {"pre": "smaug-bpe", "merges": merges[-1:], "add_bos_token": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    model = ember.load(rewrite(tiny_file("llama3"), tmp_path / "m.gguf", keys))
    assert model.tokenize(" the") == [tiny.make_tokenizer("llama3")[0].token_to_id("Ġthe")]
    assert model.describe()["tokenizer"]["rules_version"] == 4
    assert len(by_rules(model.tokenizer, 3).encode(" the")) == 4
