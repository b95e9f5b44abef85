import json

import numpy as np
import pytest
from helpers import Probe, assert_same_bits
from tiny import IDS

import ember
from ember.experiments import Add, Edits, ProjectOut, Replace, Scale, Zero
from ember.research import mean_ablation, mean_activations, replay

PROMPT = IDS[:9]
RANDOM = np.random.default_rng(0)


def random(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def edited(model, edit):
    """The site without the edit, and with it."""
    runs = (model.run(PROMPT, [edit.site], experiment=each) for each in (None, Edits([edit])))
    return [run[edit.site] for run in runs]


def test_zero_and_scale_touch_only_what_is_chosen(model):
    before, after = edited(model, Zero("1:heads", heads=[4, 1], positions=[7, 2]))
    for position in (2, 7):
        before[position, [1, 4]] = 0
    assert_same_bits(after, before)

    before, after = edited(model, Scale("0:neurons", -0.3, neurons=[5, 150]))
    before[:, [5, 150]] *= np.float32(-0.3)
    assert_same_bits(after, before)


ROW, HEAD, CAPTURE, TWO_ROWS = random(6, 16), random(16), random(9, 6, 16), random(2, 1, 16)


@pytest.mark.parametrize(
    ("array", "where", "index", "expected"),
    [
        (ROW, {}, np.s_[:], ROW),
        (ROW[None], {}, np.s_[:], ROW),
        (1.5, {"heads": 2}, np.s_[:, 2], 1.5),
        (HEAD, {"heads": [3]}, np.s_[:, 3], HEAD),
        (ROW, {"heads": [3]}, np.s_[:, 3], ROW[3]),
        (ROW[:2], {"heads": [5, 0]}, np.s_[:, [5, 0]], ROW[:2]),
        (CAPTURE, {}, np.s_[:], CAPTURE),
        (CAPTURE, {"heads": [3], "positions": [4]}, np.s_[4, 3], CAPTURE[4, 3]),
        (CAPTURE, {"neurons": [7]}, np.s_[..., 7], CAPTURE[..., 7]),
        (TWO_ROWS, {"heads": [3], "positions": [8, 1]}, np.s_[[8, 1], 3], TWO_ROWS[:, 0]),
    ],
)
def test_every_shape_of_array(model, array, where, index, expected):
    before, after = edited(model, Replace("1:heads", array, **where))
    before[index] = expected
    assert_same_bits(after, before)
    before, after = edited(model, Add("1:heads", array, **where))
    before[index] += expected
    assert_same_bits(after, before)


@pytest.mark.parametrize(
    ("site", "shape"), [("1:mid_layer", (96,)), ("0:heads", (16,)), ("0:heads", (6, 16))]
)
def test_projecting_out(model, site, shape):
    direction = 7 * random(*shape)
    before, after = (
        x.reshape(-1, direction.size) for x in edited(model, ProjectOut(site, direction))
    )
    unit = direction.ravel() / np.linalg.norm(direction)
    np.testing.assert_allclose(after, before - np.outer(before @ unit, unit), atol=1e-5)
    assert np.abs(before @ unit).max() > 1e3 * np.abs(after @ unit).max()


def test_patching_every_layer_gives_the_other_run(model):
    other = model.run(IDS[20:29], ["0:after_layer"])
    edits = Edits(Replace("0:after_layer", other["0:after_layer"]))
    assert_same_bits(model.run(PROMPT, experiment=edits).logits, other.logits)


def test_a_pattern_is_replaced_in_any_company(model):
    pattern = model.run(IDS[20:29], ["1:pattern"])["1:pattern"]
    edits = Edits([Replace("1:pattern", pattern, heads=[2], positions=[3, 8])])
    alone = model.run(PROMPT, ["1:pattern"], experiment=edits)
    assert_same_bits(alone["1:pattern"][8, 2], pattern[8, 2])
    assert_same_bits(model.run_batch([IDS, PROMPT], experiment=edits)[1].logits, alone.logits)


def test_edits_apply_in_order_and_are_counted(model):
    edits = Edits(
        [
            Add("0:after_mlp", 1),
            Scale("0:after_mlp", 2),
            Zero("*:heads", heads=[0], phase="decode"),
            Zero("1:neurons", positions=[3, 10]),
        ]
    )

    def by_hand(event, values):
        if event.site == "0:after_mlp":
            values[...] = (values + 1) * 2
        elif event.site.stage == "heads":
            values[:, 0] *= event.phase == "prefill"
        else:
            values[np.isin(event.positions, [3, 10])] = 0

    probe = Probe(["0:after_mlp", "*:heads", "1:neurons"], by_hand)
    ours, theirs = (model.complete(PROMPT, 4, logprobs=0, experiment=e) for e in (edits, probe))
    assert ours.logprobs.tolist() == theirs.logprobs.tolist()
    assert edits.firings == [4, 4, 2 * 3, 2]
    model.complete_batch([PROMPT] * 3, 4, experiment=edits)
    assert edits.firings == [12, 12, 18, 6]


def test_an_edit_that_never_fires_is_reported(model):
    late = Zero("after_logits", positions=[1])
    edits = Edits([Zero("1:heads"), late])
    with pytest.warns(UserWarning, match=r"Zero\('after_logits', positions=\[1\]\) never fired"):
        model.run(PROMPT, experiment=edits)
    assert edits.unfired == [late]


def test_generation_goes_on_past_a_capture(model):
    edits = Edits(Replace("1:heads", CAPTURE))
    assert len(model.complete(PROMPT, 3, experiment=edits).tokens) == 3
    assert edits.firings == [1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Zero("0:heads", heads=[6]), "no head 6, only 0 to 5"),
        (lambda: Zero("0:key", heads=[2], phase="decode"), "no head 2, only 0 to 1"),
        (lambda: Zero("0:neurons", neurons=160), "no neuron 160"),
        (lambda: Zero("0:after_mlp", heads=[0]), "has no heads"),
        (lambda: Zero("0:heads", heads=[-1]), "at least 0"),
        (lambda: Zero("0:heads", positions=[]), "at least one"),
        (lambda: Zero("0:heads", phase="later"), "prefill, decode"),
        (lambda: Zero("9:heads"), "0 to 1"),
        (lambda: Scale("0:heads", float("nan")), "finite"),
        (lambda: Add("0:after_mlp", random(95)), r"shape \(95,\).*\(96,\)"),
        (lambda: Add("0:after_mlp", "text"), "needs an array"),
        (lambda: Add("0:after_mlp", random(1, 1, 96)), "cannot use"),
        (lambda: Replace("0:after_mlp", random(5, 96)), "0 to 4, but not 8"),
        (lambda: Replace("0:after_mlp", random(5, 96), positions=[6]), "0 to 4, but not 6"),
        (lambda: ProjectOut("0:after_mlp", np.zeros(96)), "not zero"),
        (lambda: "0:heads", "a list of edits"),
    ],
)
def test_bad_edits(model, make, message):
    with pytest.raises(ember.EmberError, match=message):
        model.run(PROMPT, experiment=Edits([make()]))


