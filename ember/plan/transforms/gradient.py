"""Plans that also run backwards. Each op's own `backward` rule says how."""

from collections.abc import Iterator
from dataclasses import replace

from ember.plan.ops.elementwise import ADD, Elementwise
from ember.plan.ops.op import Op, Rule
from ember.plan.ops.site import AtSite, Given
from ember.plan.ops.spread import Spread
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Value, like

#: Shows the plan's output. The caller must write the metric's gradient in its place.
SEED = Site("seed")


def gradient_at(site: Site) -> Site:
    """The site that shows the gradient with respect to `site`, as any edits left that."""
    return Site(f"{site} gradient")


def undoing(site: Site) -> Site:
    """The site at which the caller must carry the gradient back through its edits at `site`."""
    return Site(f"{site} edits")


class _BackwardOps:
    """Records the backward ops, and sums each value's gradient."""

    def __init__(self, plan: Plan, rule: Rule) -> None:
        self.rule, self.ops = rule, list[Op]()
        self._maker = {op.out: op for op in plan.ops}
        self.shown: set[Value] = set()
        self.gradients: dict[Value, Value] = {}
        #: Gradients that are stored for the chosen rows alone, since the others are zero. They stay
        #: so until they meet an op that reads across rows, such as attention.
        self.narrow: set[Value] = set()
        self._widened: dict[Value, Value] = {}

    def maker_of(self, x: Value) -> Op:
        return self._maker[x]

    def record(self, op: Op) -> Value:
        is_narrow = op.reads == "own" and not self.narrow.isdisjoint(op.inputs)
        if op.reads == "all":
            op = op.but(inputs=tuple(map(self.wide, op.inputs)))
        if is_narrow:
            self.narrow.add(op.out)
        self.ops.append(op)
        return op.out

    def wide(self, gradient: Value) -> Value:
        """The gradient for all rows, with zeros filled in if it is `narrow`."""
        if gradient in self.narrow and gradient not in self._widened:
            self._widened[gradient] = self.record(Spread((gradient,), like(gradient)))
        return self._widened.get(gradient, gradient)

    def add(self, x: Value, gradient: Value) -> None:
        if (earlier := self.gradients.get(x)) is not None:
            terms = earlier, gradient
            if not self.narrow.issuperset(terms):
                terms = self.wide(earlier), self.wide(gradient)
            gradient = self.record(Elementwise(terms, like(gradient), ADD))
        self.gradients[x] = gradient

    def backwards(self, plan: Plan, sources: set[Value]) -> Iterator[Op]:
        """Go back through the ops that depend on `sources`, and record their `backward` rules.

        Each op is yielded when its gradient is complete, just before its rule runs.
        """
        reached = set(sources)
        for op in plan.ops:
            if not reached.isdisjoint(op.inputs):
                reached.add(op.out)
        for op in reversed(plan.ops):
            if op.out in self.gradients:
                yield op
                if not reached.isdisjoint(op.inputs):
                    for x, gradient in op.backward(self, self.gradients[op.out]):
                        if x in reached:
                            self.add(x, gradient)


def with_gradients(plan: Plan, sites: frozenset[Site], edited: frozenset[Site], rule: Rule) -> Plan:
    """Adds the sites SEED, `gradient_at` each of `sites`, and `undoing` each edit on the way."""
    recorder = _BackwardOps(plan, rule)
    recorder.shown.update(plan.at[site].out for site in sites | edited)
    seed = recorder.record(AtSite((plan.output,), like(plan.output), SEED, chosen_only=True))
    recorder.narrow.add(seed)
    recorder.add(plan.output, seed)
    earliest = next(site for site in plan.sites if site in sites)
    for op in recorder.backwards(plan, {plan.at[site].out for site in sites}):
        if not isinstance(op, AtSite):
            continue
        gradient = recorder.gradients[op.out]
        if op.site in sites:
            shown = gradient if op.chosen_only else recorder.wide(gradient)
            recorder.record(AtSite((shown,), like(op.out), gradient_at(op.site), op.chosen_only))
        if op.site in edited and op.site != earliest:
            undone = AtSite(
                (gradient,), like(op.out), undoing(op.site), gradient in recorder.narrow
            )
            recorder.gradients[op.out] = recorder.record(undone)
    return replace(plan, ops=(*plan.ops, *recorder.ops))


def transposed(plan: Plan, rule: Rule) -> Plan:
    """The plan that takes the output's gradient, given as SEED, to that of the one given site."""
    [start] = (op.out for op in plan.ops if isinstance(op, Given))
    recorder = _BackwardOps(plan, rule)
    recorder.add(plan.output, recorder.record(Given((), like(plan.output), SEED)))
    for _ in recorder.backwards(plan, {start}):
        pass
    return replace(plan, ops=(*plan.ops, *recorder.ops), output=recorder.gradients[start])
