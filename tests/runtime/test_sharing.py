"""Prompts that start alike are computed together, and come out as they would alone."""

import numpy as np
import pytest
from helpers import Probe, assert_same_bits

import ember
from ember import research
from ember.backends.cpu.backend import NativeSession
from ember.experiments import Add, Edits, Noise, PerPrompt, Zero

START = np.random.default_rng(0).integers(0, 250, 70).tolist()
PROMPTS = [[*START, 10 + i, 3, 4] for i in range(6)]
DISTINCT = 70 + 6 * 3


@pytest.fixture
def n_rows(monkeypatch):
    """The rows of each pass from here on."""
    counts, begin = [], NativeSession.begin

    def counted(self, plan, request, rows):
        counts.append(len(rows.tokens))
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", counted)
    return counts


def family(rng):
    """Prompts that branch from each other anywhere, repeat, or stop early."""
    prompts = [rng.integers(0, 250, rng.integers(20, 110)).tolist()]
    for _ in range(rng.integers(2, 9)):
        parent = prompts[rng.integers(len(prompts))]
        own = rng.integers(0, 250, rng.choice([0, 0, 1, 3, 12])).tolist()
        prompts.append(parent[: rng.choice([len(parent), rng.integers(1, len(parent) + 1)])] + own)
    return prompts


@pytest.mark.parametrize("seed", range(24))
def test_random_families_have_the_bits_and_counts_of_separate_runs(tiny_file, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    model, prompts = ember.load(tiny_file(["llama", "gemma4", "gpt2"][seed % 3])), family(rng)
    prompts = [prompt[: model.info.context_length] for prompt in prompts]
    monkeypatch.setattr(ember.runtime.passes, "PASS_ROWS", int(rng.choice([256, 30])))
    logits = ["last", "all", "none"][seed // 3 % 3]
    sites = [
        "0:scores",
        "-1:pattern",
        "0:key",
        "-1:after_layer",
        *["after_logits"][: logits != "none"],
    ]
    listed = [
        Noise("0:heads", 0.1),
        Zero("0:value", positions=-1),
        Add("0:mid_layer", 1, positions=0),
    ]
    edits = Edits(listed[: seed % 4]) if seed % 4 else None
    runs = model.run_batch(prompts, sites, logits, edits)
    assert edits is None or edits.firings == [len(prompts)] * len(edits.edits)
    for number, (prompt, run) in enumerate(zip(prompts, runs, strict=True)):
        if edits and prompt in prompts[:number]:  # It has other noise.
            continue
        alone = model.run(prompt, sites, logits, edits)
        assert_same_bits(run.logits, alone.logits)
        for site in sites:
            assert_same_bits(run[site], alone[site])
    assert not np.shares_memory(runs[0]["0:key"], runs[1]["0:key"])


@pytest.mark.parametrize(
    ("experiment", "expected"),
    [
        (None, DISTINCT),
        (Add("0:after_layer", 0.5), DISTINCT),
        (Zero("0:heads", positions=[-13]), 60 + 6 * 13),
        (Zero("0:heads", positions=PerPrompt([50] * 6)), 50 + 6 * 23),
        (Probe(["0:heads"]), 6 * 73),
        (
            ember.hook("0:heads", lambda event, values: values * event.sequences[:, None, None]),
            6 * 73,
        ),
    ],
)
def test_rows_are_shared_only_as_far_as_no_experiment_can_tell(model, n_rows, experiment, expected):
    model.run_batch(PROMPTS, experiment=experiment)
    assert sum(n_rows) == expected


def test_no_more_forks_run_together_than_there_are_spare_pages(model, n_rows, monkeypatch):
    monkeypatch.setattr(NativeSession, "state_bytes", lambda self, n_positions: 1000)
    monkeypatch.setattr(ember.runtime.call, "SPARE_BYTES", 10_000)
    prompts = [[*START, *range(i, i + 8)] for i in range(25)]
    runs = model.run_batch(prompts)
    assert n_rows == [70, 80, 80, 40]
    for prompt, run in zip(prompts, runs, strict=True):
        assert_same_bits(run.logits, model.run(prompt).logits)
    n_rows.clear()
    model.run_batch([[*START, i, 3] for i in range(40)])
    assert n_rows == [70, 64, 16]  # Short passes would cost more than fresh pages.


def test_completions_scores_and_extractions_share(model, n_rows, tmp_path):
    done = model.complete_batch(PROMPTS, 4, capture="1:heads")
    assert sum(n_rows) == DISTINCT + 6 * 3
    n_rows.clear()
    scores = model.score_batch([START] * 6, continuations=[prompt[70:] for prompt in PROMPTS])
    assert sum(n_rows) == DISTINCT - 6
    n_rows.clear()
    texts = [f"{'the same start, ' * 5}{i}" for i in range(6)]
    research.extract(model, texts, tmp_path / "out")
    assert sum(n_rows) == len(model.encode(texts[0])) + 5
    for prompt, completion, score in zip(PROMPTS, done, scores, strict=True):
        alone = model.complete(prompt, 4, capture="1:heads")
        assert completion.tokens == alone.tokens
        assert_same_bits(completion["1:heads"], alone["1:heads"])
        np.testing.assert_array_equal(
            score.logprobs, model.score(START, continuation=prompt[70:]).logprobs
        )


def test_a_sweep_shares_the_baselines_and_each_variants_rows(model, n_rows):
    variants, metric = [Zero("0:heads", heads=1), Zero("0:heads", positions=-1)], research.loss()
    sweep = research.sweep(model, PROMPTS, variants, metric)
    assert sum(n_rows) == DISTINCT + DISTINCT + 6
    assert sweep.values.tolist() == [[metric(model, p, v) for v in variants] for p in PROMPTS]


def test_prompts_with_one_image_share_it_and_those_with_two_do_not(seeing, n_rows):
    first, second = (ember.Image(np.full((32, 32, 3), shade, np.uint8)) for shade in (9, 200))
    prompts = [[image, START[:40], [i]] for i, image in enumerate([first, first, second])]
    expected = [seeing.run(prompt) for prompt in prompts]
    n_rows.clear()
    for run, alone in zip(seeing.run_batch(prompts), expected, strict=True):
        assert_same_bits(run.logits, alone.logits)
    assert sum(n_rows) == 2 * len(expected[0].tokens) + 1
