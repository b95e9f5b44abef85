"""Two published circuits of real GPT-2: arXiv 2211.00593 (IOI) and 2305.00586 (greater-than)."""

import pytest
import tiny
from helpers import GPT2
from research_jobs import CLEAN, CORRUPT, RIGHT, WRONG

import ember
from ember import research
from ember.experiments import PerPrompt

pytestmark = pytest.mark.real

WAR = "<|endoftext|>The {} lasted from the year 17{:02} to the year 17"


@pytest.fixture(scope="module")
def gpt2(real_file):
    return ember.load(real_file(GPT2, "f32"))


def nodes(heads):
    return {f"a{head.replace('.', '.h')}" for head in heads.split()}


def later_than(*years):
    digits = [f"{year:02}" for year in range(100)]
    return research.probability_difference(
        PerPrompt([digits[year + 1 :] for year in years]),
        PerPrompt([digits[: year + 1] for year in years]),
    )


def test_indirect_object_identification(gpt2):
    metric = research.logit_difference(RIGHT, WRONG)
    circuit = research.find_circuit(gpt2, CLEAN, CORRUPT, metric=metric, method="eap-ig")
    assert len(circuit.scores) == 32_491
    assert circuit.clean.mean() == pytest.approx(3.5519, abs=1e-4)
    movers, inhibitors = nodes("9.9 9.6 10.0"), nodes("7.3 7.9 8.6 8.10")
    assert movers | inhibitors | nodes("10.7 11.10 5.5 6.9 0.1 3.0") <= set(circuit.nodes)
    assert len(circuit.nodes) < 45  # of 158
    assert {f"{head}->logits" for head in movers} <= set(circuit.edges)
    assert {f"{head}->a9.h9<q>" for head in nodes("7.9 8.6 8.10")} <= set(circuit.edges)
    assert circuit.scores["a9.h9->logits"] < 0 < circuit.scores["a10.h7->logits"]

    # From the same method on TransformerLens's hooks.
    frozen = tiny.frozen("circuits_gpt2")
    found = [circuit.scores[edge] for edge in frozen["edges"].astype(str)]
    assert found == pytest.approx(frozen["scores"], abs=1e-4)
    shares = circuit.faithfulness(frozen["sizes"].tolist())
    assert shares == pytest.approx(frozen["faithfulness"], abs=1e-4)


def test_greater_than(gpt2):
    both = [later_than(32)(gpt2, WAR.format("war", year)) for year in (32, 1)]
    assert both == pytest.approx([0.9565, -0.4499], abs=1e-4)

    years = {"war": 32, "siege": 58, "reign": 17, "voyage": 83}
    clean = [WAR.format(noun, year) for noun, year in years.items()]
    corrupt = [WAR.format(noun, 1) for noun in years]
    circuit = research.find_circuit(gpt2, clean, corrupt, metric=later_than(*years.values()))
    # The paper's heads but 6.1, which these four pairs leave out.
    assert nodes("5.1 5.5 6.9 7.10 8.8 8.11 9.1") <= set(circuit.nodes)
    assert len(circuit.nodes) < 45
    from_mlps = [edge for edge in circuit.edges if edge[0] == "m" and edge.endswith("logits")]
    assert set(from_mlps[:4]) == {f"m{layer}->logits" for layer in range(8, 12)}
    assert circuit.faithfulness() > 0.85
