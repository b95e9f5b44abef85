"""A plan that computes only its chosen rows, and is given the other rows' keys and values."""

from collections.abc import Iterable
from dataclasses import replace

from ember.plan.ops.attention import Scores, Store
from ember.plan.ops.elementwise import ADD, Elementwise
from ember.plan.ops.kept import Recall
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite, Given
from ember.plan.ops.spread import Spread
from ember.plan.plan import Plan
from ember.plan.sites import EMBEDDING, Site
from ember.plan.values import Value, like

_CACHED = ("key", "value")


def cached_sites(plan: Plan) -> list[Site]:
    """The keys and values that the plan computes."""
    return [site for site in plan.sites if site.stage in _CACHED]


def why_all_rows(plan: Plan, heard: Iterable[Site]) -> str:
    """What keeps a pass from skipping earlier rows, if anything does."""
    if by_key := sorted(site for site in plan.at.keys() & heard if plan.at[site].out.by_key):
        return f"the site {by_key[0]}"
    return "recurrent layers, whose gradients read every row" if plan.recurrences else ""


def earlier(site: Site) -> Site:
    """The given site that supplies a key or value site's earlier rows. Its chosen rows are 0."""
    return Site(f"{site} earlier")


def only_later_rows(plan: Plan) -> Plan:
    """Narrow a plan with gradients to its chosen rows, which must be each sequence's last ones.

    Attention still runs for all rows, with zeros for the earlier ones' queries and gradients, which
    no later row reads. So nobody may look at its scores or pattern. Other sites have the
    chosen rows.
    """
    site_of = {op.out: site for site, op in plan.at.items()}
    ops: list[Op] = []
    whole: dict[Value, Value] = {}

    def record(op: Op) -> Value:
        ops.append(op)
        return op.out

    def spread(x: Value) -> Value:
        if x not in whole and not (x.by_key or x.state):
            whole[x] = record(Spread((x,), like(x)))
        return whole.get(x, x)

    for op in plan.ops:
        if isinstance(op, Spread | Recall) or (isinstance(op, Given) and op.site.stage in _CACHED):
            whole[op.out] = op.out
        elif isinstance(op, AtSite) and op.site != EMBEDDING and not op.out.by_key:
            op = op.but(chosen_only=True)
        elif isinstance(op, Store):
            for x in filter(site_of.__contains__, op.inputs[:2]):
                terms = spread(x), record(Given((), like(x), earlier(site_of[x])))
                whole[x] = record(Elementwise(terms, like(x), ADD))
        if isinstance(op, Store | Scores) or op.reads == "all":
            op = op.but(inputs=tuple(map(spread, op.inputs)))
        ops.append(op)
    return replace(plan, ops=tuple(ops))
