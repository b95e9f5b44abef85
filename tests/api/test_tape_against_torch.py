"""The tape against autograd: frozen by frozen/regenerate_tape.py, and figures of GPT-2's."""

import numpy as np
import pytest
import tape_cases as cases
import tiny
from helpers import GPT2, SMOLLM2

import ember
from ember import research
from ember.experiments import Add, Interchange, Zero

PROMPT = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"
MARY, JOHN = 5335, 1757
LEAD = research.logit_difference(MARY, JOHN)
# Rounding in float32 leaves at most 3e-5. The wrong hold or rule gives an error of 0.1 or more.
TOLERANCE = 1e-4


def errors_against_torch(model, name, ids, setting):
    """Each error is a share of the RMS of the site's gradient. Where that is 0, so must it be."""
    frozen, (rule, holds), errors = tiny.frozen(f"tape/{name}"), cases.settings(name)[setting], {}
    tape = model.linearize(ids, rule=rule, hold=holds)
    shapes = {site: tape[site].shape for site in map(str, model.sites)}
    for question, (seeds, at) in cases.questions(name, shapes).items():
        gradients = tape.vjp(seeds, at=at)
        count = len(next(iter(seeds.values())))
        for site, expected in zip(at, frozen[f"{setting}.{question}"], strict=True):
            found = gradients[site]
            assert (found.shape, found.dtype) == ((count, *shapes[site]), np.float32)
            error = np.abs(cases.project(found) - expected).max()
            errors[setting, question, site] = error / max(expected[-1], 1e-30)
    tape.close()
    return errors


def assert_like_torch(model, name, ids):
    errors = {}
    for setting in cases.settings(name):
        errors |= errors_against_torch(model, name, ids, setting)
    print(f"{name}: at worst {max(errors.values()):.1e}, at {max(errors, key=errors.get)}")
    assert not {where: error for where, error in errors.items() if not error < TOLERANCE}


@pytest.mark.parametrize("name", tiny.ALL_CONFIGS)
def test_every_family_with_every_hold_and_rule(tiny_file, name):
    model = ember.load(tiny_file(name, "f32"), **tiny.load_options(name))
    assert_like_torch(model, name, tiny.IDS)


@pytest.mark.real
@pytest.mark.parametrize(("name", "repo"), [("real_gpt2", GPT2), ("real_smollm2", SMOLLM2)])
def test_real_weights_with_every_hold_and_rule(real_file, name, repo):
    assert_like_torch(ember.load(real_file(repo, "f32")), name, tiny.frozen(name)["ids"])


@pytest.fixture(scope="module")
def gpt2(real_file):
    return ember.load(real_file(GPT2, "f32"))


def to_four_places(figure):
    """These figures are from a plain float32 PyTorch model. Half of this is their own rounding."""
    return pytest.approx(figure, abs=1e-4)


def lead(model, experiment=None):
    logits = model.run(PROMPT, experiment=experiment).logits[-1]
    return logits[MARY] - logits[JOHN]


def direct_gradients(model, at):
    """A tape with everything held, and its gradients of Mary's lead over John."""
    tape = model.linearize(PROMPT, hold=cases.HOLDS)
    seed = np.zeros_like(tape["after_logits"])
    seed[-1, [MARY, JOHN]] = 1, -1
    return tape, tape.vjp({"after_logits": seed}, at=at)


@pytest.mark.real
@pytest.mark.parametrize(
    ("setting", "norm"),
    [
        ("free", 5.4756),
        ("relp", 6.1173),
        ("norms", 5.9728),
        ("patterns", 3.2493),
        ("mlps", 6.2381),
        ("held", 3.7984),
    ],
)
def test_gpt2s_gradient_of_a_direction_in_the_stream(gpt2, setting, norm):
    rule, holds = cases.SETTINGS[setting]
    tape = gpt2.linearize(PROMPT, rule=rule, hold=holds)
    seed = np.zeros_like(tape["8:after_layer"])
    seed[-1] = np.subtract(*gpt2.weights.rows("token_embd.weight", [MARY, JOHN]))
    gradient = tape.vjp({"8:after_layer": seed}, at=["4:after_layer"])["4:after_layer"]
    assert np.linalg.norm(gradient) == to_four_places(norm)


@pytest.mark.real
def test_gpt2s_direct_edges_add_up_to_the_logit_difference(gpt2):
    neurons, biases = [f"{layer}:neurons" for layer in range(12)], {}
    biases["before_logits"] = gpt2.weights["output_norm.bias"]
    for layer in range(12):
        own = f"blk.{layer}.{{}}.bias".format
        biases[f"{layer}:attention_input"] = gpt2.weights[own("attn_norm")]
        biases[f"{layer}:value"] = gpt2.weights[own("attn_qkv")].reshape(3, 12, 64)[2]
        biases[f"{layer}:after_attention"] = gpt2.weights[own("attn_output")]
        biases[f"{layer}:after_mlp"] = gpt2.weights[own("ffn_down")]
    tape, gradients = direct_gradients(gpt2, ["0:before_layer", *neurons, *biases])
    groups = [{site: tape[site] for site in sites} for sites in (["0:before_layer"], neurons)]
    terms = [
        sum(np.sum(gradients[site] * values, dtype=np.float64) for site, values in group.items())
        for group in (*groups, biases)
    ]
    assert terms == to_four_places([1.0220, 4.1018, -1.7871])
    assert sum(terms) == to_four_places(lead(gpt2))


@pytest.mark.real
@pytest.mark.parametrize(
    ("site", "neuron", "edge", "free"),
    [("5:neurons", 1319, 0.2822, -0.1319), ("0:neurons", 1457, 0.1442, -0.4183)],
)
def test_a_gpt2_neurons_edge_and_the_effect_of_zeroing_it(gpt2, site, neuron, edge, free):
    tape, gradients = direct_gradients(gpt2, [site])
    assert (tape[site] * gradients[site])[4, neuron] == to_four_places(edge)
    zeroed = lead(gpt2, Zero(site, neurons=[neuron], positions=[4]))
    assert zeroed - lead(gpt2) == to_four_places(free)


@pytest.mark.real
def test_interchanging_half_of_gpt2s_stream(gpt2):
    source = gpt2.run(PROMPT.replace(", John", ", Mary"), ["8:after_layer"])
    edit = Interchange("8:after_layer", np.eye(384, 768), source)
    assert lead(gpt2, edit) == to_four_places(-0.8591)


@pytest.mark.real
def test_fitting_a_vector_in_gpt2_takes_the_steps_of_torchs_adam(gpt2):
    edit = Add("8:after_layer", np.zeros(768), positions=-1)
    history = research.fit(gpt2, [PROMPT], [edit], LEAD, steps=40, rate=0.04).history
    assert [history[n] for n in (0, 1, 10)] == to_four_places([3.3367, 3.5895, 5.7483])
    assert history[40] == pytest.approx(12.756, abs=1e-3)


@pytest.mark.real
def test_a_row_of_gpt2s_jacobian_lens(gpt2):
    tape = gpt2.linearize(PROMPT + " Mary, and then they both walked home together.")
    seed, valid = np.zeros_like(tape["11:after_layer"]), slice(16, -1)
    seed[valid, 0] = 1
    row = tape.vjp({"11:after_layer": seed}, at=["8:after_layer"])["8:after_layer"][valid].mean(0)
    assert [np.linalg.norm(row), *row[:2]] == to_four_places([1.2986, 0.9709, -0.0370])
