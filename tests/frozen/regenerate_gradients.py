"""Rewrites gradients/*.npz from PyTorch's autograd. It does not import ember.

In the environment of regenerate.py:

    python tests/frozen/regenerate_gradients.py [NAME ...]
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from regenerate import REAL, load_real, make_tiny, round_to_q8_0, save
from taps_inkling import taps_of

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import gradient_cases as cases
import tiny


def hold_the_deviation(norm, inputs, output):
    """The LN-rule. Multiplying by the deviation, and dividing by its constant copy, holds it."""
    x, bias = inputs[0], 0
    if isinstance(norm, torch.nn.LayerNorm):
        x, bias = x - x.mean(-1, keepdim=True), norm.bias
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    deviation = (x.pow(2).mean(-1, keepdim=True) + eps).sqrt()
    return (output - bias) * (deviation / deviation.detach()) + bias


def hold_the_slope(activation, inputs, output):
    """The identity-rule. At 0, f(x) / x tends to a half for SiLU and GELU alike."""
    x = inputs[0]
    return x * torch.where(x == 0, 0.5, output / x).detach()


def halve_the_gradient(projection, inputs):
    """The half-rule, on a product as the next projection takes it in.

    Experts have no module for that projection, but all that reaches their input has passed it.
    """
    return (inputs[0] + inputs[0].detach()) / 2, *inputs[1:]


def with_held_slopes(apply_gate):
    """The identity-rule for each factor of gpt-oss's neurons. The 1 that `up` gains is a bias."""

    def held(both):
        gate, up = both[..., ::2], both[..., 1::2]
        alone = apply_gate(torch.stack([gate, torch.zeros_like(up)], -1).flatten(-2))
        clipped = apply_gate(both) / alone - 1
        return hold_the_slope(None, [gate], alone) * (1 + hold_the_slope(None, [up], clipped))

    return held


def hold_both_slopes(activation, inputs, output):
    """The identity-rule for each factor of Inkling's neurons."""
    gate, up = inputs
    first = hold_the_slope(None, [gate], activation.gate_softcap(gate) * gate.sigmoid())
    return first * hold_the_slope(None, [up], activation.up_softcap(up))


def held_lengths():
    """Inkling's clips hold their factors, as norms do."""
    length = torch.linalg.vector_norm
    return mock.patch.object(torch.linalg, "vector_norm", lambda x, **k: length(x, **k).detach())


def held_silu(x):
    return hold_the_slope(None, [x], torch.nn.functional.silu(x))


def exact_gate(x, gate):
    return x * torch.nn.functional.silu(gate)


def relp_gate(x, gate):
    product = x * held_silu(gate)
    return (product + product.detach()) / 2


def norms_of_delta_nets(source, apply_gate):
    """The LN-rule where Qwen3.5 has no module to hook, or one that also applies a gate."""

    def held_length(x):
        return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6).detach()

    def held_norm(norm, x, gate):
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon).detach()
        if getattr(norm, "activation", "") == "sigmoid":
            return x * scale * norm.weight * gate.sigmoid()
        return apply_gate(x * scale * norm.weight, gate)

    [gated] = (each for name, each in vars(source).items() if name.endswith("RMSNormGated"))
    yield mock.patch.object(source, "l2norm", held_length)
    yield mock.patch.object(gated, "forward", held_norm)


def held_convolution(source):
    """The identity-rule in Qwen3.5's convolution. The delta rule itself stays exact."""
    convolve = source.causal_conv1d_forward

    def held(*arguments, activation, **options):
        return held_silu(convolve(*arguments, **options))

    return mock.patch.object(source, "causal_conv1d_forward", held)


def rules_of_lfm(model):
    """Its SiLUs are no modules. Both products of a convolution layer get the half-rule."""
    source = sys.modules[type(model).__module__]
    convolve = source.causal_conv1d_forward

    def halved(taps, product, *arguments, **options):
        return convolve(taps, *halve_the_gradient(None, [product]), *arguments, **options)

    def held_mlp(mlp):
        return lambda x: mlp.w2(held_silu(mlp.w1(x)) * mlp.w3(x))

    yield mock.patch.object(source, "causal_conv1d_forward", halved)
    for name, module in model.named_modules():
        if name.endswith((".w2", ".conv.out_proj")):
            yield module.register_forward_pre_hook(halve_the_gradient)
        elif name.endswith(".experts"):
            yield mock.patch.object(module, "act_fn", held_silu)
        elif hasattr(module, "w2"):
            yield mock.patch.object(module, "forward", held_mlp(module))


def held_division(norm):
    """The LN-rule inside a norm of Gemma 4's with experts, whose `mlp_input` precedes the gain."""
    divide = norm._norm
    return mock.patch.object(norm, "_norm", lambda x: hold_the_deviation(norm, [x], divide(x)))


def held_by_stream(norm):
    """The LN-rule in a norm of Qwen4's, which divides each stream by its own size."""

    def held(x):
        x = x.unflatten(-1, (-1, norm.group_size))
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.eps).detach()).flatten(-2)

    return mock.patch.object(norm, "_norm", held)


def with_held_silu(module):
    """The identity-rule where Qwen4 calls SiLU as a function."""

    def held(x):
        return hold_the_slope(None, [x], x * x.sigmoid())

    patched = mock.patch.object(torch.nn.functional, "silu", held)(module.forward)
    return mock.patch.object(module, "forward", patched)


