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


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampling_and_detokenizing(benchmark, pytestconfig, report, sampler):
    """Random weights give flat logits, the worst case for top-p. Gemma's file lends its tokens."""
    model = ember.load(model_file("Qwen3-0.6B", "Q8_0"), threads=pytestconfig.getoption("threads"))
    tokenizer, shares = ember.load(model_file("Gemma-4-E2B", "Q8_0")).tokenizer, []

    def generate():
        context = model.context()
        text = Continuation([5], Settings(99, SAMPLERS[sampler], ["END"], None), tokenizer, context)
        for _ in range(32):
            started = time.perf_counter()
            [logits] = context.decode(text.history[-1:])
            decoded = time.perf_counter()
            logits.max()  # As the loop checks them.
            text.advance(logits)
            shares.append((time.perf_counter() - decoded) / (decoded - started))

    benchmark.pedantic(generate, rounds=pytestconfig.getoption("rounds"))
    report(f"Q8_0   Qwen3-0.6B    {sampler} and detokenizing add {median(shares):.1%} to a step")


@pytest.mark.parametrize("shape", SHAPES)
def test_eight_sequences_together(benchmark, pytestconfig, report, shape):
    model = ember.load(model_file(shape, "Q8_0"), threads=pytestconfig.getoption("threads"))
    gains = []

    def seconds_a_step(n_prompts):
        chain = CHAIN.logit_bias(dict.fromkeys(model.tokenizer.end_ids, float("-inf"))).top_k(1)
        started = time.perf_counter()
        model.complete_batch([[300 + i] for i in range(n_prompts)], 16, chain)
        return time.perf_counter() - started

    benchmark.pedantic(
        lambda: gains.append(8 * seconds_a_step(1) / seconds_a_step(8)),
        rounds=pytestconfig.getoption("rounds"),
    )
    report(f"Q8_0   {shape:14}8 sequences give {median(gains):.1f}x the tokens a second of one")
