"""`ember.torch` against the same edits as hooks in transformers. It runs only where both are."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
from gradient_cases import seeded

import ember
from ember.experiments import Add, Cap, Interchange, LowRank, ProjectOut, Replace, Scale

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

# The first and the last have a common start, which ember computes once.
PROMPTS = [tiny.IDS[:11], tiny.IDS[20:31], tiny.IDS[:6] + tiny.IDS[40:45]]
SOURCE = tiny.IDS[50:61]
SITE, WIDTH, N_HEADS, HEAD_SIZE, N_NEURONS = "0:after_layer", 96, 6, 16, 160


def leaf(name, *shape, dtype=torch.float32):
    return torch.tensor(seeded(name, *shape), dtype=dtype, requires_grad=True)


def orthonormal(rank, dtype=torch.float32):
    basis = np.linalg.qr(seeded("basis", WIDTH, rank).astype(np.float64))[0].T
    return torch.tensor(basis, dtype=dtype, requires_grad=True)


def unit(direction):
    return direction / direction.norm()


def only_at(rows, change):
    """A hook that changes some rows, and leaves the others."""
    is_chosen = torch.zeros(len(SOURCE), 1, dtype=torch.bool)
    is_chosen[rows] = True
    return lambda h: torch.where(is_chosen, change(h), h)


class Both:
    """The tiny llama in ember and in transformers. A hook maps a site's rows to new ones."""

    def __init__(self, path):
        from regenerate import make_tiny
        from taps import Taps

        from ember.torch import logits

        model, peer = ember.load(path), make_tiny("llama").requires_grad_(False)
        self.model, self.source = model, model.run(SOURCE, [SITE])
        self.source_rows = torch.from_numpy(Taps(peer, SOURCE).values[SITE])
        self.ours = lambda edits, prompts=PROMPTS: logits(model, prompts, edits)
        self.theirs = lambda hooks, prompts=PROMPTS: torch.stack(
            [Taps(peer, ids, hooks).logits[-1] for ids in prompts]
        )

    def assert_alike(self, edits, hooks, tensors):
        assert_same_gradients(self.ours(edits), self.theirs(hooks), tensors)


@pytest.fixture(scope="module")
def both(tiny_file):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tiny.FROZEN)
        return Both(tiny_file("llama", "f32"))


def loss_of(logits):
    """It is not linear, and it treats each prompt differently."""
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) + 7)


