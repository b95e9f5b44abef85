"""The stored outputs of TransformerLens's Exploratory Analysis demo (commit da60dfe9).

It follows Wang et al., arXiv 2211.00593. F32 weights agree within 0.01; Q8_0 has the same leaders.
"""

import numpy as np
import pytest
from helpers import GPT2, log_softmax
from research_jobs import CLEAN, CORRUPT, RIGHT, WRONG

import ember
from ember.research import direct_attribution, head_scores, logit_difference, patch_sweep

pytestmark = pytest.mark.real

METRIC = logit_difference(RIGHT, WRONG)


@pytest.fixture(scope="module", params=["f32", "q8_0"])
def gpt2(real_file, request):
    model = ember.load(real_file(GPT2, request.param))
    model.tolerance = 0.01 if request.param == "f32" else 0.15
    return model


def ranked(cells):
    return [f"{i // 12}.{i % 12}" for i in np.argsort(-cells, axis=None)]


def assert_leaders(cells, positive, negative, tolerance):
    order = ranked(cells)
    assert order[: len(positive)] == list(positive)
    assert order[::-1][: len(negative)] == list(negative)
    for head, expected in (positive | negative).items():
        assert cells[*map(int, head.split("."))] == pytest.approx(expected, abs=tolerance)


def test_next_token(gpt2):
    prompt = "<|endoftext|>After John and Mary went to the store, John gave a bottle of milk to"
    probabilities = np.exp(log_softmax(gpt2.run(prompt).logits[0]))
    actual = 100 * probabilities[gpt2.tokenize(" Mary the John")]
    assert actual == pytest.approx([70.07, 4.67, 4.54], abs=0.01 if gpt2.tolerance < 0.1 else 2)


def test_direct_attribution(gpt2):
    result, close = direct_attribution(gpt2, CLEAN, METRIC), {"abs": gpt2.tolerance}
    differences = [3.337, 3.202, 2.709, 3.797, 1.720, 5.281, 2.601, 5.767]
    if gpt2.tolerance == 0.01:  # Q8_0 shifts each name's logit, which cancels only in a pair.
        assert result.total == pytest.approx(differences, **close)
    assert result.total.mean() == pytest.approx(3.552, **close)
    positive, negative = (
        {"9.9": 2.985, "9.6": 1.384, "10.0": 0.561},
        {"10.7": -1.899, "11.10": -0.970},
    )
    assert_leaders(result.heads.mean(0), positive, negative, gpt2.tolerance)
    assert result.accumulated.mean(0)[7:] == pytest.approx([0.25, 0.46, 5.14, 4.89, 3.55], **close)


def test_head_patching(gpt2):
    sweep = patch_sweep(gpt2, CLEAN, CORRUPT, over="heads", metric=METRIC)
    assert sweep.clean.mean() == pytest.approx(3.552, abs=gpt2.tolerance)
    positive = {"5.5": 0.343, "8.6": 0.319, "8.10": 0.278, "9.9": 0.264, "7.9": 0.192}
    negative = {"10.7": -0.480, "11.10": -0.278}
    assert_leaders(sweep.recovered, positive, negative, min(gpt2.tolerance, 0.02))


def test_induction_and_previous_token_heads(gpt2):
    scores = head_scores(gpt2, 100)
    assert set(ranked(scores.induction)[:5]) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    sixth, fifth = np.sort(scores.induction, axis=None)[-6:-4]
    assert sixth < 0.5 < 0.8 < fifth
    assert ranked(scores.previous_token)[0] == "4.11"
    assert np.sort(scores.previous_token, axis=None)[-2:] == pytest.approx([0.53, 0.99], abs=0.02)
    # Wang et al. name 0.1 and 3.0 as duplicate-token heads.
    assert {"0.1", "3.0"} <= set(ranked(scores.duplicate_token)[:4])
