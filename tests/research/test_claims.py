"""The intervals of results, and circuits on held-out pairs."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from job_cases import bits
from scipy import stats

import ember
from ember import EmberError, research
from ember.experiments import Scale
from ember.intervals import Sample
from ember.research.circuits.graph import Graph
from ember.research.circuits.validation import random_circuits

PINNED = Path(__file__).parents[1] / "pinned"
_DRAWS = np.random.RandomState(3)
CLEAN = _DRAWS.randint(10, 300, (18, 5)).tolist()
CORRUPT = [[*ids[:2], ids[2] - 5, *ids[3:]] for ids in CLEAN]
KL = research.kl_divergence()  # Its gaps have one sign, even with random weights.
SOME, OTHERS = (CLEAN[:9], CORRUPT[:9]), (CLEAN[9:], CORRUPT[9:])
METRIC = research.logit_difference(40, 50)


@pytest.fixture(scope="module")
def patched(model):
    return research.patch_sweep(model, *SOME, metric=KL)


@pytest.fixture(scope="module")
def circuit(model):
    return research.find_circuit(model, *SOME, metric=KL, steps=2, n_edges=40)


@pytest.fixture(scope="module")
def checked(circuit):
    return circuit.validate(*OTHERS, metric=KL, sizes=[60, 0, 30, 126], random=4)


def test_patching_has_the_interval_of_the_share_that_it_shows(patched):
    gaps, moved = patched.clean - patched.corrupt, patched.values - patched.corrupt[:, None, None]
    low, high = patched.interval()
    np.testing.assert_array_equal((low, high), Sample(moved, gaps).interval(0.95))
    assert ((low < patched.recovered) & (patched.recovered < high)).all()
    assert (patched.interval(0.5).low > low).all()
    frame = patched.to_frame(mean=True)
    assert [*frame.low, *frame.high] == [*low.flat, *high.flat]
    # Under noise, the table has what is lost.
    frame = replace(patched, direction="noise").to_frame(mean=True)
    np.testing.assert_allclose([frame.low, frame.high], [1 - high.ravel(), 1 - low.ravel()])


def test_a_prompts_own_constant_changes_no_interval(patched):
    own = np.arange(9.0) * 10
    fields = {"clean": patched.clean + own, "corrupt": patched.corrupt + own}
    moved = replace(patched, values=patched.values + own[:, None, None], **fields)
    for name in ("recovered", "change"):
        np.testing.assert_allclose(moved.interval(of=name), patched.interval(of=name), atol=1e-9)


def test_a_row_has_its_interval_and_unpacks_as_before(patched):
    for rows in (patched.top(2), pickle.loads(pickle.dumps(patched.top(2)))):
        [(layer, head, recovered), _], (low, high) = rows, patched.interval()
        assert recovered == patched.recovered[layer, head]
        assert (rows[0].low, rows[0].high) == (low[layer, head], high[layer, head])
        assert repr(rows).split()[:5] == ["layer", "head", "recovered", "low", "high"]


def test_every_mean_over_prompts_has_an_interval(model):
    """Five prompts get Student's, which SciPy can give."""
    clean, corrupt = CLEAN[:5], CORRUPT[:5]
    ablated = research.ablation_sweep(model, clean, metric=METRIC)
    paths = research.path_patch(model, clean, corrupt, metric=METRIC)
    swept = research.sweep(model, clean, [Scale("0:heads", 2), Scale("0:after_mlp", 0)], METRIC)
    parts = research.direct_attribution(model, clean, METRIC)
    for interval, values in (
        (ablated.interval(), ablated.values - ablated.baseline[:, None, None]),
        (ablated.interval(of="baseline"), ablated.baseline),
        (paths.interval(), paths.values - paths.clean[:, None, None]),
        (swept.interval(), swept.values - swept.baseline[:, None]),
        (parts.interval(), parts.heads),
        (parts.interval(of="mlps"), parts.mlps),
    ):
        expected = stats.t.interval(0.95, 4, values.mean(axis=0), stats.sem(values))
        np.testing.assert_allclose(interval, expected, rtol=1e-6)
    assert {"low", "high"} < set(parts.to_frame(mean=True))


