"""Figures that would look plausible and mean nothing: each is refused, or marked as absent."""

import json
from pathlib import Path

import numpy as np
import pytest
from tiny import IDS

import ember
from ember import research
from ember.research import ablation_sweep, find_circuit, patch_sweep

GOOD, BAD = [5, 6, 7, 8], [5, 9, 7, 8]
METRIC = research.logit_difference(3, 4)
NO_CHANGE = "would replace every value with itself"


def pairs(n_right, n_swapped):
    """A swapped pair has the opposite gap."""
    return [GOOD] * n_right + [BAD] * n_swapped, [BAD] * n_right + [GOOD] * n_swapped


@pytest.mark.parametrize("job", [patch_sweep, research.attribution_patching])
@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_gaps_that_cancel_give_changes_and_no_shares(model, tmp_path, job, direction):
    sweep = job(model, *pairs(3, 2), "residual", metric=METRIC, direction=direction, layers=0)
    with pytest.raises(ember.EmberError, match=r"cancel.* in pair 3 \S+, pair 4 \S+[,.] "):
        _ = sweep.recovered
    unpatched = sweep.corrupt if direction == "denoise" else sweep.clean
    np.testing.assert_allclose(sweep.change[0], sweep.values.mean(0)[0] - unpatched.mean(), 0, 1e-9)
    assert np.isfinite(sweep.recovered_by_prompt).all()
    sweep.save(tmp_path / "sweep.json")
    loaded = research.load_result(tmp_path / "sweep.json")
    assert loaded.top(1)[0].change == sweep.change[0, 1]
    assert "gaps cancel" in loaded._repr_html_()


def test_gaps_that_cancel_give_no_faithfulness(model):
    circuit = find_circuit(model, *pairs(3, 2), metric=METRIC, method="eap")
    with pytest.raises(ember.EmberError, match=r"cancel.* pair 3 \S+, pair 4 "):
        circuit.faithfulness()
    assert circuit.run([]).tolist() == circuit.corrupt.tolist()


def test_a_few_pairs_that_the_model_gets_wrong_are_no_obstacle(model):
    sweep = patch_sweep(model, *pairs(7, 3), "residual", metric=METRIC, layers=0)
    assert sweep.recovered[0] == pytest.approx([0, 1, 0, 0])
    circuit = find_circuit(model, *pairs(7, 3), metric=METRIC, method="eap")
    assert circuit.faithfulness(len(circuit.scores)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("command", ["patch", "attribution-patch", "circuit"])
def test_a_command_writes_what_it_can_and_then_refuses_the_share(cli, model, command):
    rows = [{"clean": a, "corrupt": b} for a, b in zip(*pairs(3, 2), strict=True)]
    lines = (json.dumps(row | {"right": [3], "wrong": [4]}) for row in rows)
    Path("in.jsonl").write_text("\n".join(lines))
    flags = "--input", "in.jsonl", "--json", "o.json", "--html", "o.html"
    code, out, err = cli(*flags, prefix=(command, "-m", model.path))
    assert (code, "gaps cancel" in err, Path("o.html").exists()) == (1, True, True)
    assert "recovered" not in out
    assert "faithfulness" not in out
    figures = json.loads(Path("o.json").read_text())
    assert (figures.get("recovered"), figures.get("sizes", [])) == (None, [])
    assert figures["clean"][0] == METRIC(model, GOOD)


@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        (GOOD, {"ablation": "position_mean"}),
        (GOOD, {"ablation": "position_mean", "over": "mlp", "mean_of": [GOOD]}),
        ([GOOD, GOOD], {"ablation": "position_mean"}),
        ([GOOD, BAD], {"ablation": "position_mean", "positions": 0}),
        (GOOD, {"ablation": "mean", "positions": 0}),
        (GOOD[:2], {"ablation": "mean"}),
        (GOOD[:1], {"ablation": "mean", "first_position": "included"}),
        ([GOOD, BAD], {"ablation": "resample", "positions": 0}),
    ],
)
def test_an_ablation_that_changes_nothing_is_refused(model, prompts, options):
    with pytest.raises(ember.EmberError, match=NO_CHANGE):
        ablation_sweep(model, prompts, metric=METRIC, **options)


@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        (GOOD, {"ablation": "position_mean", "mean_of": [BAD]}),
        ([GOOD, BAD], {"ablation": "position_mean", "positions": [0, 1]}),
        (GOOD[:3], {"ablation": "mean"}),
        (GOOD[:2], {"ablation": "mean", "first_position": "included"}),
        ([GOOD, BAD], {"ablation": "resample", "positions": -1}),
    ],
)
def test_the_nearest_ablations_that_change_something(model, prompts, options):
    assert ablation_sweep(model, prompts, metric=METRIC, layers=0, **options).change.all()


def test_two_images_are_not_the_same_tokens(model):
    rows = np.random.default_rng(0).standard_normal((2, 3, 96), np.float32)
    prompts = [[[5], each] for each in rows]
    assert ablation_sweep(model, prompts, metric=METRIC, ablation="position_mean").change.all()


def test_other_means_by_position_that_would_leave_rows_alone(model, cli):
    with pytest.raises(ember.EmberError, match="would ablate nothing"):
        research.mean_ablation(model, GOOD, "0:heads", by_position=True)
    options = {"metric": research.log_probability([[3, 4]]), "ablation": "position_mean"}
    with pytest.raises(ember.EmberError, match="give the positions 0 to 3"):
        ablation_sweep(model, [GOOD, BAD], **options)
    assert ablation_sweep(model, [GOOD, BAD], positions=range(4), **options).change.all()
    flags = "-p", GOOD, "--ids", "--right", 3, "--wrong", 4, "--ablation", "position_mean"
    code, _, err = cli(*flags, prefix=("ablate", "-m", model.path))
    assert (code, NO_CHANGE in err, "--mean-of" in err) == (1, True, True)


def test_a_head_that_a_layer_lacks_is_in_no_table(tiny_file, tmp_path):
    model = ember.load(tiny_file("qwen35"))
    found = research.direct_attribution(model, IDS[:4], METRIC)
    counts = [model.site_shape(site)[0] for site in model.expand_sites(["*:heads"])]
    assert len(set(counts)) > 1
    assert np.isfinite(found.heads[0]).sum(axis=1).tolist() == counts
    rows = found.top(1000)
    assert sum(row.part == "head" for row in rows) == sum(counts)
    assert sum(row.value for row in rows) == pytest.approx(found.total[0])
    found.save(tmp_path / "parts.json")
    assert research.replay(tmp_path / "parts.json")


def test_the_default_circuit_grows_until_it_has_a_path(model, monkeypatch):
    monkeypatch.setattr("ember.research.jobs.find_circuit.DEFAULT_EDGES", 1)
    circuit = find_circuit(model, GOOD, BAD, metric=METRIC)
    assert circuit.edges
    assert not circuit.resized(circuit.n_edges // 2).edges


def test_attention_that_is_parked_at_position_0_is_no_heads_score(model):
    scores = research.head_scores(model, 2, samples=1, add_bos=False)
    [ids] = scores.origin.prompts["prompts"]
    pattern = model.run(ids, ["1:pattern"])["1:pattern"].astype(np.float64)
    assert scores.duplicate_token[1].tolist() == pattern[3, :, 1].tolist()
    assert scores.previous_token[1].tolist() == ((pattern[2, :, 1] + pattern[3, :, 2]) / 2).tolist()
