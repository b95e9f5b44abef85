"""The attribution graph: which neurons or features lead to one prompt's next token, and how."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from ember import EmberError, Model
from ember.api.access import reader_of, require_one_stream
from ember.api.prompts import Answer
from ember.errors import finite_number, is_many
from ember.formats.vocabulary import TokenType
from ember.records.fields import AtLeast, Count, Stored
from ember.research.graphs import pruning
from ember.research.graphs.features import require_transcoders
from ember.research.graphs.graph import AttributionGraph, Figures
from ember.research.graphs.logits import LogitNodes, logits_of, promoted_by
from ember.research.graphs.nodes import EMBEDDING, ERROR, LOGIT, Nodes
from ember.research.graphs.tracing import Tracer, kind_of, traced
from ember.research.runner.declaration import Prompt, job
from ember.research.runner.runner import Runner
from ember.text.tokenizer import vocabulary_of

_MOST_PROMOTING = 1000  # Each of these nodes takes a row through the output head.
#: Gemma Scope 2's transcoders for chat models were not trained on these first tokens.
_GEMMA_3_START = [b"<bos>", b"<start_of_turn>", b"user", b"\n"]


def _skipped(model: Model, tokens: list[int], given: int | None) -> int:
    if given is not None:
        if given >= len(tokens):
            raise EmberError(f"skip is {given}, but the prompt has only {len(tokens)} token(s)")
        return given
    start, vocabulary = model.tokenizer.token_bytes(tokens[:4]), vocabulary_of(model.tokenizer)
    if model.saes and model.info.architecture == "gemma3" and start == _GEMMA_3_START:
        return min(4, len(tokens) - 1)
    is_control = TokenType.CONTROL in vocabulary.types[tokens[0] : tokens[0] + 1]
    return int(len(tokens) > 1 and (is_control or tokens[0] == model.tokenizer.bos_id))


def _share(name: str, value: object) -> float:
    if not 0 < (share := finite_number(name, value)) <= 1:
        raise EmberError(f"{name} is a share, above 0 and at most 1, not {value!r}")
    return share


def _read(
    run: Runner, prompt: Prompt, right: Answer | Iterable[Answer] | None, wrong: Answer | None
) -> tuple[list[int], list[int] | None, int | None]:
    """The ids of the prompt, which an answer's join can change, and of the answers."""
    listed: list[Any] = [] if right is None else list(right) if is_many(right) else [right]
    if right is not None and not listed:
        raise EmberError("right is empty: leave it out for the likeliest tokens")
    if wrong is not None and not listed:
        raise EmberError("wrong needs right, the token that is measured against it")
    given, reader = listed if wrong is None else [*listed, wrong], reader_of(run.model)
    advice = "a graph explains one token, so give the first, or move it into the prompt"
    [tokens], found = reader.answered([run.prompt(prompt)], given, single=True, advice=advice)
    if not all(found):
        raise EmberError("an answer is empty")
    if len({*(ids := [token for [token] in found])}) < len(ids):
        raise EmberError(f"the answers must differ, but they are {reader.shown(ids)}")
    run.recorded["prompt"] = [tokens]
    return tokens, ids[: len(listed)] or None, None if wrong is None else ids[-1]


def _all_nodes(
    model: Model, tokens: list[int], skip: int, units: Nodes, logits: LogitNodes
) -> Nodes:
    n_layers, positions = model.info.n_layers, np.arange(len(tokens))
    errors = [Nodes.of(ERROR, layer, positions[skip:], 0) for layer in range(n_layers)]
    ends = Nodes.of(LOGIT, n_layers, positions[-1], logits.ids, logits.values)
    return Nodes.joined(
        [Nodes.of(EMBEDDING, -1, positions, tokens), units, *errors, ends]
    ).in_order()


