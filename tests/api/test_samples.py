"""complete_batch with samples."""

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits

import ember
from ember import EmberError, SamplerChain, research
from ember.api import generation
from ember.backends.cpu.backend import NativeSession
from ember.experiments import Edits, Noise, PerPrompt, Scale

SITE = "0:after_mlp"
LONG = np.random.RandomState(2).randint(0, tiny.VOCAB_SIZE, 150).tolist()


def chain(seed=3):
    return SamplerChain(seed).temperature(1.5).top_p(0.95)


@pytest.fixture
def few_together(monkeypatch):
    monkeypatch.setattr(generation, "_TOGETHER", 4)


@pytest.mark.usefixtures("few_together")
@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen35"])
@pytest.mark.parametrize("seed", range(3))
def test_each_seed_gives_its_sample_alone(tiny_file, family, seed):
    model, draw = ember.load(tiny_file(family)), np.random.RandomState(seed)
    prompts = [LONG[:n] + [7] * draw.randint(2) for n in draw.choice([1, 30, 64, 65, 140], 4)]
    samples, options = (1, 3, 11)[seed], {"stop": "e", "logprobs": 0}
    done = model.complete_batch(prompts, 5, chain().top_k(2), samples=samples, **options)
    assert [x.prompt_tokens for x in done] == [ids for ids in prompts for _ in range(samples)]
    for each in done:
        alone = model.complete(each.prompt_tokens, 5, chain(each.seed).top_k(2), **options)
        assert each.tokens == alone.tokens
        np.testing.assert_array_equal(each.logprobs, alone.logprobs)


def test_samples_go_on_when_the_one_that_held_their_cache_ends(model):
    ending = min(model.tokenizer.end_ids)

    def coin(seed):
        return SamplerChain(seed).logit_bias({ending: 50, 9: 51}).top_k(2).temperature(9)

    done = model.complete_batch([LONG[:9]], 6, coin(0), logprobs=0, samples=16)
    assert len({len(x.tokens) for x in done}) > 3
    for each in done:
        alone = model.complete(LONG[:9], 6, coin(each.seed), logprobs=0)
        np.testing.assert_array_equal(each.logprobs, alone.logprobs)


def test_samples_differ_and_follow_from_one_seed(model):
    first, again, other = (
        [tuple(x.tokens) for x in model.complete_batch([LONG[:5]], 8, chain(seed), samples=6)]
        for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first, *other}) == 12


def test_no_two_samples_share_their_draws_and_company_changes_none(model):
    prompts = [LONG[:5], LONG[:6], LONG[:5]]
    seeds = [x.seed for x in model.complete_batch(prompts, 1, chain(3), samples=4)]
    assert len({3, *seeds}) == 13
    assert [x.seed for x in model.complete_batch(prompts[1:2], 1, chain(3), samples=4)] == seeds[
        4:8
    ]


@pytest.mark.usefixtures("few_together")
def test_each_token_is_read_once_and_few_caches_are_held(model, monkeypatch):
    read, held, begin = [], [], NativeSession.begin

    def counting(self, plan, request, rows):
        read.append(len(rows.tokens))
        held.append(len(self.caches._sequences))
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", counting)
    done = model.complete_batch([LONG[:50], LONG[:100], LONG], 1, chain(), samples=21)
    assert sum(read) == sum(x.timings.prefill_tokens for x in done) == len(LONG)
    assert max(held) <= 9
    read.clear()
    done = model.complete_batch([LONG[:50]], 4, SamplerChain(1).top_k(2), samples=8)
    starts = {tuple(x.tokens[:n]) for x in done for n in range(1, min(len(x.tokens), 3) + 1)}
    assert sum(read) == 50 + len(starts) < 50 + 8 * 3


@pytest.mark.usefixtures("few_together")
def test_edits_are_by_prompt_and_captures_by_sample(model, tmp_path):
    prompts, factors = [LONG[:20], LONG[:30]], [0.5, 2]
    edits = Edits([Scale(SITE, PerPrompt(factors)), Noise("1:heads", 0.1)])
    done = model.complete_batch(prompts, 3, chain(), experiment=edits, capture=[SITE], samples=5)
    firings = np.zeros(2, int)
    for number, each in enumerate(done):
        own = Edits([Scale(SITE, factors[number // 5]), Noise("1:heads", 0.1)])
        alone = model.complete(
            prompts[number // 5], 3, chain(each.seed), (), None, own, capture=[SITE]
        )
        assert each.tokens == alone.tokens
        assert_same_bits(each[SITE], alone[SITE])
        firings += own.firings
    assert edits.firings == firings.tolist()
    assert [x.timings.prefill_tokens for x in done] == [20, 0, 0, 0, 0, 30, 0, 0, 0, 0]
    done.save(tmp_path / "samples.json")
    assert research.replay(tmp_path / "samples.json").ok
    assert research.replay(tmp_path / "samples.json", sample=3).ok


def test_a_hook_sees_every_sample_whole(model):
    seen = []
    watch = ember.hook(SITE, lambda e, _: seen.extend(e.sequences.tolist()), observation_only=True)
    model.complete_batch([LONG[:4]], 1, chain(), experiment=watch, samples=3)
    assert sorted(seen) == [0] * 4 + [1] * 4 + [2] * 4


def test_greedy_resampling_of_a_greedy_reply_finds_no_important_sentence(model):
    prompt = LONG[:20]
    reply = prompt + model.complete(prompt, 12).tokens
    cuts = range(len(prompt), len(reply), 3)
    done = model.complete_batch([reply[:cut] for cut in cuts], 12, samples=2)
    assert len(done) == 8
    assert all((x.prompt_tokens + x.tokens)[: len(reply)] == reply for x in done)


def test_refusals(model):
    with pytest.raises(EmberError, match="samples must be at least 1"):
        model.complete_batch(["a"], samples=0)
    with pytest.raises(EmberError, match="completions"):
        model.complete_batch(["a"], samples=10**12)
    with pytest.raises(EmberError, match="is for 4 prompts, but 2"):
        model.complete_batch(["a", "b"], experiment=Scale(SITE, PerPrompt([1] * 4)), samples=2)
