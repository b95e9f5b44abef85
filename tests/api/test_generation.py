import numpy as np
import pytest
import tiny
from helpers import Probe, log_softmax

import ember
from ember import research
from ember.api import generation
from ember.backends.cpu.backend import NativeSession


def saying(ids):
    """An experiment that makes the model produce these tokens."""
    remaining = iter(ids)
    return Probe(["after_logits"], lambda _, logits: logits.put(next(remaining), 1e4))


def test_greedy_is_the_best_logit_at_each_step(model):
    done = model.complete("in the", 12, logprobs=3)
    logits = model.run(done.prompt_tokens + done.tokens[:-1], logits="all").logits[-12:]
    assert done.tokens == logits.argmax(axis=1).tolist()
    assert (done.text, done.stop_reason, done.seed) == (
        model.detokenize(done.tokens),
        "max_tokens",
        None,
    )
    assert (done.timings.prefill_tokens, done.timings.decode_tokens) == (
        len(done.prompt_tokens),
        11,
    )
    np.testing.assert_allclose(done.logprobs, log_softmax(logits).max(axis=1))
    for top, row in zip(done.top_logprobs, log_softmax(logits), strict=True):
        np.testing.assert_allclose(top, [(token, row[token]) for token in np.argsort(-row)[:3]])


def test_a_prompt_that_is_listed_again_is_a_new_draw(model, tmp_path):
    def chain(seed):
        return ember.SamplerChain(seed).temperature(9)

    batch = model.complete_batch(["a", "b", "a", "a"], 8, chain(1))
    assert [done.seed for done in batch[:2]] == [1, 1]
    for done in batch:
        assert done.tokens == model.complete(done.prompt_tokens, 8, chain(done.seed)).tokens
    again, other = (model.complete_batch(["a"] * 3, 8, chain(seed)) for seed in (1, 2))
    assert [done.text for done in again] == [batch[i].text for i in (0, 2, 3)]
    assert len({done.text for done in again + other}) == 6
    batch.save(tmp_path / "batch.json")
    assert research.replay(tmp_path / "batch.json")
    assert research.replay(tmp_path / "batch.json", sample=2, seed=0)


def test_other_rows_make_another_prompt(model):
    rows = [np.full(model.info.hidden_size, value, np.float32) for value in (1, 2, 1)]
    batch = model.complete_batch([["a", row] for row in rows], 1, ember.SamplerChain(1))
    assert [done.seed == 1 for done in batch] == [True, True, False]


def test_strengths_share_one_seed(model):
    nothing = research.ControlVector({0: np.zeros(model.info.hidden_size)})
    chain = ember.SamplerChain().temperature(9)
    swept = research.strength_sweep(model, "a", nothing, [0, 1, 2], 8, chain)
    assert len({(done.text, done.seed) for done in swept.values()}) == 1
    assert research.replay(swept)


def test_a_seed_repeats_and_a_drawn_seed_is_reported(model):
    first = model.complete("a", 16, ember.SamplerChain().temperature(2))
    chain = ember.SamplerChain(first.seed).temperature(2)
    assert [model.complete("a", 16, chain).tokens for _ in range(2)] == [first.tokens] * 2
    assert len({tuple(model.complete("a", 16, ember.SamplerChain(s)).tokens) for s in (1, 2)}) == 2


@pytest.mark.parametrize("name", ["llama", "gemma4", "llama2_linear"])
def test_a_stream_never_splits_a_character_or_drops_a_space(tiny_file, name):
    model = ember.load(tiny_file(name))
    prompt = model.tokenize("in")
    ids = model.tokenize("in the é🙂 日本")[len(prompt) :]
    stream = model.stream(prompt, len(ids), experiment=saying(ids))
    assert list(stream) == [" the", " ", "é", "🙂", " ", "日", "本"]
    assert stream.completion.text == " the é🙂 日本"


@pytest.mark.parametrize(
    ("said", "stop", "text", "reason"),
    [
        ("one<|im_end|>two", (), "one", "end_of_generation"),
        ("one END two", ["END"], "one ", "stop_string"),
        ("one EN", "END", "one EN", "max_tokens"),
        ("one EN<|endoftext|>", "END", "one EN", "end_of_generation"),
    ],
)
def test_how_generation_ends(model, said, stop, text, reason):
    ids = model.tokenize(said)
    done = model.complete("a", len(ids), stop=stop, experiment=saying(ids))
    assert (done.text, done.stop_reason) == (text, reason)
    assert not model.tokenizer.end_ids.intersection(done.tokens)


@pytest.mark.parametrize(("length", "generated"), [(697, 3), (699, 1), (700, 0)])
def test_a_full_context_ends_generation(model, length, generated):
    done = model.complete([5] * length, 9, experiment=saying([9] * 9))
    assert (len(done.tokens), done.stop_reason) == (generated, "context_full")


def test_zero_tokens(model):
    done = model.complete("a", 0)
    assert (done.text, done.tokens, done.timings.prefill_tokens) == ("", [], 0)


