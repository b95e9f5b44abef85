"""Edge scores and runs of circuits, on tiny models."""

import gc
import json
import weakref
from itertools import cycle

import numpy as np
import pytest
import tiny
from circuit_cases import CASES, PAIRS, SIZES, key
from helpers import LEVELS, load_at
from sae_cases import random_tensors, write_sae
from tiny import IDS

import ember
from ember import research
from ember.backends.cpu import program
from ember.experiments import PerPrompt
from ember.models import FAMILIES
from ember.research import find_circuit
from ember.research.circuits import pairs, pieces, scoring

CLEAN, CORRUPT, RIGHT, WRONG = map(list, zip(*PAIRS, strict=True))
METRIC = research.logit_difference(RIGHT, WRONG)
METRICS = {
    "difference": METRIC,
    "kl": research.kl_divergence(),
    "loss": research.loss(),
    "answer": research.log_probability(PerPrompt(list(zip(RIGHT, WRONG, strict=True)))),
}
REFUSED = ["gemma4", "lfm3", "qwen35", "qwen35moe"]


@pytest.fixture(scope="module")
def circuit(model):
    return find_circuit(model, CLEAN, CORRUPT, metric=METRIC, steps=2, n_edges=60)


def table(circuit):
    return dict(circuit.scores.items())


@pytest.mark.parametrize("case", CASES, ids=lambda case: key(case, "")[:-1])
def test_scores_and_runs_are_those_of_a_split_model_in_pytorch(tiny_file, case):
    (name, metric, steps), frozen = case, tiny.frozen("circuits")
    edges, scores, baselines, values = (
        frozen[key(case, part)] for part in ("edges", "scores", "baselines", "values")
    )
    model, edges = ember.load(tiny_file(name, "f32"), 1), edges.astype(str).tolist()
    method = "eap-ig" if steps else "eap"
    found = find_circuit(model, CLEAN, CORRUPT, metric=METRICS[metric], method=method, steps=steps)
    assert sorted(found.scores) == sorted(edges)
    error = np.abs([found.scores[edge] for edge in edges] - scores).max() / np.abs(scores).max()
    assert error < 2e-5
    np.testing.assert_allclose([found.clean, found.corrupt], baselines, atol=2e-5)
    # PyTorch ran its largest edges without pruning, and on the clean prompts.
    ranked = [edges[i] for i in np.argsort(-np.abs(scores))]
    runs = np.array([found.run(ranked[:size]) for size in SIZES])
    np.testing.assert_allclose(runs, values, atol=2e-5)
    if len(set(np.sign(baselines[0] - baselines[1]))) == 1:
        good, bad = baselines.mean(axis=1)
        expected = (values[0].mean() - bad) / (good - bad)
        assert found.faithfulness(SIZES[0]) == pytest.approx(expected, rel=1e-3)


def test_every_family_is_compared_or_refused(tiny_file):
    for name in REFUSED:
        why = "per-layer inputs" if name == "gemma4" else "through its gates"
        with pytest.raises(ember.EmberError, match=f"circuits in {name}: .* {why}"):
            find_circuit(ember.load(tiny_file(name)), CLEAN, CORRUPT, metric=METRIC)
    compared = {name.replace("_", "-").replace("olmo3", "olmo2") for name, _, _ in CASES}
    with_streams = "qwen4exp", "inkling2_loop"  # test_streams.py has their refusal.
    assert set(FAMILIES) <= {*REFUSED, *compared, *with_streams}


@pytest.mark.parametrize("name", ["gemma3", "olmo2"])
def test_heads_under_one_norm_have_the_same_bits_in_any_company(tiny_file, name):
    model, options = ember.load(tiny_file(name)), {"metric": METRIC, "steps": 7, "n_edges": 60}
    together = find_circuit(model, CLEAN, CORRUPT, **options)
    alone = find_circuit(ember.load(model.path, 3), CLEAN, CORRUPT, memory=1, **options)
    assert table(alone) == table(together)
    assert alone.run(memory=1).tolist() == together.run().tolist()
    assert together.run([]).tolist() == together.corrupt.tolist()
    assert together.run(together.scores) == pytest.approx(together.clean, abs=2e-3)


def test_no_edge_is_the_corrupt_run_and_all_edges_the_clean_one(model, circuit):
    for prompts, values in ((CLEAN, circuit.clean), (CORRUPT, circuit.corrupt)):
        each = zip(prompts, RIGHT, WRONG, strict=True)
        assert values.tolist() == [research.logit_difference(*ids)(model, x) for x, *ids in each]
    assert circuit.run([]).tolist() == circuit.corrupt.tolist()
    assert circuit.faithfulness([0, len(circuit.scores)]) == [0, pytest.approx(1, abs=2e-3)]


def test_the_same_bits_on_any_threads_and_cpu_level(model, circuit):
    for level, threads in zip(cycle(LEVELS), (3, 1, 2, 16, 64)):
        other = load_at(level, model.path, threads=threads)
        again = find_circuit(other, CLEAN, CORRUPT, metric=METRIC, steps=2, n_edges=60)
        assert table(again) == table(circuit)
        assert again.run().tolist() == circuit.run().tolist()