@contextmanager
def held_norms(model, apply_gate=exact_gate):
    with ExitStack() as stack:
        if model.config.model_type.startswith(("qwen3_5", "qwen4")):
            for patch in norms_of_delta_nets(sys.modules[type(model).__module__], apply_gate):
                stack.enter_context(patch)
        if model.config.model_type.startswith("inkling"):
            stack.enter_context(held_lengths())
        for module in model.modules():
            if not type(module).__name__.endswith(("LayerNorm", "RMSNorm")):
                continue
            if getattr(module, "group_size", None):
                stack.enter_context(held_by_stream(module))
            elif getattr(model.config, "enable_moe_block", False):
                stack.enter_context(held_division(module))
            else:
                stack.enter_context(module.register_forward_hook(hold_the_deviation))
        yield


@contextmanager
def relp(model):
    """These hooks come before the taps', so a site is downstream of the rule that makes it."""
    with held_norms(model, relp_gate), ExitStack() as stack:
        if model.config.model_type.startswith(("qwen3_5", "qwen4")):
            stack.enter_context(held_convolution(sys.modules[type(model).__module__]))
        for patch in rules_of_lfm(model) if model.config.model_type.startswith("lfm") else ():
            stack.enter_context(patch)
        for name, module in model.named_modules():
            if "_message_gate" in name:  # Its down_proj takes in no product.
                continue
            if type(module).__name__.endswith("SoftcappedSwiGLU"):
                stack.enter_context(module.register_forward_hook(hold_both_slopes))
            elif name.endswith((".act", ".act_fn", ".activation_fn")):
                stack.enter_context(module.register_forward_hook(hold_the_slope))
            elif name.endswith((".down_proj", ".per_layer_projection", ".experts")):
                stack.enter_context(module.register_forward_pre_hook(halve_the_gradient))
            if name.endswith(("_hyper_connection", ".hyper_connection_mixer", ".ple")):
                stack.enter_context(with_held_silu(module))
            if type(module).__name__ == "GptOssExperts":
                held = with_held_slopes(module._apply_gate)
                stack.enter_context(mock.patch.object(module, "_apply_gate", held))
        yield


def weighted(logits):
    """A metric returns its value, and the rows of the logits that it read."""
    return logits[-1] @ torch.from_numpy(cases.seeded("weights", logits.shape[1])), slice(-1, None)


def log_probability(logits):
    rows = slice(-len(cases.ANSWER), None)
    return logits[rows].log_softmax(-1)[range(len(cases.ANSWER)), cases.ANSWER].sum(), rows


def loss(logits):
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tiny.IDS[1:])), slice(None)


def edits():
    """tests/api/test_gradients_against_torch.py has the same, as ember's edits."""

    def times(factor, *where):
        def edit(values):
            factors = torch.ones_like(values)
            factors[where] = factor
            return values * factors

        return edit

    def replace_row_40(values):
        values = values.clone()
        values[40] = torch.from_numpy(cases.seeded("replace", 96))
        return values

    def project_out(values):
        unit = torch.nn.functional.normalize(torch.from_numpy(cases.seeded("project", 96)), dim=0)
        return values - (values @ unit)[:, None] * unit

    every = slice(None)
    return {
        "0:key": times(0.5, every, 1),
        "0:heads": times(0, every, 2),
        "0:mid_layer": lambda values: values + torch.from_numpy(cases.seeded("add", 96)),
        "0:neurons": times(-2.5, every, slice(0, 60, 3)),
        "0:after_layer": replace_row_40,
        "1:pattern": times(3, every, 1),
        "1:after_mlp": project_out,
    }


def freeze_case(model, ids, metric, rule, edits=None, layers=None):
    with relp(model) if rule == "relp" else nullcontext():
        taps = taps_of(model, ids, edits)
    value, rows = metric(taps.logits)
    value.backward()
    gradients = {}
    for site, zero in taps.zeros.items():
        layer = site.rpartition(":")[0]
        if not layer:
            gradients[site] = zero.grad[rows].numpy()
        elif layers is None or int(layer) in layers:
            gradients[site] = zero.grad.numpy()
    return {
        "value": value.detach().numpy(),
        "sites": np.array(list(gradients), "S"),
        "shapes": np.array([str(each.shape) for each in gradients.values()], "S"),
        "samples": np.array([cases.sample(site, each) for site, each in gradients.items()]),
    }


def freeze(name):
    if name in REAL:
        model, ids = round_to_q8_0(load_real(REAL[name])), tiny.frozen(name)["ids"].tolist()
    else:
        model, ids = make_tiny(name), tiny.IDS
    model.requires_grad_(False)
    layers = cases.REAL_LAYERS.get(name)
    found = {rule: freeze_case(model, ids, weighted, rule, layers=layers) for rule in cases.RULES}
    if name in cases.FULLER:
        found["long"] = freeze_case(model, cases.LONG_IDS, weighted, "exact")
        found["answer"] = freeze_case(model, ids + cases.ANSWER[:-1], log_probability, "exact")
        found["loss"] = freeze_case(model, ids, loss, "exact")
        for rule in cases.RULES:
            found[f"edited_{rule}"] = freeze_case(model, ids, weighted, rule, edits())
    return {f"{case}.{key}": each for case in found for key, each in found[case].items()}


if __name__ == "__main__":
    for name in sys.argv[1:] or [*tiny.ALL_CONFIGS, *cases.REAL_LAYERS]:
        save(f"gradients/{name}", freeze(name))