def test_head_scores_have_an_interval_over_their_random_prompts(model):
    scores = research.head_scores(model, 6, samples=3)
    runs = model.run_batch(scores.origin.prompts["prompts"], ["1:pattern"])
    rows = np.arange(2, len(runs[0].tokens))
    each = np.array([run["1:pattern"][rows, :, rows - 1].mean(0, np.float64) for run in runs])
    expected = stats.t.interval(0.95, 2, each.mean(axis=0), stats.sem(each))
    np.testing.assert_allclose(np.array(scores.interval(of="previous_token"))[:, 1], expected)
    np.testing.assert_allclose(np.array(scores.interval())[:, 1, 1], expected)


def test_an_edges_interval_is_over_the_pairs_own_scores(model, circuit):
    edges = list(circuit.scores)[:30]
    alone = [
        research.find_circuit(model, *pair, metric=KL, steps=2).scores
        for pair in zip(*SOME, strict=True)
    ]
    each = np.array([[scores[edge] for edge in edges] for scores in alone])
    expected = stats.t.interval(0.95, 8, each.mean(axis=0), stats.sem(each))
    for own in (circuit, circuit.on(CLEAN[9], CORRUPT[9], metric=KL)):
        found = [[end[edge] for edge in edges] for end in own.interval()]
        np.testing.assert_allclose(found, expected, atol=1e-7)
    assert [row.low for row in circuit.top(30)] == found[0]
    assert list(circuit.interval().high)[:30] == edges


def test_what_has_no_interval(model, patched):
    one = research.patch_sweep(model, CLEAN[0], CORRUPT[0], metric=KL)
    assert "low" not in one.to_frame(mean=True)
    for ask, message in (
        (one.interval, "one prompt has no interval"),
        (research.find_circuit(model, CLEAN[0], CORRUPT[0], metric=KL).interval, "one pair has no"),
        (research.logit_lens(model, CLEAN[0]).interval, "no mean over prompts"),
        (lambda: patched.interval(of="heads"), "one of recovered, lost, change"),
        (research.load_result(PINNED / "results/circuit.json").interval, "only the means"),
        (research.load_result(PINNED / "results/head-scores.json").interval, "only the means"),
    ):
        with pytest.raises(EmberError, match=message):
            ask()


def test_a_comparison_says_which_differences_exceed_the_interval(model):
    saved, other = (research.ablation_sweep(model, CLEAN, metric=METRIC) for _ in range(2))
    low, high = saved.interval()
    other.values[:, 1, 2] += 1.01 * (high - saved.change)[1, 2]
    other.values[:, 0, 1] += 0.99 * (low - saved.change)[0, 1]
    found = research.compare_results(saved, other)
    assert found.beyond_interval == ["layer 1, head 2"]
    assert "in 1 component," in found.verdict
    assert found.to_frame().query("beyond_interval").component.tolist() == found.beyond_interval
    assert research.compare_results(saved, saved).beyond_interval == []
    one = research.ablation_sweep(model, CLEAN[0], metric=METRIC)
    assert research.compare_results(one, one).beyond_interval is None


def test_validation_runs_each_size_on_the_new_pairs(circuit, checked):
    held_out = circuit.on(*OTHERS, metric=KL)
    assert checked.faithfulness.tolist() == held_out.faithfulness([60, 0, 30, 126])
    assert checked.connected == [len(circuit.resized(size).edges) for size in checked.sizes]
    assert (checked.faithfulness[1], checked.faithfulness[3]) == (0, pytest.approx(1, abs=1e-3))
    assert checked.random.shape == (4, 4)
    assert (checked.random[[1, 3]] == checked.faithfulness[[1, 3], None]).all()
    assert len({*checked.random[0]}) == 4
    beaten = (checked.random[0] < checked.faithfulness[0]).sum()
    assert checked.p_value[:2].tolist() == [(5 - beaten) / 5, 1]
    low, high = checked.interval()
    assert (low[[0, 2]] < checked.faithfulness[[0, 2]]).all()
    assert (high[[0, 2]] > checked.faithfulness[[0, 2]]).all()
    assert checked.n_seen == 0


