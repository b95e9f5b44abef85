"""Two short examples of sweeps, on real GPT-2: a recipe of the manual, and a script."""

import re
from pathlib import Path

import pytest
from helpers import GPT2

import ember

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.real


@pytest.fixture
def example(real_file, monkeypatch):
    model = ember.load(real_file(GPT2))
    monkeypatch.setattr(ember, "load", {GPT2: model}.get)

    def run(code):
        names = {}
        exec(code, names)
        return model, *(names[key] for key in ("prompt", "variants", "sweep")), names

    return run


def test_causal_tracing_has_the_bits_of_separate_runs(example):
    page = (ROOT / "docs/recipes/causal-tracing.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    model, prompt, variants, sweep, names = example(code)
    for index in range(0, len(variants), 7):
        score = model.score(prompt, [names["noise"], variants[index]], continuation=" Kuala Lumpur")
        assert len(score.logprobs) > 1
        assert sweep.values[0, index] == score.total
    by_position = sweep.change.reshape(-1, 12).max(axis=1)
    assert not by_position[:4].any()
    assert by_position.argmax() == model.find(prompt, "Malaysia")[0]


def test_the_neuron_sweep_has_the_bits_of_separate_runs(example):
    code = (ROOT / "examples/neuron_sweep.py").read_text()
    assert len(code.splitlines()) < 20
    model, prompt, variants, sweep, _ = example(code)
    an, a = model.tokenize(" an a")
    for index in (*sweep.change.argsort()[:3], *range(0, 3072, 400)):
        [logits] = model.run(prompt, experiment=variants[index]).logits
        assert sweep.values[0, index] == logits[an] - logits[a]
