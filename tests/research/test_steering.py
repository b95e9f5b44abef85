import gguf
import numpy as np
import pytest
from helpers import Probe, assert_same_bits
from tiny import IDS

import ember
from ember.research import ControlVector, steering_vector, strength_sweep

POSITIVE, NEGATIVE = [IDS[:5], IDS[5:8]], [IDS[10:12], IDS[20:29]]


def test_the_vector_is_the_mean_difference(model):
    last = [model.run(p, ["1:after_layer"])["1:after_layer"][-1] for p in POSITIVE + NEGATIVE]
    [(layer, direction)] = steering_vector(model, POSITIVE, NEGATIVE).directions.items()
    assert layer == 1
    np.testing.assert_allclose(direction, (last[0] + last[1] - last[2] - last[3]) / 2, atol=1e-5)


def test_a_sweep_shares_one_seed(model):
    vector, sampler = steering_vector(model, POSITIVE, NEGATIVE, [0]), ember.SamplerChain()
    results = strength_sweep(model, IDS[:4], vector, [0, -4], 12, sampler.temperature(1))
    seeded = ember.SamplerChain(results[0].seed).temperature(1)

    def push(event, values):
        values += np.float32(-4) * vector.directions[0]

    assert results[0].tokens == model.complete(IDS[:4], 12, seeded).tokens
    by_hand = model.complete(IDS[:4], 12, seeded, experiment=Probe(["0:after_layer"], push))
    assert results[-4].tokens == by_hand.tokens


def test_the_file_is_llama_cpps(model, tmp_path):
    path, vector = tmp_path / "v.gguf", steering_vector(model, POSITIVE, NEGATIVE)
    ControlVector({2: np.ones(3)}).save(path)
    vector.save(path)
    reader = gguf.GGUFReader(path)
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["controlvector.model_hint"].contents() == "llama"
    [tensor] = reader.tensors
    assert (tensor.name, tensor.tensor_type.name) == ("direction.1", "F32")
    assert_same_bits(np.array(tensor.data), vector.directions[1])
    assert_same_bits(ControlVector.load(path).directions[1], vector.directions[1])


def test_bad_vectors(model, tmp_path):
    for message, call in {
        "not a control vector": lambda: ControlVector.load(model.path),
        "overwrite a model": lambda: ControlVector({1: [1.0]}).save(model.path),
        "layer 0": lambda: ControlVector({0: [1.0]}).save(tmp_path / "v.gguf"),
        "one length": lambda: ControlVector({1: [1.0], 2: [1.0, 2.0]}),
        "no direction for layer 3": lambda: ControlVector({1: [1.0]}).edits(1, [3]),
        r"shape \(2,\)": lambda: model.run("x", experiment=ControlVector({1: [1, 2]}).edits()),
        "2 positive prompts, but 1": lambda: steering_vector(model, POSITIVE, NEGATIVE[:1]),
    }.items():
        with pytest.raises(ember.EmberError, match=message):
            call()
