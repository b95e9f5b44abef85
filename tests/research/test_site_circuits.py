"""Circuits that end at a metric's site."""

import json

import numpy as np
import pytest
from circuit_cases import PAIRS
from sae_cases import random_tensors, write_sae

import ember
from ember import research
from ember.experiments import Patch
from ember.research import activation, find_circuit, projection

CLEAN, CORRUPT, _, _ = map(list, zip(*PAIRS, strict=True))
#: A model, the metric's site, and the last sender.
CASES = [
    ("gpt2", "1:neurons", "a1.h"),
    ("gpt2", "1:before_layer", "m0"),
    ("gpt2", "1:after_layer", "m1"),
    ("gpt2", "0:heads", "a0.h"),
    ("llama", "1:key", "m0"),
    ("llama", "1:heads", "a1.h"),
    ("gptneox", "1:neurons", "m0"),
    ("gptneox", "1:after_attention", "a1.h"),
    ("olmo2", "1:after_attention", "a1.h"),
    ("olmo2", "1:after_mlp", "a1.h"),
    ("llama", "1:features", "m0"),
]


@pytest.mark.parametrize(("name", "site", "last"), CASES)
def test_the_site_is_the_sink(tiny_file, tmp_path, name, site, last):
    model = ember.load(tiny_file(name, "f32"), 1)
    if site.endswith("features"):
        folder = write_sae(tmp_path, random_tensors(96), prepend_bos=False)
        model = model.splice(research.SAE.load(folder))
    weights = np.random.RandomState(0).normal(size=model.site_shape(site))
    metric = projection(site, weights, position=[2, -1])
    found = find_circuit(model, CLEAN, CORRUPT, metric=metric, method="eap")
    edges, sender = list(found.scores), "a0.h1"
    assert found.nodes[-1] == site
    assert found.resized(len(edges)).nodes[-2].startswith(last)
    assert len(found.resized(len(edges)).edges) == len(edges)

    good, bad = (model.run_batch(side, [site, "0:heads"]) for side in (CLEAN, CORRUPT))
    assert found.clean.tolist() == list(map(metric, good))
    assert found.corrupt.tolist() == list(map(metric, bad))
    np.testing.assert_allclose(found.run(edges), found.clean, atol=1e-4)
    assert found.run([]).tolist() == found.corrupt.tolist()

    # To corrupt all of a head's edges is to patch the head.
    patched = [
        metric(model.run(ids, [site], experiment=Patch("0:heads", run, heads=[1])))
        for ids, run in zip(CLEAN, bad, strict=True)
    ]
    own = [edge for edge in edges if edge.startswith(f"{sender}->")]
    np.testing.assert_allclose(found.run(set(edges) - set(own)), patched, atol=1e-4)
    slopes = model.gradients_batch(CLEAN, metric, ["0:heads"])
    estimates = [
        ((new["0:heads"] - old["0:heads"]) * slope["0:heads"])[:, 1].sum()
        for new, old, slope in zip(bad, good, slopes, strict=True)
    ]
    assert sum(map(found.scores.get, own)) == pytest.approx(np.mean(estimates), abs=1e-4)


@pytest.mark.parametrize("site", ["0:before_layer", "0:query"])
def test_a_site_before_every_head_has_one_edge(model, site):
    metric = projection(site, np.ones(model.site_shape(site)), position=4)
    found = find_circuit(model, CLEAN[0], CORRUPT[0], metric=metric)
    assert found.edges == [f"input->{site}"]
    assert found.faithfulness([0, 1]) == pytest.approx([0, 1], abs=1e-3)


def test_a_logit_has_the_circuit_of_the_logits(model):
    weights = np.zeros(model.info.vocab_size)
    weights[[3, 4]] = 1, -1
    metrics = projection("after_logits", weights), research.logit_difference(3, 4)
    found, plain = (find_circuit(model, CLEAN, CORRUPT, metric=each, steps=2) for each in metrics)
    assert dict(found.scores) == pytest.approx(dict(plain.scores), abs=1e-6)


@pytest.mark.parametrize("metric", [activation("1:neurons", 3), activation("1:heads", (2, 3))])
def test_it_is_validated_saved_and_drawn(model, tmp_path, metric):
    found = find_circuit(model, CLEAN[0], CORRUPT[0], metric=metric, steps=2, n_edges=30)
    site, sizes = found.nodes[-1], [0, 30, len(found.scores)]
    checked = found.validate(CLEAN[1], CORRUPT[1], metric=metric, sizes=sizes, random=2)
    np.testing.assert_allclose(checked.faithfulness[[0, 2]], [0, 1], atol=5e-3)
    np.testing.assert_allclose(checked.random[[0, 2]], [[0, 0], [1, 1]], atol=5e-3)
    for result in (checked, found):
        result.save(path := tmp_path / "result.json")
        assert research.replay(path, model)
    loaded = research.load_result(path, model)
    assert (loaded.edges, loaded.faithfulness()) == (found.edges, found.faithfulness())
    loaded.to_html(page := tmp_path / "page.html")
    assert site in page.read_text()
    with pytest.warns(UserWarning, match="EAP-IG cannot read"):
        found.save_graph(tmp_path / "graph.json")
    assert list(json.loads((tmp_path / "graph.json").read_text())["nodes"])[-1] == site

    document = json.loads(path.read_text())
    document["values"]["sink_start"] = "1:neurons"
    path.write_text(json.dumps(document))
    with pytest.raises(ember.EmberError, match="no circuit's last edges lead to 1:neurons"):
        research.load_result(path)


def test_errors(model):
    found = find_circuit(model, CLEAN, CORRUPT, metric=activation("1:heads", (0, 0)), steps=1)
    with pytest.raises(ember.EmberError, match="ends at 1:heads, so its metric cannot read the"):
        found.on(CLEAN, CORRUPT, metric=research.loss())
    with pytest.raises(ember.EmberError, match="no edge 'm0->logits' before 1:heads"):
        found.run(["m0->logits"])
    with pytest.raises(ember.EmberError, match="reads only its own layer's heads"):
        found.run(["m0->1:heads"])