@job()
def attribution_graph(
    run: Runner,
    prompt: Prompt,
    right: Annotated[Answer | Iterable[Answer] | None, Stored(list[int])] = None,
    wrong: Annotated[Answer | None, Stored(int | None)] = None,
    *,
    max_nodes: Annotated[int | None, AtLeast(1), Stored(Count)] = None,
    node_threshold: Annotated[float | None, Stored(float)] = None,
    edge_threshold: float = 0.98,
    max_edges: Count = 500_000,
    skip: Annotated[int | None, Stored(int)] = None,
    verify: int = 0,
) -> AttributionGraph:
    """Trace the next token's logits back through the neurons, or through spliced transcoders.

    An edge is one node's direct effect on another, with attention patterns, norms' scales and the
    MLPs between them held as they were.

    Args:
        model: A loaded model. If it has transcoders, their features take the neurons' place.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        right: A token, or a list of tokens, whose logits to explain. By default, the likeliest
            ones, up to 95% of the probability and 10 at most.
        wrong: A token whose logit is taken from each of those. By default, the mean logit is.
        max_nodes: How many neurons or features to trace at most. By default, 200 neurons or 7,500
            features. The others count as error.
        node_threshold: Keep the nodes that have this share of the influence. By default, 0.8 for
            features, and 1 for neurons, which are already few.
        edge_threshold: Keep the edges that have this share of it.
        max_edges: The most edges to keep.
        skip: The MLPs count as constants at so many first positions. By default, at a first token
            such as BOS, which says nothing of the prompt.
        verify: How many of the strongest nodes to remove in the real model, for `verification`.
    """
    require_one_stream(run.model, "an attribution graph", "use attribution_patching")
    model, (tokens, ids, other) = run.model, _read(run, prompt, right, wrong)
    kind = kind_of(model)
    node_threshold = kind.default_share if node_threshold is None else node_threshold
    node_threshold = _share("node_threshold", node_threshold)
    edge_threshold = _share("edge_threshold", edge_threshold)
    if model.saes:
        require_transcoders(model)
    skip, max_nodes = _skipped(model, tokens, skip), max_nodes or kind.default_limit
    logits, units = logits_of(model, tokens, ids, other), kind(model, tokens, skip)
    # The likeliest tokens are recorded, so that a comparison explains the same ones.
    run.used(right=logits.ids, wrong=other, max_nodes=max_nodes, skip=skip)
    run.used(node_threshold=node_threshold, edge_threshold=edge_threshold)
    run.used(verify=0)  # A checkpoint serves any value of `verify`.
    run.begin([tokens])

    nodes = _all_nodes(model, tokens, skip, units.chosen(logits.direction, max_nodes), logits)
    is_here = run.options.get("scheduler") is None
    wiring = units.wiring(nodes, logits.directions) if is_here else None
    tracer = Tracer(tokens, skip, nodes, logits.directions, wiring)
    flows, kept, pool = traced(run, tracer, logits, node_threshold, max_edges)
    del tracer, wiring
    kept, best = pruning.connected(nodes, kept, pool.best(edge_threshold))

    order = np.argsort(-flows["reach"], kind="stable").astype(np.int32)
    order = order[kept[order]]
    promoting = np.sort(order[nodes.are_units[order]][:_MOST_PROMOTING])
    biases = np.where(nodes.are_targets, nodes.values - flows["sums"], 0)
    graph = AttributionGraph(
        tokens,
        "features" if model.saes else "neurons",
        *pruning.pruned_scores(nodes, flows, best),
        *pruning.scores_of(nodes, flows["reach"]),
        _all=nodes,
        _figures=Figures(flows["reach"], flows["effects"], biases),
        _kept=order,
        _sources=best.sources,
        _targets=best.targets,
        _weights=best.weights,
        _promoting=promoting,
        _promoted=promoted_by(model, units.written(nodes[promoting])),
        _direction=logits.direction,
        _model=model,
    )
    run.used(verify=verify)
    if not verify or not len(promoting):
        return graph
    brief: Any = {name: run.options.get(name) for name in ("progress", "scheduler", "memory")}
    return replace(graph, verification=graph.verify(verify, **brief))
