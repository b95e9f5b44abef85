"""Writes a graph as the JSON that Neuronpedia's and circuit-tracer's viewers take."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ember.display.tables import ROWS_AT_ONCE
from ember.formats.json_files import Json, write_json_in_parts
from ember.plan.values import Doubles
from ember.records.origin import Origin
from ember.research.graphs.nodes import Node
from ember.research.graphs.pruning import Edges
from ember.version import __version__


def _described(node: Node, is_likeliest: bool) -> Json:
    """A node as the viewers take it. They know no neurons or experts, so those pass as features."""
    layer, index, at = node.layer, node.index, node.position
    own: Json
    if node.kind == "embedding":
        names, own = (f"E_{index}_{at}", f"E_{index}-{at}"), {"layer": "E", "feature": at}
    elif node.kind == "logit":
        names = f"{layer + 1}_{index}_{at}", f"L_{index}-{at}"
        own = {"layer": str(layer + 1), "feature": index, "token_prob": node.influence}
        own |= {"is_target_logit": is_likeliest}
        # The viewers parse this text.
        own |= {"clerp": f'Output "{node.token}" (p={node.influence:.3f})'}
    elif node.kind == "error":  # circuit-tracer's own id can be that of a feature of layer 0.
        names = f"error_{layer}_{at}", f"error_{layer}_{at}-0"
        own = {"feature": -1, "feature_type": "mlp reconstruction error"}
    else:
        unit = f"{layer}_{'x' if node.kind == 'expert' else ''}{index}"
        names = f"{unit}_{at}", f"{unit}-0"
        own = {"feature": (layer + index) * (layer + index + 1) // 2 + index}
        own |= {"feature_type": "cross layer transcoder", "activation": node.value}
        # Neuronpedia has its own labels for features.
        own |= {"clerp": "" if node.kind == "feature" else f"{node.kind} {layer}.{index}"}
    common = {"node_id": names[0], "jsNodeId": names[1], "layer": str(layer), "ctx_idx": at}
    return common | {"feature_type": node.kind, "clerp": ""} | own


def _metadata(origin: Origin, slug: str, scan: str) -> Json:
    [tokens], settings = origin.prompts["prompt"], origin.settings
    return {
        "slug": slug,
        "scan": scan,
        "transcoder_list": [],
        "prompt_tokens": origin.labels(tokens),
        "prompt": b"".join(origin.token_bytes(tokens)).decode(errors="replace"),
        "node_threshold": settings["node_threshold"],
        "schema_version": 1,
        "info": {"generator": {"name": "ember", "version": __version__}},
        "generation_settings": {"max_feature_nodes": settings["max_nodes"]},
        "pruning_settings": {key: settings[key] for key in ("node_threshold", "edge_threshold")},
    }


def _links(edges: Edges, ids: list[str]) -> Iterator[list[Json]]:
    for first in range(0, len(edges.weights), ROWS_AT_ONCE):
        part = (each.tolist() for each in edges.only(slice(first, first + ROWS_AT_ONCE)))
        yield [
            {"source": ids[a], "target": ids[b], "weight": x} for a, b, x in zip(*part, strict=True)
        ]


def write_for_viewer(
    path: Path,
    origin: Origin,
    nodes: Sequence[Node],
    edges: Edges,
    influences: Doubles,
    scan: str,
) -> None:
    """Write the graph. Each node gets its cumulative share of `influences`, those of all traced."""
    falling = -np.sort(-influences)
    shares = np.cumsum(falling) / (falling.sum() or 1)
    likeliest = next(node for node in nodes if node.kind == "logit")
    described = [_described(node, node is likeliest) for node in nodes]
    for node, own in zip(nodes, described, strict=True):
        if node.kind != "logit":
            own["influence"] = float(shares[np.searchsorted(-falling, -node.influence)])
    empty: Json = {
        "pinnedIds": [],
        "supernodes": [],
        "linkType": "both",
        "clickedId": "",
        "sg_pos": "",
    }
    head = {"metadata": _metadata(origin, path.stem, scan), "qParams": empty, "nodes": described}
    ids = [own["node_id"] for own in described]
    write_json_in_parts(path, head, "links", "[]", _links(edges, ids))
