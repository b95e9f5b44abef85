"""A result beside the same job on another model."""

import gguf
import numpy as np
import pytest
from helpers import rewrite
from result_cases import CASES, CLEAN, CORRUPT, METRIC

import ember
from ember import EmberError, research
from ember.experiments import Scale
from ember.research import compare_results

TEXTS = ("steering", "completions")


@pytest.fixture(scope="module")
def unrounded(tiny_file):
    return ember.load(tiny_file("llama", "f32"))


@pytest.fixture(scope="module")
def changed(tiny_file, tmp_path_factory):
    """The same shape and vocabulary, with other weights in the heads of layer 0."""
    weights = np.random.RandomState(0).standard_normal((96, 96)).astype(np.float32) / 9
    path = tmp_path_factory.mktemp("changed") / "changed.gguf"
    return ember.load(rewrite(tiny_file(), path, tensors={"blk.0.attn_output.weight": weights}))


def test_the_figures_are_those_of_two_sweeps_by_hand(model, changed, tmp_path):
    sweeps = [
        research.patch_sweep(each, CLEAN, CORRUPT, metric=METRIC) for each in (model, changed)
    ]
    old, new = ((each.values.mean(axis=0) - each.corrupt.mean()).ravel() for each in sweeps)
    names = np.array([f"layer {layer}, head {head}" for layer in range(2) for head in range(6)])
    first, second = np.argsort(-abs(old)), np.argsort(-abs(new))
    sweeps[0].save(tmp_path / "finding.json")
    sweeps[1].save(tmp_path / "other.json")
    for other in (changed, changed.path, sweeps[1], tmp_path / "other.json"):
        found = compare_results(tmp_path / "finding.json", other, top=4)
        assert list(found.names) == list(names)
        assert found.correlation == pytest.approx(np.corrcoef(old, new)[0, 1])
        assert found.largest_difference == pytest.approx(abs(old - new).max())
        assert found.shared_top == [names[i] for i in first[:4] if i in second[:4]]
        assert found.changed_signs == [names[i] for i in first if old[i] * new[i] < 0]
    assert 0 < len(found.shared_top) < 4
    assert 0 < len(found.changed_signs) < 12


@pytest.mark.parametrize("case", [case for case in CASES if case not in TEXTS])
def test_every_result_of_numbers_survives_eight_bits(case, model, unrounded):
    found = compare_results(CASES[case](model), unrounded)
    assert found.correlation > 0.9
    assert found.largest_difference > 0
    assert len(set(found.names)) == len(found.saved) == len(found.other)
    assert found.other_result.origin.model.sha256 == unrounded.sha256


def test_a_circuits_components_are_its_edges(model, unrounded):
    found = compare_results(circuit := CASES["circuit"](model), unrounded)
    assert dict(zip(found.names, found.saved, strict=True)) == dict(circuit.scores)


def test_another_shape_or_tokenizer_is_refused_by_name(model, tiny_file, tmp_path):
    result = CASES["patch"](model)
    with pytest.raises(EmberError, match=r"gpt2-q8_0\.gguf, which has another shape: its archit"):
        compare_results(result, tiny_file("gpt2"))
    tokens = gguf.GGUFReader(tiny_file()).fields["tokenizer.ggml.tokens"].contents()
    for a, b, why in ((11, 12, "the id 11 was"), (100, 101, "its ordinary tokens")):
        swapped = list(tokens)
        swapped[a], swapped[b] = tokens[b], tokens[a]
        path = rewrite(tiny_file(), tmp_path / f"{a}.gguf", {"tokenizer.ggml.tokens": swapped})
        with pytest.raises(EmberError, match=rf"{a}\.gguf, which has another tokenizer: {why}"):
            compare_results(result, path)


def test_results_of_other_jobs_and_of_texts_are_refused(model, unrounded):
    edited = research.patch_sweep(
        model, CLEAN, CORRUPT, metric=METRIC, experiment=Scale("0:key", 2)
    )
    with pytest.raises(EmberError, match="not of one job: experiment is"):
        compare_results(CASES["patch"](model), edited)
    with pytest.raises(EmberError, match="holds texts, which have no correlation"):
        compare_results(CASES["steering"](model), unrounded)


def test_other_code_and_values_that_are_finite_on_one_side_are_refused(model, unrounded):
    result = research.ablation_sweep(model, CLEAN, metric=np.max, layers=0)
    with pytest.raises(EmberError, match=r"not the result's job: .* 'max' in the result"):
        compare_results(result, unrounded, metric=np.min)
    other = compare_results(result, unrounded, metric=np.max).other_result
    other.values[0, 0, 2] = np.nan
    with pytest.raises(EmberError, match=r"finite on one side only.*: layer 0, head 2 is"):
        compare_results(result, other)
