"""Plans that also run backwards. Each op's own `backward` rule says how."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from ember.plan.ops.along import Along, Vectors
from ember.plan.ops.attention_gradients import KeyedSum
from ember.plan.ops.elementwise import ADD, Elementwise
from ember.plan.ops.op import Op, Rule
from ember.plan.ops.site import AtSite, Given
from ember.plan.ops.spread import Spread
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.holds import Hold, held_parts
from ember.plan.values import Value, flat, like

#: The site that shows the plan's output. The caller must write the metric's gradient in its place.
SEED = Site("seed")


class Backward(NamedTuple):
    """What a backward pass is for."""

    #: The sites whose gradients are shown.
    at: frozenset[Site]
    edited: frozenset[Site]
    rule: Rule = "exact"
    hold: frozenset[Hold] = frozenset()
    #: The sites whose gradients are given. Without any, the pass starts from SEED.
    seeded: frozenset[Site] = frozenset()
    #: Edited sites that the gradient must reach, even if it is shown at no earlier one.
    learned: frozenset[Site] = frozenset()
    #: Sites of `at` that show only their gradient's dot products with these vectors.
    along: frozenset[tuple[Site, Vectors]] = frozenset()


def seed_at(site: Site) -> Site:
    """The given site with a seed for `site`. Only its chosen rows count, unless it has keys."""
    return Site(f"{site} seed")


def gradient_at(site: Site) -> Site:
    """The site that shows the gradient with respect to `site`, as any edits left that."""
    return Site(f"{site} gradient")


def undoing(site: Site) -> Site:
    """The site at which the caller must carry the gradient back through its edits at `site`."""
    return Site(f"{site} edits")


class _BackwardOps:
    """Records the backward ops, and sums each value's gradient."""

    def __init__(self, plan: Plan, rule: Rule, holds_norms: bool = False) -> None:
        self.rule, self.holds_norms, self.ops = rule, holds_norms or rule == "relp", list[Op]()
        self.makers = plan.makers
        self.shown: set[Value] = set()
        self.gradients: dict[Value, Value] = {}
        #: Gradients that are stored for the chosen rows alone, since the others are zero. They stay
        #: so until they meet an op that reads across rows, such as attention.
        self.narrow: set[Value] = set()
        self._widened: dict[Value, Value] = {}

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
            out = like(gradient)
            total = KeyedSum(terms, out) if out.by_key else Elementwise(terms, out, ADD)
            gradient = self.record(total)
        self.gradients[x] = gradient

    def backwards(
        self, plan: Plan, sources: set[Value], cuts: Container[tuple[Op, Value]] = ()
    ) -> Iterator[Op]:
        """Go back through the ops that depend on `sources`, and record their `backward` rules.

        Each op is yielded when its gradient is complete, just before its rule runs. The caller may
        then replace or remove that gradient. `cuts` are ops, each with an input that gets none.
        """
        reached = set(sources)
        for op in plan.ops:
            if not reached.isdisjoint(op.inputs):
                reached.add(op.out)
        for op in reversed(plan.ops):
            if op.out in self.gradients:
                yield op
                if op.out in self.gradients and not reached.isdisjoint(op.inputs):
                    for x, gradient in op.backward(self, self.gradients[op.out]):
                        if x in reached and (op, x) not in cuts:
                            self.add(x, gradient)


def with_gradients(plan: Plan, backward: Backward) -> Plan:
    """Adds the seeds' sites, `gradient_at` each site that they reach, and `undoing` for the edits.

    A site that no seed reaches gets no `gradient_at`: its gradient is 0.
    """
    at, edited, rule, hold, seeded, learned, along = backward
    recorder, held = _BackwardOps(plan, rule, "norms" in hold), held_parts(plan, hold, edited)
    recorder.shown.update(plan.at[site].out for site in at | edited)
    seeds: dict[Value, Op] = {
        op.out: Given((), like(op.out), seed_at(site))
        for site, op in plan.at.items()
        if site in seeded
    }
    for x, op in (seeds or {plan.output: _seed_of(plan.output)}).items():
        recorder.add(x, recorder.record(op))
        if not x.by_key:
            recorder.narrow.add(op.out)
    wanted, vectors_at = at | learned, dict(along)
    first = next(number for number, site in enumerate(plan.sites) if site in wanted)
    undone = edited.intersection(plan.sites[first + 1 :]) | learned
    for op in recorder.backwards(plan, {plan.at[site].out for site in wanted}, held.cuts):
        if not isinstance(op, AtSite):
            continue
        gradient = recorder.gradients.pop(op.out)
        if op.site in at:
            shown = gradient if op.chosen_only else recorder.wide(gradient)
            form = op.out
            if vectors := vectors_at.get(op.site):
                shown = form = recorder.record(Along((shown,), flat(vectors.most), vectors))
            recorder.record(AtSite((shown,), like(form), gradient_at(op.site), op.chosen_only))
        if op.site in held.sites:
            if op.out not in seeds:
                continue
            gradient = seeds[op.out].out
        if op.site in undone:
            stop = AtSite((gradient,), like(op.out), undoing(op.site), gradient in recorder.narrow)
            gradient = recorder.record(stop)
        recorder.gradients[op.out] = gradient
    return replace(plan, ops=(*plan.ops, *recorder.ops))


def _seed_of(output: Value) -> Op:
    return AtSite((output,), like(output), SEED, chosen_only=True)


def transposed(plan: Plan, rule: Rule) -> Plan:
    """The plan that takes the output's gradient, given as SEED, to that of the one given site."""
    [start] = (op.out for op in plan.ops if isinstance(op, Given))
    recorder = _BackwardOps(plan, rule)
    recorder.add(plan.output, recorder.record(Given((), like(plan.output), SEED)))
    for _ in recorder.backwards(plan, {start}):
        pass
    return replace(plan, ops=(*plan.ops, *recorder.ops), output=recorder.gradients[start])