def test_edits_replay_from_the_manifest_alone(model, tmp_path):
    vector = random(96)
    edits = Edits(
        [
            Zero("0:heads", heads=[1]),
            Scale("*:after_mlp", 0.5, phase="decode"),
            Add("0:after_layer", vector, positions=[2]),
            Replace("1:heads", CAPTURE, heads=[2]),
            ProjectOut("before_logits", vector),
        ]
    )
    vector[:] = 0  # An edit has its own copy.
    path = tmp_path / "run.json"
    model.complete(PROMPT, 3, experiment=edits, record=True).manifest.save(path)
    assert replay(path)

    stored = json.loads(path.read_text())
    experiment = stored["execution"]["experiment"]
    assert experiment["firings"] == [3, 4, 1, 1, 3]
    experiment["parameters"]["edits"][2]["positions"] = [3]
    path.write_text(json.dumps(stored))
    assert replay(path).site == "0:after_layer"
    experiment["parameters"]["edits"][2]["array"]["shape"] = [5]
    path.write_text(json.dumps(stored))
    with pytest.raises(ember.EmberError, match="parameters is damaged"):
        replay(path)


def test_means(model):
    prompts = [IDS[i : i + 40] for i in range(12)]  # More than one pass.
    values = np.stack([model.run(p, ["1:heads"])["1:heads"] for p in prompts]).astype(np.float64)
    for by_position, axes in ((False, (0, 1)), (True, 0)):
        mean = mean_activations(
            model, prompts, ["1:heads"], by_position, first_position="included"
        )["1:heads"]
        np.testing.assert_allclose(mean, values.mean(axes), atol=1e-6)
    [edit] = mean_ablation(model, prompts, "1:heads", heads=[2], first_position="included")
    np.testing.assert_allclose(edited(model, edit)[1][5, 2], values.mean((0, 1))[2], atol=1e-6)
    with pytest.raises(ember.EmberError, match="prompt 1 has 3"):
        mean_activations(model, [PROMPT, IDS[:3]], ["0:heads"], by_position=True)
