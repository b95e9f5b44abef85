"""The HTML of an attribution graph. A page also holds its edges, for its script to list."""

from functools import cache
from typing import Any

from ember.display.colours import SIGN_NAMES, SIGNS
from ember.display.fitting import Section, TooLarge, fitted, size_of
from ember.display.markup import isolated, macros, packed
from ember.display.node_graph import SHAPES, Dot, NodeGraph

_MOST_DOTS = 2000
_MOST_NOTEBOOK_DOTS = 500
_EDGE_BYTES = 11  # Two 16-bit ends and a float32, in Base64.


def _tip(dot: Dot) -> str:
    promoted = [f"promotes {' '.join(dot.tokens)}"] if dot.tokens else []
    figures = [f"{name} {value:.4g}" for name, value in list(dot.figures.items())[:3]]
    return "\n".join([f"{dot.name}: {dot.what}", *figures, *promoted])


def _data(view: NodeGraph, n_edges: int) -> dict[str, Any]:
    nodes = [
        {
            "name": dot.name,
            "what": isolated(dot.what),
            "figures": list(dot.figures.items()),
            "tokens": list(map(isolated, dot.tokens)),
            **({"link": dot.link} if dot.link else {}),
        }
        for dot in view.dots
    ]
    ends = {name: packed(getattr(view, name)[:n_edges], "<u2") for name in ("sources", "targets")}
    weights = packed(view.weights[:n_edges], "<f4")
    return {"nodes": nodes, "colours": SIGNS, "weights": weights, **ends}


def node_graph(view: NodeGraph, room: int, is_page: bool) -> Section:
    """The nodes may take half of a page's room, and the edges have the rest."""
    template = macros(is_page, "node_graph.html")

    @cache
    def picture(count: int) -> str:
        own = view.strongest(count)
        return str(template.picture(own, list(map(_tip, own.dots)), SHAPES, SIGNS, SIGN_NAMES))

    def render(count: int, n_edges: int = 0) -> str:
        data = template.data(_data(view.strongest(count), n_edges)) if is_page else ""
        return picture(count) + str(data)

    most = min(len(view.dots), _MOST_DOTS if is_page else _MOST_NOTEBOOK_DOTS)
    html, count = fitted(render, most, room // 2 if is_page else room)
    shown, kept = view.strongest(count), []
    if len(shown.dots) < len(view.dots):
        kept.append(f"the {len(shown.dots):,} most influential of {len(view.dots):,} nodes")
    if is_page:
        if (n_edges := (room - size_of(html)) // _EDGE_BYTES) < 1:
            raise TooLarge
        html = render(count, n_edges)
        if n_edges < len(shown.weights):
            kept.append(f"the {n_edges:,} most influential of {len(view.weights):,} edges")
    return Section(html, " and ".join(kept))