@pytest.mark.cpu_only
def test_the_heads_of_a_matrix_share_one_compiled_plan(tiny_file, monkeypatch):
    lowered, lower = [], program.lower
    monkeypatch.setattr(program, "lower", lambda *given: lowered.append(1) or lower(*given))
    model = ember.load(tiny_file())
    stream = np.ones((2, model.info.hidden_size), np.float32)
    whole = model.piece("0:before_layer", "0:query")(stream, [0, 5])
    lowered.clear()
    for head in range(model.info.n_heads):
        own = model.piece("0:before_layer", "0:query", head)(stream, [0, 5])
        assert own.tobytes() == whole[:, head].tobytes()
    assert (len(lowered), head > 0) == (1, True)


def test_the_same_bits_in_any_company(model):
    """The first two pairs differ from their first token on, and begin alike on each side."""
    clean, corrupt = [IDS[:5], [*IDS[:3], 7], IDS[9:15]], [IDS[5:10], [*IDS[5:8], 7], IDS[9:15]]
    corrupt[2] = [*corrupt[2][:2], 8, *corrupt[2][3:]]
    options = {"metric": research.logit_difference(3, 9), "steps": 2, "n_edges": 80}
    together = find_circuit(model, clean, corrupt, **options)
    values = together.run().tolist()
    alone = find_circuit(model, clean, corrupt, memory=1, **options)
    assert (table(alone), alone.run(memory=1).tolist()) == (table(together), values)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma3", "olmo2", "lfm2"])
