"""The harness's gen_kwargs, without the harness. tests/test_harness.py has the real one."""

import numpy as np
import pytest

import ember
from ember.text.generation_options import read_options


def read(**given):
    return read_options(given, lambda: 7)


def test_lengths_and_stops():
    assert read() == (256, None, [], None)
    assert read(max_tokens=3, max_gen_toks=5, until="a", num_beams=1) == (5, None, ["a"], None)
    assert read(max_new_tokens=4, max_length=9, until=["", "b"])[:3] == (4, 9, ["b"])
    assert read(do_sample=False, temperature=0.7, top_p=0.9, until=None).sampler is None


@pytest.mark.parametrize(
    ("given", "n_kept"),
    [({}, 50), ({"top_k": 0}, 60), ({"top_k": None}, 60), ({"top_k": 4}, 4), ({"min_p": 1.0}, 1)],
)
def test_sampling_keeps_the_tokens_that_transformers_does(given, n_kept):
    sampler, logits = read(temperature=1.0, **given).sampler.sampler(), np.linspace(0, -0.1, 60)
    assert sampler.seed == 7
    assert {sampler.choose(logits) for _ in range(2000)} == set(range(n_kept))


def test_the_repetition_penalty_reaches_the_whole_history_even_when_greedy():
    sampler = read(repetition_penalty=2.0).sampler.sampler()
    assert sampler.choose([3.0, 2.0, 0.0], [0] + [2] * 500) == 1


@pytest.mark.parametrize("given", [{"num_beams": 4}, {"do_sample": True, "temperature": 0}])
def test_what_cannot_be_done_is_refused(given):
    with pytest.raises(ember.EmberError, match=next(iter(given))):
        read(**given)