@pytest.mark.parametrize(
    "arguments",
    [{"max_tokens": -1}, {"sampler": 0.8}, {"stop": [""]}, {"stop": 5}, {"logprobs": -1}],
    ids=str,
)
def test_bad_arguments_fail_when_the_stream_is_made(model, arguments):
    with pytest.raises(ember.EmberError, match=next(iter(arguments))):
        model.stream("a", **arguments)


def test_stop_iteration_in_an_experiment_is_not_taken_for_the_end(model):
    with pytest.raises(RuntimeError, match="StopIteration"):
        model.complete("a", 3, experiment=saying([9]))


@pytest.mark.parametrize("name", ["gpt2", "gemma4"])
@pytest.mark.parametrize("together", [2, 64])
def test_each_prompt_of_a_batch_comes_out_as_it_would_alone(tiny_file, name, together, monkeypatch):
    monkeypatch.setattr(generation, "_TOGETHER", together)
    model, chain = ember.load(tiny_file(name)), ember.SamplerChain(4).penalties(9, 1.3).top_k(90)
    chain = chain.logit_bias(dict.fromkeys(model.tokenizer.end_ids, -1.0))
    prompts = ["a", "in the rain", [7] * 696, "a b", [9] * 700, "1234"]
    options = {"max_tokens": 25, "sampler": chain, "logprobs": 2}
    stop = model.complete("1234", **options).text[-1]
    batch = model.complete_batch(prompts, stop=iter([stop]), **options)
    assert len({done.stop_reason for done in batch}) > 1
    for prompt, done in zip(prompts, batch, strict=True):
        alone = model.complete(prompt, stop=stop, **options)
        for field in ("text", "tokens", "stop_reason", "top_logprobs"):
            assert getattr(done, field) == getattr(alone, field)


def test_a_batch_shares_its_passes(model):
    probe = Probe(["0:heads"])
    model.complete_batch([[1, 2], [3]], 2, experiment=probe)
    assert [(e.phase, e.sequences.tolist(), e.positions.tolist()) for e, _ in probe.seen] == [
        ("prefill", [0, 0, 1], [0, 1, 0]),
        ("decode", [0, 1], [2, 1]),
    ]


@pytest.mark.parametrize("site", ["0:value", "1:neurons", "after_logits"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_name_the_first_bad_site(model, site, bad):
    spoil = Probe([site], lambda event, values: values.__setitem__(event.positions == 3, bad))
    with pytest.raises(ember.EmberError, match=f"first bad site is {site}, in position 3"):
        model.complete([1, 2], 5, experiment=spoil)
    with pytest.raises(ember.EmberError, match=f"first bad site is {site}, in positions 0 to 4"):
        model.score([1, 2, 3, 4, 5, 6], spoil)


def test_the_loop_by_hand_equals_complete(model):
    chain, context = ember.SamplerChain(3).penalties(9, 1.5).top_p(0.9), model.context()
    done, sampler = model.complete([1, 2], 9, chain), chain.sampler()
    unread = [1, 2]
    for expected in done.tokens:
        unread = [sampler.choose(context.decode(unread)[0], context.tokens)]
        assert unread == [expected]
    assert len(done.tokens) == 9


@pytest.fixture
def rows_in_passes(monkeypatch):
    counts, begin = [], NativeSession.begin

    def counted(self, plan, request, rows):
        counts.append(len(rows.tokens))
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", counted)
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_speculation_changes_nothing(tiny_file, rows_in_passes, seed):
    model = ember.load(tiny_file("gemma4"), precision=["high", "fast"][seed % 2])
    # Two tokens, one of them likelier: the text repeats itself, but not for long.
    sampler = ember.SamplerChain(seed).logit_bias({270: 50, 271: 48}).penalties(8, 1, 0.1, 0)
    prompt = tiny.IDS * 9 if seed == 3 else tiny.IDS[:5]  # The first runs out of context.
    options = {"sampler": sampler if seed else None, "logprobs": 2, "max_tokens": 90 + seed}
    options["stop"] = model.detokenize([271] * 3) if seed > 8 else ()
    plain = model.complete(prompt, **options)
    n_plain, stream = len(rows_in_passes), model.stream(prompt, speculate=True, **options)
    assert "".join(stream) == plain.text
    for name in ("tokens", "top_logprobs", "stop_reason"):
        assert getattr(stream.completion, name) == getattr(plain, name)
    assert stream.completion.logprobs.tolist() == plain.logprobs.tolist()
    assert stream.completion.timings.decode_tokens == plain.timings.decode_tokens
    assert seed > 8 or len(rows_in_passes) - n_plain < n_plain


def test_speculation_is_off_when_anything_listens(model, rows_in_passes):
    repeat = ember.SamplerChain(0).logit_bias({5: 99})
    for listener in ({"experiment": Probe([])}, {"record": True}, {"trace": ember.Trace()}, {}):
        rows_in_passes.clear()
        model.complete([5], 30, repeat, speculate=True, **listener)
        assert (max(rows_in_passes) == 1) == bool(listener)
