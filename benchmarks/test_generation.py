"""What the loop around the forward pass costs, and what decoding together gains."""

import time
from statistics import median

import pytest
from shapes import SHAPES, model_file

import ember
from ember.generation import Continuation, Settings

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
        context = model.context()
        text = Continuation([5], Settings(99, SAMPLERS[sampler], ["END"], None), tokenizer, context)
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
