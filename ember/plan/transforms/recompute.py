"""A plan with gradients that computes its large forward values again, and so need not keep them."""

from dataclasses import replace

from ember.plan.ops.attention import Scores, Softmax, Store
from ember.plan.ops.columns import Columns
from ember.plan.ops.elementwise import Elementwise
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import SEED
from ember.plan.values import Value, like

_REPEATABLE = Linear, Elementwise, Columns, Scores, Softmax, AtSite


def recomputing(plan: Plan, edited: frozenset[Site]) -> Plan:
    """The backward pass repeats the ops that made a layer's neurons, scores and patterns.

    Only one layer's are then held at a time. The same ops run on the same inputs, so no bit
    changes. The values of the `edited` sites are kept, since no op could make them again.
    """
    turn = plan.ops.index(plan.at[SEED])
    ops = list(plan.ops[:turn])
    # `only_later_rows` finds keys and values by their identity.
    kept = {x for op in ops if isinstance(op, Store) for x in op.inputs}
    kept.update(plan.at[site].out for site in edited)
    # Streams are wide, but each is made of the one before, so all would be held again.
    kept.update(op.out for op in ops if isinstance(op, AtSite) and op.out.n_streams)
    makers = {
        op.out: op
        for op in ops
        if isinstance(op, _REPEATABLE) and op.layer is not None and op.out not in kept
        if op.out.by_key or op.out.width > plan.info.hidden_size
    }
    repeated: dict[Value, Value] = {}

    def reading_repeats(op: Op) -> Op:
        for x in op.inputs:
            if x in makers and x not in repeated:
                maker = reading_repeats(makers[x])
                if isinstance(maker, AtSite):
                    repeated[x] = maker.inputs[0]
                else:
                    ops.append(maker.but(out=like(x)))
                    repeated[x] = ops[-1].out
        return op.reading(repeated)

    for op in plan.ops[turn:]:
        ops.append(reading_repeats(op))
    return replace(plan, ops=tuple(ops))
