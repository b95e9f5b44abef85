"""A reply's thought and answer, under each family's marks."""

import json

import pytest
from thinking import FAMILIES, saying, thinkers

import ember
from ember import SamplerChain, research
from ember.cli.flags import experiments as experiment_flags

# The user's mention of a mark opens nothing.
ASK = [{"role": "user", "content": "<think> or [THINK]?"}]
THOUGHT = "one\n\ntwo"
each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def models(tiny_file, tmp_path_factory):
    return thinkers(tiny_file, tmp_path_factory.mktemp("thinkers"))


def written(name, answer="yes"):
    return FAMILIES[name].reply.format(THOUGHT, answer)


def cut_short(name):
    return written(name).partition("\n\ntwo")[0]


def chat(model, reply, messages=ASK, **options):
    return model.chat(messages, 120, experiment=saying(model, reply), **options)


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@each_family
def test_every_call_splits_a_reply_alike(models, name, tmp_path):
    model, text = models[name], written(name)
    stream = model.stream(ASK, 120, experiment=saying(model, text))
    assert "".join(stream) == text
    batch = model.complete_batch([ASK], 120, experiment=saying(model, text))
    batch.save(tmp_path / "batch.json")
    by_ids = model.complete(model.tokenize_chat(ASK), 120, experiment=saying(model, text))
    loaded = research.load_result(tmp_path / "batch.json")
    for done in (chat(model, text), stream, stream.completion, by_ids, *batch, *loaded):
        assert (done.thought, done.answer) == (THOUGHT, "yes")


@each_family
def test_a_reply_that_ends_in_its_thought_has_no_answer(models, name):
    done = chat(models[name], cut_short(name))
    assert (done.thought, done.answer) == ("one", None)


def test_without_a_thought_the_answer_is_the_text(models, chat_model):
    off = {"enable_thinking": False}
    for done in (
        chat(chat_model, "<think>a</think> b"),
        chat(models["qwen3"], "Use <think> and </think>"),
        chat(models["qwen35"], "a</think>b", variables=off),
        chat(models["gemma4"], "a", variables=off),
        *(chat(model, " b", said("Hi", "a")) for model in models.values()),
    ):
        assert (done.thought, done.answer) == (None, done.text)
    done = chat(models["gpt-oss"], "<|channel|>final<|message|>a")
    assert (done.thought, done.answer) == (None, "a")


def test_a_mark_that_ordinary_tokens_spell_is_text(models):
    model = models["qwen35"]
    spelled = [token for part in ("a</", "think>b", "</think>c") for token in model.encode(part)]
    done = chat(model, spelled)
    assert (done.thought, done.answer) == ("a</think>b", "c")


def test_a_call_of_a_tool_is_no_answer(models):
    text = written("gpt-oss", "{}").replace("final", "commentary to=functions.f")
    done = chat(models["gpt-oss"], text)
    assert (done.thought, done.answer) == (THOUGHT, None)
    with pytest.raises(ember.EmberError, match="tool_calls"):
        models["gpt-oss"].tokenize_chat(said("Hi", done.text, "So?"))


def test_an_answer_of_inklings_has_none_of_its_messages_marks(models):
    model, header = models["inkling2"], "<|message_model|>"
    for reply, messages, answer in (
        (f"{header}<|content_text|>a<|end_message|>", ASK, "a"),
        ("b<|end_message|>", said("Hi", "a"), "b"),
        (header, ASK, None),
        (f"{header}a_tool", ASK, None),
    ):
        done = chat(model, reply, messages)
        assert (done.thought, done.answer) == (None, answer)
    done = chat(model, "yes", sampler=SamplerChain(0).regex("yes").temperature(0))
    assert done.text.startswith(header)
    field = {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    for begun in ([*said("Hi"), field], said("Hi", "<|content_thinking|>Hm")):
        text = model.detokenize(model.tokenize_chat(begun))
        assert text.endswith(f"<|end_message|>{header}<|content_thinking|>Hm")
    with pytest.raises(ember.EmberError, match="tool_calls"):
        model.tokenize_chat(said("Hi", f"{header}f<|content_invoke_tool_json|>{{}}", "So?"))


@each_family
def test_stop_strings_act_on_the_answer(models, name):
    done = chat(models[name], written(name, "a b\n\nc"), stop=["\n\n", "one"])
    assert (done.thought, done.answer, done.text) == (THOUGHT, "a b", written(name, "a b"))
    assert done.stop_reason == "stop_string"


@pytest.mark.parametrize("name", ["qwen3", "olmo"])
def test_a_stop_string_with_a_mark_ends_the_thought(models, name):
    done = chat(models[name], written(name), stop="</think>")
    assert (done.thought, done.answer, done.stop_reason) == (THOUGHT, None, "stop_string")


@each_family
def test_a_constraint_holds_the_answer(models, name):
    chain = SamplerChain(0).regex(" (yes|no)")
    done = chat(models[name], written(name, "maybe"), sampler=chain)
    assert (done.thought, done.valid) == (THOUGHT, True)
    assert done.answer in (" yes", " no")
    assert done.text == written(name, done.answer)
    with pytest.warns(UserWarning, match="cut it short"):
        done = chat(models[name], written(name), sampler=chain, stop=" ")
    assert (done.valid, done.answer) == (False, None)


def test_a_constraint_needs_no_thought(models):
    chain, off = SamplerChain(0).regex("yes"), {"enable_thinking": False}
    assert chat(models["qwen3"], "yes", sampler=chain).text == "yes"
    assert chat(models["qwen3"], "<think>", sampler=chain, variables=off).text == "yes"
    model = models["qwen3"]
    assert model.complete("a", 9, chain, experiment=saying(model, "<think>")).text == "yes"
    final = "<|channel|>final<|message|>yes"
    assert chat(models["gpt-oss"], final, sampler=chain).text == final


def test_a_constrained_reply_cannot_end_in_its_thought(models):
    model, chain = models["qwen35"], SamplerChain(0).regex("yes").temperature(0)
    with pytest.warns(UserWarning, match="cut it short"):
        done = model.chat(ASK, 5, chain, experiment=saying(model, "a"))
    assert (len(done.tokens), done.answer, done.valid) == (5, None, False)


def test_a_loop_of_ones_own_is_constrained_after_the_thought(models):
    model = models["qwen35"]
    ids, sampler = model.tokenize_chat(ASK), SamplerChain(0).regex("1").sampler(model.tokenizer)
    for wanted in model.encode("ab</think>2"):
        logits = model.run(ids).logits[-1]
        logits[wanted], logits[model.encode("1")] = 1000, 500
        ids.append(sampler.choose(logits, ids))
    assert model.detokenize(ids).endswith("<think>\nab</think>1") and sampler.finished


@each_family
def test_a_reply_in_the_history(models, name):
    model, family = models[name], FAMILIES[name]
    done, cut = chat(model, written(name)), chat(model, cut_short(name))

    def turn_two(reply):
        message = reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}
        return model.tokenize_chat([*said("Hi"), message, *said("So?")])

    if name == "ministral":  # Its template keeps a thought, and the others drop it.
        for reply, kept in ((done, done.text), (cut, "[THINK]one[/THINK]")):
            assert turn_two(reply.message) == model.encode(
                f"[INST]Hi[/INST]{kept}<|im_end|>[INST]So?[/INST]"
            )
    else:
        assert turn_two(done.text) == turn_two(done.message) == turn_two("yes")
        assert turn_two(cut.message) == turn_two("")
    assert turn_two(cut.answer) == turn_two("")
    assert family.user.replace("{{ m.content }}", "So?") in model.detokenize(turn_two(done.text))


