"""A Patch keeps only the rows that it uses, and still agrees with files that stored all of them."""

import base64
import inspect
import json
from typing import Unpack

import pytest
import tiny
from helpers import assert_same_bits

from ember import experiments, research
from ember.experiments import Edits, Job, Patch, Replace
from ember.experiments.patch import whole_runs
from ember.experiments.signatures import with_keywords

SITE, CLEAN, OTHER = "0:after_mlp", tiny.IDS[:9], tiny.IDS[10:19]
METRIC = research.logit_difference(3, 5)


def stored(rows):
    return {"shape": list(rows.shape), "f32_base64": base64.b64encode(rows.tobytes()).decode()}


def test_it_describes_only_the_rows_that_it_uses(model):
    run = model.run(CLEAN, [SITE])
    [described] = Edits(Patch(SITE, run, positions=[-1, 2])).parameters()["edits"]
    captures = {SITE: stored(run[SITE][[2, 8]])}
    assert described["run"] == {"tokens": CLEAN, "captures": captures, "captured_positions": [2, 8]}


def test_a_job_is_still_identified_by_the_whole_run(model):
    """Stored checkpoints and extractions hold a hash of this text."""
    run = model.run(CLEAN, [SITE])
    patch, whole = Patch(SITE, run, positions=2), {SITE: stored(run[SITE])}
    run[SITE][2] = 0
    own = {"tokens": CLEAN, "captures": whole, "captured_positions": None}
    expected = {"kind": "patch", "site": SITE, "positions": [2], "run": own}
    assert json.dumps(Job(model, patch).describe()["parameters"]["edits"]) == json.dumps([expected])


@pytest.mark.parametrize("positions", [None, [4]])
def test_changing_the_run_changes_only_later_patches(model, positions):
    run = model.run(CLEAN, [SITE])
    old, before = run[SITE].copy(), Patch(SITE, run, positions=positions)
    run[SITE][4] += 1
    for patch, rows in (before, old), (Patch(SITE, run, positions=positions), run[SITE]):
        by_hand = Replace(SITE, rows, positions=positions, axes="all")
        assert_same_bits(*(model.run(OTHER, experiment=edit).logits for edit in (patch, by_hand)))


def test_files_with_whole_runs_replay(model, tmp_path):
    run = model.run(CLEAN, [SITE])
    variants = [Patch(SITE, run, positions=at) for at in (2, -1)]
    sweep = research.sweep(model, [OTHER], variants, METRIC, variants[0])
    with whole_runs():
        sweep.save(old := tmp_path / "old.json")
        manifest = model.run(OTHER, experiment=variants, record=True).manifest
    sweep.save(new := tmp_path / "new.json")
    assert new.stat().st_size < old.stat().st_size - 3 * 8 * run[SITE][0].nbytes
    for file in old, new:
        assert research.replay(file, model)
        assert research.replay(file, model, variants=variants, experiment=variants[0])
    assert research.compare_results(old, new)
    assert research.replay(manifest, model)
    assert research.replay(manifest, model, experiment=variants)
    assert not research.replay(old, model, variants=variants[::-1])


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("Zero", ""),
        ("Scale", "factor"),
        ("Noise", "scale seed"),
        ("Patch", "run keep"),
        ("LowRank", "basis weight bias"),
        ("Interchange", "basis run"),
        ("Add", "array axes relative"),
        ("Cap", "array ceiling axes"),
        ("Replace", "array axes at_first"),
        ("ProjectOut", "array axes subspace fraction"),
    ],
)
def test_every_edit_shows_its_real_signature(name, own):
    parameters = inspect.signature(getattr(experiments, name)).parameters
    assert list(parameters) == f"site {own} heads streams neurons positions phase".split()
    assert (parameters["heads"].kind.name, parameters["heads"].default) == ("KEYWORD_ONLY", None)


def test_a_function_can_show_its_keywords_too():
    @with_keywords
    def ablation(site, **where: "Unpack[experiments.Where]"): ...

    assert (
        " ".join(inspect.signature(ablation).parameters)
        == "site heads streams neurons positions phase"
    )