def on_a_path(graph, edges):
    """By a search, one edge at a time."""
    pairs = [(s, set(graph.receivers[r].feeds) or {"logits"}, r) for r, s in np.argwhere(edges)]
    reached, read = {0}, {"logits"}
    for _ in graph.senders:
        reached = reached.union(*(fed for sender, fed, _ in pairs if sender in reached))
        read |= {sender for sender, fed, _ in pairs if fed & read}
    kept = [(r, s) for s, fed, r in pairs if s in reached and fed & read]
    return sorted(r * len(graph.senders) + s for r, s in kept)


@pytest.mark.parametrize("name", ["gpt2", "llama3", "gptneox"])
def test_a_control_is_the_shortest_shuffle_that_survives_pruning(tiny_file, name):
    graph, sizes = Graph.of(ember.load(tiny_file(name))), [1, 10, 40]
    found, draws = random_circuits(graph, sizes, 2, 5), np.random.RandomState(np.random.MT19937(5))
    for number in range(2):
        turns = np.full(graph.all_edges.shape, graph.n_edges)
        turns[graph.all_edges] = draws.permutation(graph.n_edges)
        growing = [on_a_path(graph, turns < count) for count in range(graph.n_edges)]
        expected = [next(each for each in growing if len(each) >= size) for size in sizes]
        assert [each.tolist() for each in found[number::2]] == expected
        assert np.flatnonzero(graph.pruned(turns < 30)).tolist() == growing[30]


def test_pairs_that_chose_the_circuit_are_not_called_held_out(circuit):
    """A clean prompt again, a mirror image, and a new prompt with an old baseline."""
    clean, corrupt = [CLEAN[0], CORRUPT[1], CLEAN[9]], [CORRUPT[9], CLEAN[1], CORRUPT[2]]
    found = circuit.validate(clean, corrupt, metric=KL, sizes=30, random=0)
    assert (found.n_seen, found.random.shape) == (2, (1, 0))
    assert "2 of these pairs also chose the circuit" in found._repr_html_()


def test_the_benchmarks_areas(circuit, checked, tmp_path):
    found = circuit.validate(*OTHERS, metric=KL, sizes="mib", random=0)
    assert found.sizes == [0, 0, 0, 1, 2, 6, 12, 25, 63, 126]
    shares = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    assert found.cpr == pytest.approx(np.trapezoid(found.faithfulness, shares))
    assert found.cmd == pytest.approx(np.trapezoid(abs(1 - found.faithfulness), shares))
    found.save(tmp_path / "mib.json")
    assert research.replay(tmp_path / "mib.json").ok
    with pytest.raises(EmberError, match='sizes="mib"'):
        _ = checked.cpr


def test_a_validation_goes_on_from_its_checkpoint(circuit, batches, tmp_path):
    options = {"metric": KL, "sizes": 30, "random": 2, "checkpoint": tmp_path / "c"}
    batches.limit = 9 + 4
    with pytest.raises(KeyboardInterrupt):
        circuit.validate(*OTHERS, memory=1, **options)
    batches.limit, batches[:] = None, []
    resumed = circuit.validate(*OTHERS, **options)
    assert batches == [9, 5]
    assert bits(resumed) == bits(circuit.validate(*OTHERS, **options | {"checkpoint": None}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [127]}, "has only 126"),
        ({"sizes": []}, "at least one"),
        ({"sizes": [0.1]}, "each of sizes"),
        ({"sizes": "all"}, "one of mib"),
        ({"random": -1}, "random"),
        ({"metric": research.logit_difference(3, 3)}, "nothing to be faithful to"),
    ],
)
def test_bad_validations(circuit, batches, options, message):
    with pytest.raises(EmberError, match=message):
        circuit.validate(*OTHERS, **{"metric": KL} | options)
    assert len(batches) <= 1
