"""The ops at which a plan meets its caller."""

from ember.plan.ops.op import Op, Recorder, Shares
from ember.plan.sites import Site
from ember.plan.values import Doubles, Rows, Value


class AtSite(Op):
    """`out` is the input as any experiment leaves it, with the axes that the site shows."""

    site: Site
    #: Whether the site has only the chosen rows, as those after the last layer do.
    chosen_only: bool = False

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return inputs[0]

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        return [(self.inputs[0], gradient)]

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        return direction


class Given(Op):
    """A site's value, which the caller supplies."""

    site: Site
