"""What the loop around the forward pass costs, and what decoding together gains."""

import time
from statistics import median

import pytest
from shapes import SHAPES, model_file

import ember
from ember.text.generation_state import GenerationSettings, GenerationState

CHAIN = ember.SamplerChain(1)
SAMPLERS = {
    "greedy": None,
    "temperature": CHAIN.temperature(0.8),
    "full chain": CHAIN.penalties(64, 1.1).top_k(40).top_p(0.95).min_p(0.05).temperature(0.8),
    "top-p alone": CHAIN.temperature(0.8).top_p(0.95),
}


@pytest.mark.parametrize("spread", [1, 4], ids=["flat", "peaked"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampling_and_detokenizing(benchmark, pytestconfig, report, sampler, spread):
    """Random weights give flat logits, where top-p keeps most of the vocabulary. At four times
    the spread it keeps few tokens, as with real weights. Gemma's file lends tokens."""
    model = ember.load(model_file("Qwen3-0.6B", "Q8_0"), threads=pytestconfig.getoption("threads"))
    tokenizer, shares = ember.load(model_file("Gemma-4-E2B", "Q8_0")).tokenizer, []

    def generate():
        context, settings = (
            model.context(),
            GenerationSettings(99, SAMPLERS[sampler], ["END"], None),
        )
        text = GenerationState([5], settings, tokenizer, model.info.vocab_size, context.n_ctx)
        for _ in range(32):
            started = time.perf_counter()
            [logits] = context.decode(text.history[-1:]) * spread
            decoded = time.perf_counter()
            logits.max()  # As the loop checks them.
            text.advance(logits)
            shares.append((time.perf_counter() - decoded) / (decoded - started))

    benchmark.pedantic(generate, rounds=pytestconfig.getoption("rounds"))
    report(f"Q8_0   Qwen3-0.6B    {sampler}, spread {spread}: {median(shares):.1%} of a step")


@pytest.mark.parametrize("shape", SHAPES)
def test_eight_sequences_together(benchmark, pytestconfig, report, shape):
    model = ember.load(model_file(shape, "Q8_0"), threads=pytestconfig.getoption("threads"))
    gains = []

    def tokens_a_second(n_prompts):
        started = time.perf_counter()
        results = model.complete_batch([[300 + i] for i in range(n_prompts)], 24)
        return sum(len(done.tokens) for done in results) / (time.perf_counter() - started)

    tokens_a_second(1)
    benchmark.pedantic(
        lambda: gains.append(tokens_a_second(8) / tokens_a_second(1)),
        rounds=pytestconfig.getoption("rounds"),
    )
    report(f"Q8_0   {shape:14}8 sequences give {median(gains):.1f}x the tokens a second of one")


PASSAGE = (
    "The committee met on Tuesday to review the budget for the coming year. After a long debate, "
    "its members agreed to repair the old bridge, to hire two more teachers, and to keep the "
    "library open on Sundays. The treasurer warned that the reserves were low, and asked for a "
    "report on the cost of heating the town hall before the winter."
)
CODE = "".join(
    f"def get_{name}(record):\n    value = record.get('{name}')\n    if value is None:\n"
    f"        raise ValueError('missing {name}')\n    return value\n\n\n"
    for name in ("name", "age")
)
TEXTS = {
    "copying a passage": f"Text: {PASSAGE}\nThe same text again: {PASSAGE[:25]}",
    "repetitive code": CODE + "def get_",
    "a story": "Once upon a time, in a village by the sea,",
    "an explanation": "The main causes of the French Revolution were",
}


@pytest.mark.parametrize("text", TEXTS)
def test_speculation(pytestconfig, report, text):
    """On real weights. The first two are greedy, and the others sampled."""
    threads = pytestconfig.getoption("threads")
    model = ember.load("HuggingFaceTB/SmolLM2-135M-Instruct", threads, type="q8_0")
    n_tokens, gains = (60 if text == "copying a passage" else 128), []
    for seed in range(4 * pytestconfig.getoption("rounds")):
        sampler = (
            None if text in list(TEXTS)[:2] else ember.SamplerChain(seed).top_k(40).temperature(0.8)
        )
        done = {
            speculate: model.complete(TEXTS[text], n_tokens, sampler, speculate=speculate)
            for speculate in (False, True)[:: (-1) ** seed]
        }
        assert done[True].tokens == done[False].tokens
        gains.append(done[False].timings.decode_seconds / done[True].timings.decode_seconds)
    report(f"Q8_0   SmolLM2-135M  speculation, {text}: {median(gains):.2f}x the decode rate")
