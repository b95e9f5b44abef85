"""Where in a plan an SAE reads and writes, and how its input must be changed to be as in training.

TransformerLens can rewrite a model's weights without changing its logits. An SAE that was trained
on such a model expects other values at some sites than the original model has there.
"""

from dataclasses import dataclass

import numpy as np

from ember.errors import EmberError
from ember.formats.sae.sae import CENTERED_STAGES, SAE
from ember.plan.ops.attention import Softmax
from ember.plan.ops.columns import Join, PickHeads
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.adapt import before_adapters
from ember.plan.values import Floats, Value, flat, like
from ember.readings import is_first_reading

#: Stages that only an SAE can name: a branch's input before its norm's gain and bias.
_BEFORE_GAIN = {"attention_normalized": "attention_input", "mlp_normalized": "mlp_input"}
_BRANCH_OUTPUTS = ("after_attention", "after_mlp")
_MEANINGS = {
    "center": "on a centered stream",
    "fold_value_biases": "with the value biases folded away",
}


@dataclass(frozen=True)
class Points:
    """Where an SAE goes: its ops are put in at `index`, read `source` and replace `target`.

    An autoencoder goes in just after its site, and a transcoder just before its output site.
    """

    index: int
    source: Value
    target: Value
    #: Makes the SAE's input of `source`, if it reads before a norm's gain.
    norm: Norm | None
    centers_source: bool
    centers_target: bool
    value_bias: Floats | None
    #: The ops that make `source` and `target`, where those are the last of several streams.
    taking: tuple[PickHeads, ...] = ()

    def put_back(self, result: Value) -> tuple[Value, list[Op], Value]:
        """The plan's value that `result` changes, and the ops that make its new form, and that."""
        if not self.taking or self.taking[-1].out is not self.target:
            return self.target, [], result
        [whole] = self.taking[-1].inputs
        if whole.width == result.width:
            return whole, [], result
        earlier = np.arange(whole.width // result.width - 1, dtype=np.int32)
        rest = PickHeads((whole,), flat(whole.width - result.width), earlier)
        joined = Join((rest.out, result), like(whole))
        return whole, [op.but(layer=self.taking[-1].layer) for op in (rest, joined)], joined.out


def _last_stream(plan: Plan, site: AtSite, x: Value, width: int) -> PickHeads | None:
    """Where streams are shelved, an SAE of the model's width is for the current one.

    That is what such a model's layers return in transformers.
    """
    if not (site.out.n_streams and plan.shelves_streams and width == plan.info.hidden_size):
        return None
    last = np.array([site.out.n_streams - 1], np.int32)
    return PickHeads((x,), flat(width), last, layer=site.layer)


def find_points(plan: Plan, sae: SAE) -> Points:
    site, output_site = Site(sae.site), Site(sae.output_site)
    if output_site.stage in _BEFORE_GAIN:
        raise EmberError(f"an SAE can read {output_site}, but cannot write there: it is no site")
    reads = _site_op(plan, sae, _BEFORE_GAIN.get(site.stage, site.stage))
    writes = _site_op(plan, sae, output_site.stage)
    _check_sites(plan, sae, reads, writes)
    _check_options(plan, sae)
    if not is_first_reading():
        _refuse_what_is_open(plan, sae)

    source, norm = reads.out, None
    if site.stage in _BEFORE_GAIN:
        if not isinstance(whole := plan.before(reads.site), Norm):
            raise EmberError(
                f"{sae.path} reads {site}, but this model has no norm before {reads.site}"
            )
        norm = whole.but(out=like(whole.out), weight=None, bias=None, name="sae_norm")
        [source] = norm.inputs
    index, target = plan.ops.index(writes) + 1, writes.out
    if sae.is_transcoder:
        index, target = index - 1, writes.inputs[0]
    read = written = _last_stream(plan, reads, source, sae.coder.input_width)
    if sae.is_transcoder:
        written = _last_stream(plan, writes, target, sae.coder.decoder.n_outputs)
    centers = bool(sae.center) and _can_center(plan, sae)
    return Points(
        index=index,
        source=read.out if read else source,
        target=written.out if written else target,
        taking=tuple(dict.fromkeys(filter(None, (read, written)))),
        norm=norm,
        centers_source=centers and site.stage in CENTERED_STAGES,
        centers_target=centers and output_site.stage in CENTERED_STAGES,
        value_bias=_value_bias(plan, sae),
    )


def _check_sites(plan: Plan, sae: SAE, reads: AtSite, writes: AtSite) -> None:
    widths = sae.coder.input_width, sae.coder.decoder.n_outputs
    for op, width in zip((reads, writes), widths, strict=True):
        if op.out.width != width and not _last_stream(plan, op, op.out, width):
            streams = f": its {n} streams side by side" if (n := op.out.n_streams) else ""
            raise EmberError(
                f"{sae.path} has the width {width}, but this model's {op.site} has "
                f"{op.out.width}{streams}"
            )
    if plan.ops.index(reads) > plan.ops.index(writes):
        raise EmberError(f"a transcoder cannot write at {writes.site}, which is before {sae.site}")
    is_placed = sae.options.output_site or (sae.options.site and not sae.training.output_hook)
    is_a_branch = writes.site.stage in _BRANCH_OUTPUTS
    is_normed = is_a_branch and isinstance(plan.before(writes.site), Norm)
    if sae.training.is_module_output and is_normed and not is_placed:
        hook = sae.training.output_hook or sae.training.hook
        raise EmberError(
            f"{sae.path} is for the output of {hook}, where this model has no site: "
            f"{writes.site} is after a further norm"
        )
    maker = plan.before(reads.site)
    lacks_gain = isinstance(maker, Norm) and maker.weight is None
    if Site(sae.site).stage == "mlp_input" and lacks_gain and not sae.options.site:
        raise EmberError(
            f"{sae.path} reads the MLP's input after its norm's weights, where this model has no "
            f"site: with experts beside the MLP, {reads.site} is before them"
        )


def _check_options(plan: Plan, sae: SAE) -> None:
    if sae.options.center and not _can_center(plan, sae):
        raise EmberError(
            "center is only for a model with LayerNorm, such as GPT-2, and for the stages "
            + ", ".join(CENTERED_STAGES)
        )
    if sae.options.fold_value_biases and Site(sae.site).stage != "heads":
        raise EmberError(f"fold_value_biases is only for an SAE at heads, not at {sae.site}")
    if sae.fold_value_biases and Site(sae.site).stage == "heads" and _has_sinks(plan):
        raise EmberError(
            "fold_value_biases cannot be applied to this model: its attention has sinks, so its "
            "weights do not sum to 1. Give fold_value_biases=False"
        )


def _site_op(plan: Plan, sae: SAE, stage: str) -> AtSite:
    usable = {site: op for site, op in plan.at.items() if not op.out.by_key}
    if (site := Site(f"{sae.layer}:{stage}")) in usable:
        return usable[site]
    stages = ", ".join(each.stage for each in usable if each.layer == sae.layer)
    has = f"there an SAE fits {stages}" if stages else f"it has {plan.info.n_layers} layers"
    raise EmberError(f"{sae.path} is for {site}, which does not fit this model: {has}")


def _has_layer_norms(plan: Plan) -> bool:
    return any(isinstance(op, Norm) and op.centered for op in plan.ops)


def _has_sinks(plan: Plan) -> bool:
    return any(isinstance(op, Softmax) and op.has_sinks for op in plan.ops)


def _can_center(plan: Plan, sae: SAE) -> bool:
    """Elsewhere TransformerLens centers nothing, whatever it is asked."""
    stages = {Site(sae.site).stage, Site(sae.output_site).stage}
    return _has_layer_norms(plan) and not stages.isdisjoint(CENTERED_STAGES)


def _biased_values(plan: Plan, sae: SAE) -> Linear | None:
    """The projection that makes the values, if the SAE reads `heads` and there is a bias."""
    values = Site(f"{sae.layer}:value")
    if Site(sae.site).stage != "heads" or values not in plan.at:
        return None
    projection = before_adapters(plan, plan.before(values))
    return projection if isinstance(projection, Linear) and projection.bias is not None else None


def choices_for(plan: Plan, sae: SAE) -> dict[str, bool | None]:
    """The options that change the SAE's input in this model. None means that nobody has said."""
    choices = {"center": sae.center} if _can_center(plan, sae) else {}
    if _biased_values(plan, sae) and not _has_sinks(plan):
        choices["fold_value_biases"] = sae.fold_value_biases
    return choices


def _refuse_what_is_open(plan: Plan, sae: SAE) -> None:
    """Refuse an option that matters here, and that neither the files nor the caller have set."""
    for option, value in choices_for(plan, sae).items():
        centers_itself = option == "center" and sae.coder.normalization == "layer_norm"
        if value is None and not centers_itself:
            raise EmberError(
                f"{sae.path.parent} does not say whether its SAE was trained {_MEANINGS[option]}, "
                f"as TransformerLens's from_pretrained has it. Give {option}=True or False. With "
                "either, `ember features` and research.survey_features say if the other fits better"
            )
    after_gain = _BEFORE_GAIN.get(Site(sae.site).stage)
    if after_gain and _has_layer_norms(plan) and not sae.training.fold_ln and not sae.options.site:
        raise EmberError(
            f"{sae.training.hook} is before LayerNorm's gain and bias under fold_ln, and may be "
            f"after them without it. Give site='{sae.site}' for before, or "
            f"site='{sae.layer}:{after_gain}' for after"
        )


def _value_bias(plan: Plan, sae: SAE) -> Floats | None:
    """What `fold_value_biases` subtracts from `heads`, or None if nothing.

    Attention's weights sum to 1, so every row of `heads` holds the value bias exactly once.
    """
    projection = _biased_values(plan, sae)
    if not sae.fold_value_biases or projection is None or projection.bias is None:
        return None
    bias = projection.bias.astype(np.float64)
    norm = plan.before(Site(f"{sae.layer}:attention_input"))
    if isinstance(norm, Norm) and norm.bias is not None and sae.training.fold_ln is not False:
        # fold_ln comes first, and moves the norm's bias into the values'. The sum is in order.
        weights = projection.weight.dequantize(slice(None)).astype(np.float64)
        bias += np.cumsum(weights * norm.bias, axis=1)[:, -1]
    by_head = bias.reshape(plan.at[Site(f"{sae.layer}:value")].out.shape(0))
    sharing = plan.at[Site(sae.site)].out.width // by_head.size
    return np.repeat(by_head, sharing, axis=0).astype(np.float32).ravel()