@each_family
def test_a_begun_reply_goes_on_where_it_stopped(models, name):
    model, start = models[name], models[name].tokenize_chat(said("Hi"))
    assert model.tokenize_chat(said("Hi", "")) == start
    for begun, expected in ((cut_short(name), ("two", "yes")), (written(name, "y"), (None, "es"))):
        first = chat(model, begun, said("Hi"))
        done = chat(model, written(name).removeprefix(begun), [*said("Hi"), first.message])
        assert type(first.text) is str
        assert done.prompt_tokens == start + first.tokens
        assert (done.thought, done.answer) == expected


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("qwen35", "\n</think>\n\n"),
        ("qwen3", "<think>\n\n</think>\n\n"),
        ("gemma4", "<|channel>thought\n<channel|>"),
        ("gpt-oss", "<|channel|>final<|message|>"),
        ("inkling", "<|content_text|>"),
        ("inkling2", "<|message_model|><|content_text|>"),
        ("ministral", ""),
    ],
)
def test_an_answer_is_scored_after_an_empty_thought(models, name, way):
    model, asked = models[name], said("1")
    start = model.detokenize(model.tokenize_chat(asked))
    score = model.score(asked, continuation="4")
    assert (model.detokenize(score.tokens), score.n_scored) == (f"{start}{way}4", 1)
    assert research.log_probability("4")(model, asked) == score.total
    whole = model.score(asked, continuation=written(name))
    assert model.detokenize(whole.tokens) == start + written(name)
    metric = research.logit_difference("4", "5")
    assert research.replay(research.patch_sweep(model, asked, said("2"), metric=metric), model).ok


@pytest.mark.parametrize("name", ["qwen3", "qwen35"])
def test_an_answer_has_the_ids_of_a_begun_reply(models, name):
    begun = [*said("1"), {"role": "assistant", "content": "4"}]
    model = models[name]
    assert model.score(said("1"), continuation="4").tokens == model.encode(begun)


def test_a_begun_thought_may_be_typed_with_its_mark_or_in_a_field(models):
    field = {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    for model in (models["qwen3"], models["qwen35"]):
        expected = model.encode(
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\nHm"
        )
        assert model.tokenize_chat(said("Hi", "<think>\nHm")) == expected
        assert model.tokenize_chat([*said("Hi"), field]) == expected


@pytest.mark.parametrize("name", ["qwen35", "ministral", "gpt-oss"])
def test_the_command_line(models, name, cli, monkeypatch):
    model = models[name]
    ids = [*model.encode(written(name)), min(model.tokenizer.end_ids)]
    monkeypatch.setattr(experiment_flags, "experiment_of", lambda *_: saying(model, ids * 2))
    monkeypatch.setattr(experiment_flags, "announce", lambda _: None)
    monkeypatch.setattr(experiment_flags, "report", lambda _: None)
    flags = "-m", model.path, "-t", 0
    code, out, err = cli(*flags, "--chat", "-p", "Hi", "--regex", "yes|no", prefix=())
    assert (code, out) == (0, "yes\n") and f"thought: {THOUGHT}\n" in err

    out = cli(*flags, "-i", "--json", prefix=(), stdin=b"Hi\nSo?\n")[1]
    first, second = map(json.loads, out.splitlines())
    assert (second["thought"], second["answer"]) == (THOUGHT, "yes")
    assert second["prompt_tokens"] == model.tokenize_chat(said("Hi", first["text"], "So?"))
