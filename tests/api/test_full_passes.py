"""Decode steps share their passes with as many sequences as there are."""

import numpy as np
import pytest
from helpers import Probe

import ember
from ember.api import generation
from ember.backends.cpu.backend import NativeSession
from ember.research import ControlVector, strength_sweep
from ember.research.jobs import steering


@pytest.fixture
def passes(monkeypatch):
    """The sequences of each pass."""
    seen, begin = [], NativeSession.begin

    def watched(self, plan, request, rows):
        seen.append(sorted(set(rows.sequences.tolist())))
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", watched)
    return seen


def endless(model):
    return ember.SamplerChain(0).logit_bias(dict.fromkeys(model.tokenizer.end_ids, -1e4))


@pytest.mark.parametrize("watched", [False, True])
def test_waiting_prompts_take_free_places_unless_an_experiment_would_notice(
    model, passes, monkeypatch, watched
):
    """The second prompt fills the context with its first token."""
    monkeypatch.setattr(generation, "_TOGETHER", 2)
    monkeypatch.setattr(ember.runtime.passes, "PASS_ROWS", 10**6)
    prompts = [[1], [2] * (model.info.context_length - 1), [3]]
    experiment = Probe(["0:heads"]) if watched else None
    model.complete_batch(prompts, 3, endless(model), experiment=experiment)
    in_turn, refilled = [[0, 1], [0], [0], [2], [2], [2]], [[0, 1], [2], [0, 2], [0, 2]]
    assert passes == (in_turn if watched else refilled)


def test_strengths_share_passes_and_come_out_as_they_would_alone(model, passes, monkeypatch):
    monkeypatch.setattr(steering, "_TOGETHER", 3)
    directions = np.random.default_rng(0).standard_normal((2, model.info.hidden_size))
    vector, sampler = ControlVector(dict(enumerate(directions))), endless(model).temperature(1)
    results = strength_sweep(model, [1, 2, 3], vector, [0, 9, -4, 2], 5, sampler)
    assert passes == [[0, 1, 2]] * 5 + [[0]] * 5
    assert len({tuple(done.tokens) for done in results.values()}) > 1
    for strength, done in results.items():
        alone = model.complete([1, 2, 3], 5, sampler, experiment=vector.edits(strength))
        assert done.tokens == alone.tokens
