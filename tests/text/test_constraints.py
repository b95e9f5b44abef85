"""Output held to a JSON schema or a regular expression, judged by jsonschema and re."""

import json
import pickle
import re
import sys

import jsonschema
import numpy as np
import pytest
from helpers import SMOLLM2, rewrite

import ember
from ember import EmberError, SamplerChain
from ember.records.documents import with_checksum
from ember.research import replay

PERSON = {
    "type": "object",
    "properties": {  # Not in alphabetical order, which is a saved manifest's.
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "mood": {"enum": ["calme é", "🙂", None]},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    {"type": "integer", "minimum": -50, "exclusiveMaximum": 700, "multipleOf": 7},
    {"anyOf": [{"$ref": "#/$defs/id"}, {"const": 1.5}], "$defs": {"id": {"enum": ["a/b", [1]]}}},
    {"type": "string", "pattern": r"^\w\d-[é ]{2}$"},
]
PATTERNS = [r"\d{3}-\w{1,4}", " (the|then|in) ?", "[é-ü🙂]{2}\n/", r"(?s).{3}", r"<think>|<eos>"]
LONG = "(the rain in the inn ){8}"


@pytest.fixture(scope="module", params=["llama", "llama2_linear", "gemma4"])
def each(request, tiny_file):
    """A byte-level vocabulary, and SentencePiece's with and without its first space."""
    return ember.load(tiny_file(request.param, "f32"))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_random_model_writes_json_that_fits(each, schema):
    texts = set()
    for seed in range(4):
        done = each.complete("the", 200, SamplerChain(seed).json_schema(schema))
        jsonschema.validate(json.loads(done.text), schema)
        assert (done.valid, done.stop_reason) == (True, "end_of_generation")
        texts.add(done.text)
    assert len(texts) > 1


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_random_model_writes_text_that_matches(each, pattern):
    for seed in range(4):
        # A prompt of BOS alone is where SentencePiece drops a first space.
        prompt = "the" if seed % 2 else [each.tokenizer.bos_id]
        done = each.complete(prompt, 50, SamplerChain(seed).regex(pattern))
        assert re.fullmatch(pattern, done.text, re.ASCII)
        assert done.valid
        assert not each.tokenizer.end_ids & set(done.tokens)


def allowed_after(before, chain, model):
    """Each token that is chosen is ruled out, until none is left."""
    logits, found = np.zeros(model.info.vocab_size), set()
    while True:
        sampler = chain.sampler(model.tokenizer)
        for token in before:
            sampler.choose(np.where(np.arange(len(logits)) == token, 0, -np.inf))
        try:
            found.add(token := sampler.choose(logits))
        except EmberError:
            return found
        logits[token] = -np.inf


def test_exactly_the_tokens_that_can_lead_to_a_match_are_allowed(each):
    words = [" the", " then é", " in", " theé"]
    chain = SamplerChain(0).regex("|".join(words))
    pieces = each.tokenizer.token_bytes(range(each.info.vocab_size))
    for before in ([], [pieces.index(b" t")], [pieces.index(b" the")]):
        text, allowed = b"".join(pieces[i] for i in before), allowed_after(before, chain, each)
        expected = {
            i
            for i, piece in enumerate(pieces)
            if piece and any(word.encode().startswith(text + piece) for word in words)
        }
        assert allowed == expected | (each.tokenizer.end_ids if text == b" the" else set())


def test_a_constraint_acts_first_wherever_it_is_written(model):
    logits = model.run("the").logits.reshape(-1)
    best = max("0123456789", key=lambda digit: logits[model.tokenize(digit)[-1]])
    assert model.complete("the", 1).text != best
    for chain in (SamplerChain().top_k(1).regex(r"\d"), SamplerChain().regex(r"\d").top_k(1)):
        assert model.complete("the", 5, chain).text == best


def test_every_way_to_generate_gives_the_same(chat_model):
    model, chain = chat_model, SamplerChain(3).temperature(0.7).json_schema(PERSON)
    messages = [{"role": "user", "content": "he"}]
    ids = model.tokenize_chat(messages)
    alone = model.complete(ids, 200, chain)
    assert model.chat(messages, 200, chain).tokens == alone.tokens
    assert "".join(model.stream(ids, 200, pickle.loads(pickle.dumps(chain)))) == alone.text
    batch = model.complete_batch(["in the", ids, ids], 200, chain)
    assert batch[0].tokens == model.complete("in the", 200, chain).tokens != alone.tokens
    assert batch[1].tokens == alone.tokens

    sampler, chosen = chain.sampler(model.tokenizer), []
    while not sampler.finished:
        chosen.append(sampler.choose(model.run(ids + chosen).logits.reshape(-1)))
    assert chosen == alone.tokens


def test_speculation_changes_nothing_but_the_passes(model):
    chain = SamplerChain(1).regex(LONG).temperature(0)
    plain, quick = (model.complete("a", 300, chain, speculate=on) for on in (False, True))
    assert re.fullmatch(LONG, quick.text)
    assert quick.tokens == plain.tokens
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        append = ember.runtime.sequences.Sequences.append
        patch.setattr(
            ember.runtime.sequences.Sequences, "append", lambda *a: calls.append(1) or append(*a)
        )
        model.complete("a", 300, chain, speculate=True)
    assert len(calls) < len(plain.tokens)


@pytest.mark.parametrize(
    ("reason", "prompt", "options"),
    [
        ("max_tokens", [5], {"max_tokens": 4}),
        ("max_tokens", [5], {"max_tokens": 0}),
        ("stop_string", [5], {"max_tokens": 99, "stop": "rain"}),
        ("context_full", [5] * 697, {"max_tokens": 99}),
    ],
)
def test_output_that_is_cut_short_says_so(model, reason, prompt, options):
    with pytest.warns(UserWarning, match=f"not valid: {reason} cut it short"):
        done = model.complete(prompt, sampler=SamplerChain(0).regex(LONG), **options)
    assert (done.valid, done.stop_reason) == (False, reason)


def test_a_number_that_is_cut_short_is_not_valid_though_it_parses(model):
    never_ends = SamplerChain(0).logit_bias(dict.fromkeys(model.tokenizer.end_ids, -np.inf))
    with pytest.warns(UserWarning, match="cut it short"):
        done = model.complete("a", 3, never_ends.json_schema({"type": "integer", "minimum": 1}))
    assert json.loads(done.text) > 99
    assert done.valid is False


def test_output_that_is_finished_by_its_last_allowed_token_is_valid(model):
    done = model.complete("a", 3, SamplerChain(0).regex("xyz"), stop="q")
    assert (done.text, done.valid, done.stop_reason) == ("xyz", True, "end_of_generation")
    assert model.complete("a", 3, SamplerChain(0).regex("")).valid
    assert model.complete("a", 3, SamplerChain(0)).valid is None


def test_what_a_grammar_cannot_see_is_caught_afterwards(model):
    schema = {"type": "object", "patternProperties": {"^a$": {"const": 1}}}
    schema |= {"additionalProperties": False, "minProperties": 2, "maxProperties": 2}
    with pytest.warns(UserWarning, match="does not fit the JSON schema"):
        done = model.complete("a", 99, SamplerChain(0).json_schema(schema))
    assert (done.text.replace(" ", ""), done.valid) == ('{"a":1,"a":1}', False)


def test_a_saved_manifest_replays(model, tmp_path):
    path = tmp_path / "run.json"
    done = model.complete("a", 200, SamplerChain().top_k(9).json_schema(PERSON), record=True)
    done.manifest.save(path)
    assert replay(path).steps_checked == len(done.tokens)
    assert replay(path).ok

    other = ember.Manifest.load(path)
    other.data["execution"]["llguidance_version"] = "0.1"
    assert replay(ember.Manifest(with_checksum(other.data))).ok
    other.data["execution"]["sampler"][0]["schema"] = '{"type": "boolean"}'
    causes = replay(ember.Manifest(with_checksum(other.data))).causes
    assert "llguidance_version is '0.1'" in causes[-1]

    with pytest.warns(UserWarning, match="cut it short"):
        short = model.complete("a", 3, SamplerChain().regex(LONG), record=True)
    assert replay(short.manifest).ok


@pytest.mark.parametrize(
    ("step", "given", "cause"),
    [
        ("json_schema", "schema.json", "must be a dict or JSON text"),
        ("json_schema", dict, "must be a dict or JSON text"),
        ("json_schema", {"maximum": float("nan")}, "must be a dict or JSON text"),
        ("json_schema", [PERSON], "must be an object"),
        ("json_schema", {"properties": {"a": {"type": "str"}}}, "wrong at properties.a.type"),
        ("json_schema", {"$schema": 1}, r"wrong at .*\$schema"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "Unimplemented.*uniqueItems"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ("json_schema", False, "Unsatisfiable"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Write anyOf"),
        ("json_schema", {"$ref": "#/$defs/gone"}, "does not exist"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "x-guidance"),
        ("json_schema", {"type": "object", "requried": ["a"]}, "'requried', which is no keyword"),
        ("json_schema", {"properties": {"a": {"maxlength": 3}}}, "'maxlength', which is no"),
        ("json_schema", {"$defs": {"a": {"$reff": "#"}}}, r"'\$reff', which is no"),
        ("json_schema", {"id": {"type": "integer"}}, 'Fields go in "properties"'),
        ("json_schema", {"type": "string", "nullable": True}, 'Put "null" among the types'),
        ("json_schema", {"type": "array", "maxLength": 3}, "is for the type 'string'"),
        ("json_schema", {"type": ["string", "null"], "maximum": 3}, "is for the type 'number'"),
        ("regex", "(a", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", "a\\", "lone backslash"),
        ("regex", "\ud800", "not valid Unicode"),
        ("regex", re.compile("a"), "must be text"),
    ],
)
def test_a_bad_constraint_is_refused_before_there_is_a_model(step, given, cause):
    with pytest.raises(EmberError, match=cause) as caught:
        getattr(SamplerChain(), step)(given)
    assert "\n" not in str(caught.value)


def test_notes_in_a_schema_are_ordinary(model):
    notes = {"title": "A", "$comment": "b", "x-order": 1, "example": True, "nullable": False}
    done = model.complete("a", 9, SamplerChain(0).json_schema({"type": "boolean", **notes}))
    assert done.answer in ("true", "false")


def test_properties_without_a_type_make_an_object(model):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    done = model.complete_batch(["a"] * 8, 20, SamplerChain().json_schema(schema).temperature(9))
    assert [json.loads(each.answer) for each in done] == [{"a": 1}] * 8


def test_what_cannot_be_followed_is_an_error(model, tiny_file, tmp_path, monkeypatch):
    [b] = model.tokenize("b", add_bos=False)
    suppressing = rewrite(tiny_file(), tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [b]})
    with pytest.raises(EmberError, match="after 'a': every token that it allows is ruled out"):
        ember.load(suppressing).complete("a", 9, SamplerChain().regex("ab"))
    with pytest.raises(EmberError, match="from its start: it allows nothing"):
        model.stream("a", 9, SamplerChain().regex(r"[^\s\S]"))
    with pytest.raises(EmberError, match="takes one"):
        SamplerChain().regex("a").json_schema(True)
    with pytest.raises(EmberError, match=r"sampler\(model.tokenizer\)"):
        SamplerChain().regex("a").sampler().choose([0.0, 1.0])
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(EmberError, match="`constraints` extra"):
        SamplerChain().regex("a")


@pytest.mark.real
def test_a_real_model_fills_in_a_schema(real_file):
    model = ember.load(real_file(SMOLLM2))
    ask = [{"role": "user", "content": "Anna is 31 years old. Give her name and age as JSON."}]
    done = model.chat(ask, sampler=SamplerChain().json_schema(PERSON).temperature(0))
    assert json.loads(done.text).items() >= {"name": "Anna", "age": 31}.items()


def test_a_schema_from_another_tool_may_keep_its_notes_and_its_definitions(model):
    def openapi(inner):
        return {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": inner}}}

    one = {"type": "integer", "enum": [7], "enumDescriptions": ["x"], "additionalProperties": False}
    chain = ember.SamplerChain(0).json_schema(openapi(one) | {"version": "1"})
    assert model.complete("a", 5, chain).text == "7"
    for wrong in (openapi({"enmu": [7]}), {"version": {"type": "string"}}):
        with pytest.raises(ember.EmberError, match="no keyword"):
            ember.SamplerChain().json_schema(wrong)
