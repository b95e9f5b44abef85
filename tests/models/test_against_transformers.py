"""Every family and site against values frozen from transformers by frozen/regenerate.py."""

import json

import gguf
import numpy as np
import pytest
import tiny
from helpers import GPT2, LEVELS, PYTHIA, SMOLLM2, assert_same_bits, load_at, mean_kl

import ember
from ember.formats.gguf_reader import open_gguf

REAL = [
    pytest.param("real_gpt2", GPT2, id="gpt2"),
    pytest.param("real_smollm2", SMOLLM2, id="smol"),
    pytest.param("real_pythia", PYTHIA, id="pythia"),
]


def worst_errors(run, frozen):
    """For each site: the errors of the frozen samples, and those samples, less unseen keys'."""
    sites = [site.decode() for site in frozen["sites"]]
    assert sorted(run.captures) == sorted(sites)
    for site, shape, expected in zip(sites, frozen["shapes"], frozen["samples"], strict=True):
        assert str(run[site].shape) == shape.decode()
        assert run[site].dtype == np.float32
        actual, seen = tiny.sample(site, run[site], len(expected) - 2), expected != -np.inf
        assert (actual[~seen] == -np.inf).all(), site
        yield site, np.abs(actual[seen] - expected[seen]), expected[seen]


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", tiny.ALL_CONFIGS)
def test_tiny_models_at_f32(tiny_file, name, backend):
    model = ember.load(tiny_file(name, "f32"), backend=backend, **tiny.load_options(name))
    frozen = tiny.frozen(name)
    run = model.run(tiny.IDS, capture=model.sites, logits="all")
    for site, errors, _ in worst_errors(run, frozen):
        assert errors.max() < 1e-4, site
    np.testing.assert_allclose(model.run(tiny.IDS).logits[0], frozen["last_logits"], atol=1e-4)


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma4"])
def test_smaller_types_follow_the_reference_and_stay_near_f32(tiny_file, name, kind):
    path = tiny_file(name, kind)
    native = ember.load(path).run(tiny.IDS, logits="all").logits
    reference = ember.load(path, backend="reference").run(tiny.IDS, logits="all").logits
    # Only Q8_0 rounds activations, to 16 bits.
    np.testing.assert_allclose(native, reference, atol=3e-3 if kind == "q8_0" else 1e-4)
    assert mean_kl(tiny.frozen(name)["last_logits"], native[-1]) < 0.01


@pytest.mark.real
@pytest.mark.parametrize(("name", "repo"), REAL)
def test_real_weights(real_file, name, repo):
    model, frozen = ember.load(real_file(repo)), tiny.frozen(name)
    run = model.run(frozen["text"].item(), capture=model.sites, logits="all")
    assert run.tokens == frozen["ids"].tolist()
    # 16-bit activations: a few parts in a thousand of the value, or of the site's RMS. Pythia's
    # scores pass 100,000, where one step of a float32 moves a pattern by 0.8%.
    tolerance = 1e-2 if repo == PYTHIA else 4e-3
    for site, errors, expected in worst_errors(run, frozen):
        assert (errors < tolerance * np.maximum(np.abs(expected), expected[-2])).all(), site

    tensors = open_gguf(model.path).tensors
    head = tensors.get("output.weight", tensors["token_embd.weight"]).data
    head = gguf.quants.dequantize(head, gguf.GGMLQuantizationType.Q8_0).astype(np.float64)
    logits = frozen["before_logits"] @ head.T
    np.testing.assert_allclose(
        tiny.sample("after_logits", logits, 64), frozen["samples"][-1], rtol=1e-5, atol=1e-4
    )
    kl = mean_kl(logits, run.logits)
    print(f"{repo}: mean KL {kl:.1e} over {len(logits)} positions")
    assert kl < 1e-5
    assert model.complete(run.tokens, 12).tokens == frozen["greedy"].tolist()


@pytest.mark.real
@pytest.mark.parametrize(("name", "repo"), REAL)
def test_real_weights_give_the_same_bits_on_every_level(real_file, name, repo):
    ids = tiny.frozen(name)["ids"][:9]
    expected = ember.load(real_file(repo)).run(ids, logits="all").logits
    for threads, level in enumerate(reversed(LEVELS), 1):
        context = load_at(level, real_file(repo), threads=2 * threads - 1).context()
        steps = [context.decode(piece, logits="all") for piece in (ids[:7], ids[7:8], ids[8:])]
        assert_same_bits(np.concatenate(steps), expected)


@pytest.mark.real
@pytest.mark.parametrize(("name", "repo"), REAL)
def test_greedy_text_scores_and_chats_at_f32(real_file, name, repo):
    model, frozen = ember.load(real_file(repo, "f32")), tiny.frozen(name)
    assert model.complete(frozen["story"].item(), 40).text == frozen["story_f32"].item()
    perplexity = model.score(frozen["text"].item()).perplexity
    assert perplexity == pytest.approx(np.exp(frozen["loss_f32"]), rel=1e-4)
    if repo == SMOLLM2:
        assert [model.tokenize_chat(chat) for chat in tiny.CHATS] == json.loads(
            frozen["chats"].item()
        )
        done = model.chat([{"role": "user", "content": "What is the capital of France?"}])
        assert ("Paris" in done.text, done.stop_reason) == (True, "end_of_generation")
