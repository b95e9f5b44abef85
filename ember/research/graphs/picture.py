"""What a graph's figure and page say of each node."""

from ember.display import quoted
from ember.display.node_graph import Dot
from ember.research.graphs.nodes import Node

_SHAPES = {"embedding": "square", "logit": "square", "error": "diamond", "expert": "diamond"}
_LONGEST_TOKEN = 24


def dot_of(node: Node, link: str) -> Dot:
    token, is_logit = quoted(node.token, _LONGEST_TOKEN), node.kind == "logit"
    what = {
        "embedding": f"embedding of {token}",
        "error": f"error of layer {node.layer} at {token}",
        "logit": f"logit of {token}",
    }.get(node.kind, f"{node.kind} {node.index} of layer {node.layer} at {token}")
    figures = {"probability" if is_logit else "influence": node.influence}
    if not is_logit:
        figures["effect on the logits"] = node.effect
    if node.kind == "expert":
        figures["weight"] = node.value
    elif node.kind not in ("embedding", "error"):
        figures |= {"logit" if is_logit else "activation": node.value, "from biases": node.bias}
    return Dot(
        name=node.name,
        what=what,
        shape=_SHAPES.get(node.kind, "circle"),
        row=node.layer + 1,
        column=node.position,
        weight=node.influence,
        is_negative=node.effect < 0,
        figures=figures,
        tokens=[quoted(each, _LONGEST_TOKEN) for each in node.promotes],
        label=f"{quoted(node.token, 12)} {node.influence:.0%}" if is_logit else "",
        link=link,
    )
