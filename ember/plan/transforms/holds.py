"""Which parts of a plan count as constants in a backward pass that holds patterns or MLPs."""

from typing import Literal, NamedTuple

from ember.formats.sae import ADDED_STAGES
from ember.plan.ops.elementwise import Elementwise
from ember.plan.ops.experts import Experts
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Value

Hold = Literal["norms", "patterns", "mlps"]
HOLDS = ("norms", "patterns", "mlps")

_STAGES = {"patterns": ("pattern",), "mlps": ("neurons", "features", "expert_weights")}


class Held(NamedTuple):
    #: A gradient reaches these sites, but only a seed that is placed on one goes on from there.
    sites: set[Site]
    #: Ops, each with an input to which it passes no gradient.
    cuts: set[tuple[Op, Value]]


def held_parts(plan: Plan, hold: frozenset[Hold], edited: frozenset[Site]) -> Held:
    stages = [stage for each in hold for stage in _STAGES.get(each, ())]
    held = Held({site for site in plan.sites if site.stage in stages}, set())
    if "mlps" in hold:
        _hold_the_rest_of_mlps(plan, held)
        _hold_coders(plan, held, edited)
    return held


def _hold_the_rest_of_mlps(plan: Plan, held: Held) -> None:
    """Experts' neurons are no site, and nor are the gates that follow an MLP's neurons.

    Those are the gates of Qwen3.5's shared expert, and of Gemma 4's per-layer input.
    """
    stage = ""
    for op in plan.ops:
        if isinstance(op, AtSite) and op.site.stage not in ADDED_STAGES:
            stage = op.site.stage
        is_a_gate = isinstance(op, Elementwise) and op.formula.slopes is not None
        if isinstance(op, Experts) or (is_a_gate and stage in ("neurons", "after_mlp")):
            held.cuts.add((op, op.inputs[0]))


def _hold_coders(plan: Plan, held: Held, edited: frozenset[Site]) -> None:
    """The ops of splice.py read the features from before their site too.

    A transcoder with a skip matrix stands for its MLP, and so its error is a constant. The gradient
    still goes on to the real MLP's neurons, unless an edit has changed that error.
    """
    features = {op.inputs[0] for site, op in plan.at.items() if site.stage == "features"}
    skipping = {op.layer for op in plan.ops if op.name == "sae_skip"}
    errors = [plan.at[Site(f"{layer}:reconstruction_error")] for layer in skipping]
    held.sites.update(op.site for op in errors)
    unedited = {op.inputs[0] for op in errors if op.site not in edited}
    for op in plan.ops:
        if not isinstance(op, AtSite):
            held.cuts.update((op, x) for x in op.inputs if x in features)
        if op.out in unedited:
            held.cuts.add((op, op.inputs[0]))