def assert_close(found, expected):
    """Both sides round in float32, which leaves errors of about 1e-6 of the largest element."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).abs().max() < 2e-5 * expected.abs().max()


def assert_same_gradients(ours, theirs, tensors):
    assert_close(ours, theirs)
    gradients = [
        torch.autograd.grad(loss_of(x), tensors, retain_graph=True) for x in (ours, theirs)
    ]
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected)


def test_add_and_replace_with_one_row_or_one_for_each_position(both):
    row, rows = leaf("row", WIDTH), leaf("rows", len(SOURCE), WIDTH)
    both.assert_alike([Add(SITE, row)], {SITE: lambda h: h + row}, [row])
    both.assert_alike([Add(SITE, rows)], {SITE: lambda h: h + rows}, [rows])
    hooks = {SITE: only_at([-1], lambda h: h + row)}
    both.assert_alike([Add(SITE, row, positions=-1)], hooks, [row])
    hooks = {SITE: only_at([2, 8], lambda h: row)}
    both.assert_alike([Replace(SITE, row, positions=[2, 8])], hooks, [row])
    hooks = {SITE: only_at([8, 2], lambda h: rows)}
    both.assert_alike([Replace(SITE, rows, positions=[8, 2])], hooks, [rows])


def test_add_at_chosen_heads(both):
    rows = leaf("heads", 2, HEAD_SIZE)
    hooks = {"0:heads": lambda h: h.index_add(1, torch.tensor([4, 1]), rows.expand(len(h), -1, -1))}
    both.assert_alike([Add("0:heads", rows, heads=[4, 1])], hooks, [rows])


def test_relative_add(both):
    v = leaf("direction", WIDTH)
    hooks = {SITE: lambda h: h + 0.4 * h.norm(dim=-1, keepdim=True) * unit(v)}
    both.assert_alike([Add(SITE, v, relative=0.4)], hooks, [v])


@pytest.mark.parametrize("fraction", [1, 0.3])
def test_project_out(both, fraction):
    v = leaf("direction", WIDTH)
    hooks = {SITE: lambda h: h - fraction * torch.outer(h @ unit(v), unit(v))}
    both.assert_alike([ProjectOut(SITE, v, fraction=fraction)], hooks, [v])


def projector(rows):
    """The matrix that projects on the span of some rows, which need not be orthonormal."""
    return rows.T @ torch.linalg.solve(rows @ rows.T, rows)


def test_project_out_a_subspace(both):
    rows = leaf("directions", 3, WIDTH)
    hooks = {SITE: lambda h: h - h @ projector(rows)}
    both.assert_alike([ProjectOut(SITE, rows, subspace=True)], hooks, [rows])


def test_directions_in_each_head(both):
    v, w = leaf("direction", HEAD_SIZE), leaf("other", HEAD_SIZE)

    def hook(h):
        h = h + 0.4 * h.norm(dim=-1, keepdim=True) * unit(v)
        return h - (h @ unit(w)).relu()[..., None] * unit(w)

    edits = [Add("0:heads", v, relative=0.4), Cap("0:heads", w, 0)]
    both.assert_alike(edits, {"0:heads": hook}, [v, w])


def test_cap(both):
    v, capped = leaf("direction", WIDTH), []

    def cap(h):
        excess = (h @ unit(v) - 0.1).relu()
        capped.extend((excess > 0).tolist())
        return h - torch.outer(excess, unit(v))

    both.assert_alike([Cap(SITE, v, 0.1)], {SITE: cap}, [v])
    assert set(capped) == {False, True}


def test_masks_of_heads_and_of_neurons(both):
    heads, neurons = leaf("heads", N_HEADS), leaf("neurons", N_NEURONS)
    with torch.no_grad():  # What a mask has removed still gives it a gradient.
        heads[2] = neurons[::5] = 0
    edits = [Scale("0:heads", heads), Scale("1:neurons", neurons)]
    hooks = {"0:heads": lambda h: h * heads[:, None], "1:neurons": lambda h: h * neurons}
    both.assert_alike(edits, hooks, [heads, neurons])


def test_interchange(both):
    basis = orthonormal(5)
    hooks = {SITE: lambda h: h + (both.source_rows - h) @ basis.T @ basis}
    both.assert_alike([Interchange(SITE, basis, both.source)], hooks, [basis])


def test_a_basis_that_is_no_longer_orthonormal_stands_for_its_span(both):
    basis = orthonormal(5)
    edits = [Interchange(SITE, basis, both.source)]
    with torch.no_grad():  # This is what an optimiser's step does.
        basis += 0.05 * leaf("step", 5, WIDTH)
    hooks = {SITE: lambda h: h + (both.source_rows - h) @ projector(basis)}
    both.assert_alike(edits, hooks, [basis])


@pytest.mark.parametrize("kind", ["interchange", "low-rank", "project-out"])
def test_logits_have_the_bits_of_a_run_with_any_basis(both, kind):
    rows = leaf("directions", 40, WIDTH)
    edit = {
        "interchange": lambda: Interchange(SITE, rows, both.source),
        "low-rank": lambda: LowRank(SITE, rows, bias=np.ones(40)),
        "project-out": lambda: ProjectOut(SITE, rows, subspace=True),
    }[kind]()
    expected = [both.model.run(ids, experiment=edit).logits[-1] for ids in PROMPTS]
    assert both.ours([edit]).detach().numpy().tobytes() == np.array(expected).tobytes()


def low_rank(basis, weight, bias):
    return lambda h: h + (h @ weight.T + bias - h @ basis.T) @ basis


def test_low_rank(both):
    arrays = [orthonormal(3), leaf("weight", 3, WIDTH), leaf("bias", 3)]
    hooks = {SITE: only_at([3, -1], low_rank(*arrays))}
    both.assert_alike([LowRank(SITE, *arrays, positions=[3, -1])], hooks, arrays)


def test_each_edit_at_one_site_gets_the_gradient_just_after_itself(both):
    row, mask, v = leaf("row", WIDTH), leaf("mask", WIDTH), leaf("direction", WIDTH)

    def hook(h):
        h = (h + row) * mask
        return h - torch.outer(h @ unit(v), unit(v))

    edits = [Add(SITE, row), Scale(SITE, mask), ProjectOut(SITE, v)]
    both.assert_alike(edits, {SITE: hook}, [row, mask, v])


def test_a_gradient_passes_through_later_edits(both):
    row, basis = leaf("row", WIDTH), orthonormal(5)
    arrays = [basis, leaf("weight", 5, WIDTH), leaf("bias", 5)]
    edits = [Add("0:mid_layer", row), Interchange(SITE, basis, both.source)]
    edits += [LowRank("1:mlp_input", *arrays), Add("1:after_mlp", seeded("fixed", WIDTH))]
    hooks = {
        "0:mid_layer": lambda h: h + row,
        SITE: lambda h: h + (both.source_rows - h) @ basis.T @ basis,
        "1:mlp_input": low_rank(*arrays),
        "1:after_mlp": lambda h: h + torch.from_numpy(seeded("fixed", WIDTH)),
    }
    both.assert_alike(edits, hooks, [row, *arrays])


def test_a_tensor_in_two_edits_or_at_two_sites_gets_the_sum(both):
    v = leaf("direction", WIDTH)
    hooks = {SITE: lambda h: h + v, "1:mlp_input": lambda h: h * v}
    both.assert_alike([Add(SITE, v), Scale("1:mlp_input", v)], hooks, [v])
    hooks = dict.fromkeys(["0:after_mlp", "1:after_mlp"], lambda h: h + v)
    both.assert_alike([Add("*:after_mlp", v)], hooks, [v])


def test_a_tensor_that_is_computed_from_others(both):
    """The rows are a transposed view, so they are not contiguous either."""
    left, right = leaf("left", WIDTH, 2), leaf("right", 2, len(SOURCE))
    rows = (left @ right).tanh().T
    both.assert_alike([Add(SITE, rows)], {SITE: lambda h: h + rows}, [left, right])


def test_float64_tensors_get_float64_gradients(both):
    row, basis = leaf("row", WIDTH, dtype=torch.float64), orthonormal(4, torch.float64)
    edits = [Add("0:mid_layer", row), Interchange(SITE, basis, both.source)]
    hooks = {
        "0:mid_layer": lambda h: h + row.float(),
        SITE: lambda h: h + (both.source_rows - h) @ (basis.T @ basis).float(),
    }
    both.assert_alike(edits, hooks, [row, basis])


def test_prompts_of_different_lengths(both):
    row, prompts = leaf("row", WIDTH), [tiny.IDS[:3], tiny.IDS, tiny.IDS[9:10], tiny.IDS[:3]]
    ours, theirs = both.ours([Add(SITE, row)], prompts), both.theirs({SITE: row.add}, prompts)
    assert_same_gradients(ours, theirs, [row])


def test_edits_follow_an_optimiser_that_changes_their_tensors_in_place(both):
    def trained(forward_with):
        row, mask = leaf("row", WIDTH), leaf("mask", N_NEURONS)
        optimiser = torch.optim.SGD([row, mask], lr=2, momentum=0.5)
        forward, losses = forward_with(row, mask), []
        for _ in range(5):
            optimiser.zero_grad()
            losses.append(loss_of(forward()))
            losses[-1].backward()
            optimiser.step()
        return row, mask, torch.stack(losses)

    def ours(row, mask):
        edits = [Add(SITE, row), Scale("1:neurons", mask)]  # They are made once, for all the steps.
        return lambda: both.ours(edits)

    def theirs(row, mask):
        return lambda: both.theirs({SITE: row.add, "1:neurons": mask.mul})

    for found, expected in zip(trained(ours), trained(theirs), strict=True):
        assert_close(found, expected)


def test_a_backward_pass_uses_the_values_that_its_forward_pass_had(both):
    row, v = leaf("row", WIDTH), leaf("direction", WIDTH)
    hooks = {"0:mid_layer": row.add, SITE: lambda h: h - torch.outer(h @ unit(v), unit(v))}
    expected = torch.autograd.grad(loss_of(both.theirs(hooks)), [row, v])
    loss = loss_of(both.ours([Add("0:mid_layer", row), ProjectOut(SITE, v)]))
    with torch.no_grad():
        v.copy_(v.roll(1))
    for pair in zip(torch.autograd.grad(loss, [row, v]), expected, strict=True):
        assert_close(*pair)


def test_two_forward_passes_before_one_backward_pass(both):
    """They have the same sites and shapes, so tapes that shared memory would lose the first."""
    v = leaf("direction", WIDTH)
    ours = both.ours([Add(SITE, v)]) - both.ours([Add(SITE, -2 * v)], PROMPTS[::-1])
    theirs = both.theirs({SITE: v.add}) - both.theirs({SITE: (-2 * v).add}, PROMPTS[::-1])
    assert_same_gradients(ours, theirs, [v])


def test_a_second_backward_pass_with_another_gradient(both):
    v = leaf("direction", WIDTH)
    ours, theirs = both.ours([Add(SITE, v)]), both.theirs({SITE: v.add})
    for factor in (1, -3):
        assert_same_gradients(factor * ours, factor * theirs, [v])


def test_a_fit_does_not_import_torch_even_where_it_is_installed(tiny_file):
    script = f"""if True:
        import importlib.util, sys
        import ember
        from ember import research
        from ember.experiments import Add
        edits, metric = [Add("{SITE}", [0.0] * {WIDTH})], research.logit_difference(3, 4)
        research.fit(ember.load(sys.argv[1]), [[1, 2, 3]], edits, metric, steps=2)
        print(importlib.util.find_spec("torch") is not None, "torch" in sys.modules)
    """
    command = [sys.executable, "-Pc", script, tiny_file()]
    assert subprocess.check_output(command, text=True).split() == ["True", "False"]
