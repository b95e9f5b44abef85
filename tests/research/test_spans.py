"""Metrics, sweeps, means, steering and extraction over a role or a slice."""

import json

import numpy as np
import pytest
import thinking
from helpers import assert_same_bits, log_softmax

import ember
from ember import EmberError, Role, research
from ember.experiments import Add, PerPrompt, Scale, Zero

SITE, REPLY = "1:after_layer", Role("assistant")
EDIT = Scale("0:heads", 0.2)


def chat_of(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


CHATS = [chat_of("the one", "123 here in a"), chat_of("a 34 in the one", "on he")]
PAIR = chat_of("xyz", "k j"), chat_of("qyz", "k j")


@pytest.fixture(scope="module")
def model(tiny_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("spans") / "m.gguf"
    return ember.load(thinking.write_thinker(tiny_file("llama", "f32"), path, "qwen3"))


def reply_of(model, chat):
    """The reply is the chat's last tokens."""
    n_tokens, n_own = len(model.encode(chat)), len(model.tokenizer.encode(chat[1]["content"]))
    return np.arange(n_tokens - n_own, n_tokens)


def metrics_by_hand(model, chat):
    ids, at = np.array(model.encode(chat)), reply_of(model, chat)
    clean, logits = (model.run(chat, (), "all", x).logits.astype(float) for x in (None, EDIT))
    old, new = log_softmax(clean), log_softmax(logits)
    kl = (np.exp(old) * (old - new)).sum(axis=1)
    return {
        research.kl_divergence: kl[at].mean(),
        lambda at: research.kl_divergence(predicting=at): kl[at - 1].mean(),
        research.loss: -new[at - 1, ids[at]].mean(),
        research.mean_logit: (logits[at - 1, ids[at]] - logits[at - 1].mean(axis=1)).mean(),
        lambda at: research.logit_difference(4, 9, at): (logits[at, 4] - logits[at, 9]).mean(),
        lambda at: research.probability_difference([4], [9], at): (
            np.exp(new[at, 4]) - np.exp(new[at, 9])
        ).mean(),
    }


def test_metrics_over_a_reply(model, tmp_path):
    by_hand = [metrics_by_hand(model, chat) for chat in CHATS]
    for make, *expected in zip(by_hand[0], *(x.values() for x in by_hand), strict=True):
        swept = research.sweep(model, CHATS, [EDIT], metric := make(REPLY))
        assert swept.values[:, 0] == pytest.approx(expected, rel=1e-4)
        clean, run = (model.run(CHATS[0], (), "all", x) for x in (None, EDIT))
        assert metric(run, clean=clean) == metric(model, CHATS[0], EDIT) == swept.values[0, 0]
        swept.save(tmp_path / "sweep.json")
        assert research.replay(tmp_path / "sweep.json").ok


def test_their_gradients_are_finite_differences(model):
    chat, at = CHATS[0], "0:before_layer"
    clean = model.run(chat, logits="all")
    for make in metrics_by_hand(model, chat):
        metric = make(REPLY)
        given = {"clean": clean} if "KL" in metric.name else {}
        gradient = model.gradients(chat, metric, [at], experiment=EDIT, **given)[at]
        step = 1e-3 * gradient / np.linalg.norm(gradient)
        up, down = (metric(model, chat, [Add(at, sign * step), EDIT]) for sign in (1, -1))
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=0.01)


def test_a_span_needs_all_the_logits(model):
    last, whole = model.run(CHATS[0]), model.run(CHATS[0], logits="all")
    for run, clean in [(last, whole), (whole, last), (whole, model.run(CHATS[1], logits="all"))]:
        with pytest.raises(EmberError, match='logits="all"'):
            research.kl_divergence(REPLY)(run, clean=clean)
    with pytest.raises(EmberError, match="nothing predicts"):
        research.loss([0])(whole)


def test_direct_attribution_over_a_reply(model, tmp_path):
    edit = Scale("0:after_layer", 0.5, positions=slice(-2, None))
    metric = research.mean_logit(REPLY)
    found = research.direct_attribution(model, CHATS, metric, edit)
    assert found.total == pytest.approx([metric(model, x, edit) for x in CHATS], abs=1e-4)
    assert found.other == pytest.approx([0, 0], abs=1e-4)  # This model has no biases.
    assert "mean logit" in (page := found._repr_html_())
    assert "logit difference" not in page
    found.save(tmp_path / "parts.json")
    assert research.replay(tmp_path / "parts.json", sample=1).ok
    ids, rows = model.encode(CHATS[0]), reply_of(model, CHATS[0])
    each = research.direct_attribution(
        model, [ids[: at + 1] for at in rows], research.logit_difference(4, 9)
    )
    mean = research.direct_attribution(model, CHATS[:1], research.logit_difference(4, 9, REPLY))
    np.testing.assert_allclose(mean.heads[0], each.heads.mean(axis=0), atol=1e-12)


def test_saliency_of_a_reply(model):
    chat, ids = CHATS[0], model.encode(CHATS[0])
    start, *_ = rows = reply_of(model, chat)
    whole = research.saliency(model, chat, research.loss(REPLY))
    total = research.saliency(model, ids[:start], research.log_probability([ids[start:]]))
    np.testing.assert_allclose(-len(rows) * whole.scores[:start], total.scores, atol=1e-4)


@pytest.mark.parametrize("job", ["patch_sweep", "attribution_patching", "path_patch"])
def test_pairs_take_roles(model, job, tmp_path):
    sweep, user = getattr(research, job), model.positions(PAIR[0], Role("user"))
    metric = research.kl_divergence(REPLY)
    found = sweep(model, *PAIR, metric=metric, positions=Role("user"))
    ids, listed = map(model.encode, PAIR), research.kl_divergence(reply_of(model, PAIR[0]))
    np.testing.assert_array_equal(
        found.values, sweep(model, *map(list, ids), metric=listed, positions=user).values
    )
    found.save(tmp_path / "sweep.json")
    assert research.replay(tmp_path / "sweep.json").ok
    moved, plain = chat_of("xy", "k jq"), research.logit_difference(4, 9)
    edit = Zero("0:heads", positions=REPLY)
    for given in ({"metric": metric}, {"positions": REPLY}, {"experiment": edit}):
        with pytest.raises(EmberError, match="in one chat, but"):
            sweep(model, PAIR[0], moved, **{"metric": plain} | given)


def test_a_sweep_of_the_assistant_reaches_into_the_answer_as_an_edit_does(model, tmp_path):
    chat, metric = CHATS[0][:1], research.log_probability([[5, 6, 7]])
    found = research.ablation_sweep(model, [chat], metric=metric, positions=REPLY)
    assert found.values[0, 1, 2] == metric(model, chat, Zero("1:heads", heads=2, positions=REPLY))
    assert found.values[0, 1, 2] != found.baseline[0]
    found.save(tmp_path / "sweep.json")
    assert research.replay(tmp_path / "sweep.json").ok


def reply_rows(model, experiment=None):
    runs = (model.run(chat, [SITE], experiment=experiment) for chat in CHATS)
    return [run[SITE][reply_of(model, chat)] for run, chat in zip(runs, CHATS, strict=True)]


def test_means_and_steering_vectors(model):
    first, second = reply_rows(model)
    mean = research.mean_activations(model, CHATS, [SITE], positions=REPLY)[SITE]
    np.testing.assert_allclose(mean, np.concatenate([first, second]).mean(axis=0), atol=1e-5)
    vector = research.steering_vector(model, CHATS[:1], CHATS[1:], [0, 1], positions=REPLY)
    np.testing.assert_allclose(vector.directions[1], first.mean(0) - second.mean(0), atol=1e-5)
    whole, later, listed = (
        research.steering_vector(model, "a the", "in a on", positions=at).directions[1]
        for at in (slice(None), slice(1, None), PerPrompt([slice(1, 99)]))
    )
    assert_same_bits(whole, later)
    assert_same_bits(whole, listed)
    steer = vector.edits(2, 1, positions=REPLY)
    changes = (
        model.run(CHATS[0], [SITE], experiment=steer)[SITE] - model.run(CHATS[0], [SITE])[SITE]
    )
    assert np.flatnonzero(changes.any(axis=1)).tolist() == reply_of(model, CHATS[0]).tolist()
    about = vector.of_layers(1)._about()
    assert "1 prompt pair" in about.caption
    assert about.facts()["SHA-256"] == model.sha256


def test_extraction(model, tmp_path):
    edit = Scale("0:heads", 2, positions=Role("user"))
    rows = reply_rows(model, edit)
    expected = {
        None: [x.mean(axis=0) for x in rows],
        "prompt_final": [x[-1] for x in rows],
        "all": np.concatenate(rows),
    }
    for pooling, arrays in expected.items():
        options = {"positions": REPLY, "token_position": pooling, "experiment": edit}
        run = research.extract(model, CHATS, tmp_path / str(pooling), layers=1, **options)
        np.testing.assert_allclose(run[SITE], arrays, atol=1e-5)
        research.validate_run(run.path)


def test_the_commands(model, cli, tmp_path):
    def call(*words):
        code, out, error = cli(*words, "-m", model.path, prefix=())
        assert code == 0, error
        return out

    rows = [{"prompt": chat, "positive": chat, "negative": PAIR[0]} for chat in CHATS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    call("extract", "--samples", "rows.jsonl", "--positions", "assistant:-1:answer", "--out", "a")
    call("extract", "--config", "a/config.toml", "--out", "b")
    means = [x.mean(axis=0) for x in reply_rows(model)]
    np.testing.assert_allclose(research.Extraction("b")[SITE], means, atol=1e-5)
    call("steer", "--input", "rows.jsonl", "--positions", "assistant", "--save-vector", "v.gguf")
    vector = research.steering_vector(model, CHATS, [PAIR[0]] * 2, positions=REPLY)
    assert_same_bits(research.ControlVector.load("v.gguf").directions[1], vector.directions[1])

    np.save("d.npy", d := np.arange(model.info.hidden_size, dtype=np.float32))
    edits = {
        "knockout 0-1 queries=assistant keys=1:4 heads=0,1": ember.experiments.Knockout(
            "0-1", REPLY, slice(1, 4), [0, 1]
        ),
        "cap 0:after_layer d.npy -2 positions=-3:": ember.experiments.Cap(
            "0:after_layer", d, -2, positions=slice(-3, None)
        ),
        "add 0:after_layer d.npy relative=0.5 positions=user:0": Add(
            "0:after_layer", d, relative=0.5, positions=Role("user", 0)
        ),
        "project-out 1:mid_layer d.npy fraction=0.5": ember.experiments.ProjectOut(
            "1:mid_layer", d, fraction=0.5
        ),
    }
    flags = [word for text in edits for word in ("--edit", text)]
    flags += ["--input", "rows.jsonl", "--save", "found.json", "--json", "figures.json"]
    call("ablate", *flags, "--metric", "kl", "--predicting", "assistant", "--positions", "-4:")
    metric, options = research.kl_divergence(predicting=REPLY), {"experiment": [*edits.values()]}
    expected = research.ablation_sweep(
        model, CHATS, metric=metric, positions=slice(-4, None), **options
    )
    np.testing.assert_array_equal(research.load_result("found.json").values, expected.values)
    call("attribute", *flags, "--metric", "mean-logit", "--metric-positions", "assistant")
    expected = research.direct_attribution(model, CHATS, research.mean_logit(REPLY), **options)
    np.testing.assert_array_equal(research.load_result("found.json").heads, expected.heads)
    assert "identical" in call("replay", "found.json").lower()
    call("lens", "--chat", "-p", "the one", "--positions", "user", "--save", "lens.json")
    lens = research.load_result("lens.json")
    assert model.detokenize(lens.tokens[at] for at in lens.positions) == "the one"