def test_circuits_that_run_together_have_their_own_bits(tiny_file, monkeypatch, name):
    """The last time, passes end inside copies of the pairs, and receivers go one by one."""
    model = ember.load(tiny_file(name), 2)
    options = {"metric": research.kl_divergence()}
    found = find_circuit(model, CLEAN, CORRUPT, steps=2, **options)
    sizes = [len(found.scores) * eighths // 8 for eighths in range(9)]

    def values():
        checked = found.validate(CLEAN, CORRUPT, sizes=sizes, random=5, **options)
        assert len(set(checked.random_values[0].flat)) > 256 // 11  # A copy has 11 rows.
        return checked.values.tolist(), checked.random_values.tolist()

    together = values()
    monkeypatch.setattr(pairs.Group, "most_copies", lambda self, wanted: 1)
    assert values() == together
    monkeypatch.setattr(pairs.Group, "most_copies", lambda self, wanted: wanted or 1)
    monkeypatch.setattr(pieces, "_STREAM_VALUES", 1)
    assert values() == together
    assert table(find_circuit(model, CLEAN, CORRUPT, steps=2, **options)) == table(found)


def test_nothing_of_a_circuits_work_waits_for_the_collector(tiny_file):
    gc.disable()
    try:
        gone = weakref.ref(model := ember.load(tiny_file(), 2))
        find_circuit(model, CLEAN, CORRUPT, metric=METRIC, steps=1, n_edges=60).run()
        del model
        assert gone() is None
    finally:
        gc.enable()


def test_a_long_pair_is_scored_in_parts(tiny_file, monkeypatch):
    model, clean = ember.load(tiny_file("gpt2", "f32"), 1), IDS * 4
    corrupt, metric = [*clean[:9], 5, *clean[10:]], research.loss()
    whole = find_circuit(model, clean, corrupt, metric=metric, method="eap")
    monkeypatch.setattr(scoring, "_CHANGES_AT_ONCE", 100_000)
    parted = find_circuit(model, clean, corrupt, metric=metric, method="eap")
    assert table(parted) == pytest.approx(table(whole), abs=1e-6)
    # Together, the edges from the input carry the whole gradient at the embedding.
    site = "0:before_layer"
    change = model.run(corrupt, site)[site] - model.run(clean, site)[site]
    expected = (model.gradients(clean, metric, site)[site] * change).sum()
    total = sum(score for edge, score in whole.scores.items() if edge.startswith("input->"))
    assert total == pytest.approx(expected, rel=1e-3)
    assert whole.run(whole.scores) == pytest.approx(whole.clean, abs=1e-5)


def test_the_circuit_is_the_largest_edges_that_lead_somewhere(circuit):
    sizes = np.abs(list(circuit.scores.values()))
    assert (np.diff(sizes) <= 0).all()
    largest = list(circuit.scores)[:60]
    assert circuit.edges == [edge for edge in largest if edge in circuit.edges]
    assert circuit.run(largest).tolist() == circuit.run().tolist()
    assert {edge.partition("->")[0] for edge in circuit.edges} == {*circuit.nodes} - {"logits"}
    assert circuit.resized(30).faithfulness() == circuit.faithfulness(n_edges=30)
    # Heads 0 to 2 share the first keys and values.
    for head, has_effect in ((2, True), (3, False)):
        values = circuit.run(["input->a0.kv0<v>", f"a0.h{head}->logits"])
        assert (values != circuit.corrupt).any() == has_effect


def test_a_spliced_model_has_the_plain_ones_circuit(model, circuit, tmp_path):
    folder = write_sae(tmp_path / "sae", random_tensors(model.info.hidden_size))
    spliced = model.splice(research.SAE.load(folder))
    found = find_circuit(spliced, CLEAN, CORRUPT, metric=METRIC, steps=2, n_edges=60)
    assert (table(found), found.run().tolist()) == (table(circuit), circuit.run().tolist())
    arguments = [CLEAN[0]], research.logit_difference(3, 9), "1:features"
    [whole] = spliced.gradients_batch(*arguments)
    start = spliced.run(CLEAN[0][:4], ["*:key", "*:value"])
    [later] = spliced.gradients_batch(*arguments, after=[start])
    np.testing.assert_array_equal(later["1:features"], whole["1:features"][4:])


def test_a_circuit_runs_on_other_pairs(circuit):
    other = circuit.on(CLEAN[1], CORRUPT[1], metric=research.logit_difference(RIGHT[1], WRONG[1]))
    assert other.edges == circuit.edges
    assert [*other.clean, *other.run()] == [circuit.clean[1], circuit.run()[1]]


@pytest.mark.parametrize(("name", "n_edges"), [("gpt2", 110), ("gptneox", 102)])
def test_the_graph_has_eap_igs_layout(tiny_file, tmp_path, name, n_edges):
    model = ember.load(tiny_file(name, "f32"), 1)
    found = find_circuit(model, CLEAN, CORRUPT, metric=METRIC, method="eap", n_edges=40)
    found.save_graph(tmp_path / "graph.json")
    saved = json.loads((tmp_path / "graph.json").read_text())
    sizes = {"n_layers": 2, "n_heads": 4, "d_model": 96}
    assert saved["cfg"] == sizes | {"parallel_attn_mlp": name == "gptneox"}
    assert (len(saved["nodes"]), len(saved["edges"])) == (12, n_edges)
    assert [node for node, each in saved["nodes"].items() if each["in_graph"]] == found.nodes
    assert [edge for edge, each in saved["edges"].items() if each["in_graph"]] == found.edges
    assert {edge: each["score"] for edge, each in saved["edges"].items()} == table(found)


def test_the_picture_has_the_nodes_and_a_line_for_each_edge(tiny_file, tmp_path):
    model = ember.load(tiny_file("gpt2", "f32"), 1)
    found = find_circuit(model, CLEAN, CORRUPT, metric=METRIC, method="eap", n_edges=25)
    [axes] = found.plot(tmp_path / "circuit.svg", title="$x$").axes
    assert (len(axes.lines), len(axes.texts)) == (len(found.edges), len(found.nodes))
    gap = found.clean.mean() - found.corrupt.mean()
    dashed = [line.is_dashed() for line in reversed(axes.lines)]
    assert dashed == [found.scores[edge] * gap > 0 for edge in found.edges]
    assert ">$x$<" in (tmp_path / "circuit.svg").read_text()


def test_a_shared_key_or_value_is_drawn_to_the_heads_that_use_it(circuit):
    assert any(".kv" in edge for edge in circuit.edges)
    [axes] = circuit.plot().axes
    assert len(axes.texts) == len(circuit.nodes)
    assert len(axes.lines) > len(circuit.edges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda logits: 0.0}, "function of yours"),
        ({"metric": research.kl_divergence(), "method": "eap"}, "gradient of zero"),
        ({"method": "acdc"}, "eap-ig"),
        ({"method": "eap", "steps": 3}, "steps go with"),
        ({"steps": 0}, "steps"),
        ({"n_edges": 10**6}, "this model has only 126"),
        ({"corrupt": [CORRUPT[0], CLEAN[1], CORRUPT[2]]}, "pair 1: .* the same tokens"),
        ({"corrupt": [CORRUPT[0], CORRUPT[0], CORRUPT[2]]}, "pair 1"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(ember.EmberError, match=message):
        find_circuit(model, CLEAN, **{"corrupt": CORRUPT, "metric": METRIC} | options)


def test_bad_questions(model, circuit, tmp_path):
    flat = circuit.on(CLEAN, CORRUPT, metric=research.logit_difference(3, 3))
    for ask, message in (
        (lambda: circuit.scores["a0.h0->a1.h0<k>"], "names such as .*a0.kv0<k>"),
        (lambda: circuit.run(["m1->m0"]), "m1 is not before m0"),
        (lambda: circuit.run("m0->logits"), "list of names"),
        (lambda: circuit.faithfulness(3, edges=[]), "not both"),
        (lambda: circuit.faithfulness(0.1), "n_edges"),
        (circuit.resized(0).plot, "no path"),
        (flat.faithfulness, "nothing to be faithful to"),
    ):
        with pytest.raises(ember.EmberError, match=message):
            ask()
    assert "m1->m0" not in circuit.scores
    with pytest.warns(UserWarning, match="EAP-IG has no such edges"):
        circuit.save_graph(tmp_path / "graph.json")
