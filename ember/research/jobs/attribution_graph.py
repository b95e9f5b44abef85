"""The attribution graph: which neurons or features lead to one prompt's next token, and how."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model
from ember.api.model import reader_of
from ember.api.prompts import Answer
from ember.errors import finite_number, is_many
from ember.formats.vocabulary import TokenType
from ember.plan.values import Floats
from ember.records.fields import AtLeast, Count, Stored
from ember.research.graphs import pruning
from ember.research.graphs.features import Features, require_transcoders
from ember.research.graphs.graph import AttributionGraph, Figures
from ember.research.graphs.logits import Logits, logits_of, promoted_by
from ember.research.graphs.neurons import Neurons
from ember.research.graphs.nodes import EMBEDDING, ERROR, LOGIT, Mask, Nodes
from ember.research.graphs.wiring import Wiring
from ember.research.runner.declaration import Prompt, job
from ember.research.runner.items import Item, Work
from ember.research.runner.runner import Runner, Stage
from ember.text.tokenizer import vocabulary_of

_TARGETS_AT_ONCE = 32  # Their rows are summed together, so another number gives other bits.
_BATCH_ROWS = 4096
_MOST_PROMOTING = 1000  # Each takes a row through the output head.
#: Gemma Scope 2's transcoders for chat models were not trained on these first tokens.
_GEMMA_3_START = [b"<bos>", b"<start_of_turn>", b"user", b"\n"]


def _kind_of(model: Model) -> type[Neurons | Features]:
    return Features if model.saes else Neurons


@dataclass
class _Rows:
    """Computes the rows of a batch's targets. A worker makes its own wiring, once for a job."""

    tokens: list[int]
    skip: int
    nodes: Nodes
    directions: Floats
    wiring: Wiring | None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, work: Work) -> list[Floats]:
        rows = (self.wiring or self._on_a_worker(work.model)).edges(
            np.concatenate(work.data).tolist()
        )
        return np.split(rows, np.cumsum(list(map(len, work.data)))[:-1])

    def _on_a_worker(self, model: Model) -> Wiring:
        """A worker is not told when a job ends, so it frees a wiring that has been idle."""
        with _LOCK:
            if self.key in _WIRINGS:
                wiring, timer = _WIRINGS[self.key]
                timer.cancel()
            else:
                units = _kind_of(model)(model, self.tokens, self.skip)
                wiring = units.wiring(self.nodes, self.directions)
            timer = threading.Timer(_IDLE_SECONDS, _forget, [self.key])
            _WIRINGS[self.key], timer.daemon = (wiring, timer), True
            timer.start()
        return wiring


_IDLE_SECONDS = 120.0
_LOCK, _WIRINGS = threading.Lock(), dict[str, tuple[Wiring, threading.Timer]]()


def _forget(key: str) -> None:
    with _LOCK:
        _WIRINGS.pop(key, None)


def _rows(
    run: Runner, rows: _Rows, wanted: Mask, what: str, state: pruning.State
) -> Iterator[tuple[NDArray[np.intp], Floats]]:
    """Some targets and their rows at a time, from the top layer down."""
    nodes, items = rows.nodes, []
    targets = np.flatnonzero(wanted & nodes.are_targets)[::-1]
    for layer, alike in groupby(targets, nodes.layers.__getitem__):
        every = np.fromiter(alike, np.intp)
        for own in np.split(every, range(_TARGETS_AT_ONCE, len(every), _TARGETS_AT_ONCE)):
            tokens = [token for at in nodes.positions[own] for token in rows.tokens[: at + 1]]
            n_bytes = 8 * len(own) * len(nodes) * run.model.info.n_layers
            items.append(Item(0, tokens, n_bytes, own, layer, len(own)))
    stage = Stage(rows, what, "node", _BATCH_ROWS, sharing=False)
    return ((item.data, value) for item, value in run.each(stage, items, state))


def _traced(
    run: Runner, rows: _Rows, logits: Logits, node_threshold: float, max_edges: int
) -> tuple[pruning.State, Mask, pruning.EdgePool]:
    """The nodes' flows, which of them are kept, and the best edges among those."""
    nodes, kept = rows.nodes, np.ones(len(rows.nodes), bool)
    flows = pruning.new_flows(nodes, logits.probabilities, logits.shares)
    if is_pruned := node_threshold < 1:  # Otherwise one pass does for the nodes and the edges.
        for targets, edges in _rows(run, rows, kept, "weighing nodes", flows):
            pruning.pass_down(flows, nodes, targets, edges)
        kept = pruning.kept_nodes(nodes, flows["reach"], node_threshold)
    pool = pruning.EdgePool(nodes, kept, flows["reach"], max_edges, _TARGETS_AT_ONCE)
    state = {"flows": flows, "pool": pool.state}
    for targets, edges in _rows(run, rows, kept, "weighing edges", state):
        pool.add(targets, edges)
        if not is_pruned:
            pruning.pass_down(flows, nodes, targets, edges)
    return flows, kept, pool


def _skipped(model: Model, tokens: list[int], given: int | None) -> int:
    if given is not None:
        if given >= len(tokens):
            raise EmberError(f"skip is {given}, but the prompt has only {len(tokens)} token(s)")
        return given
    start, vocabulary = model.tokenizer.token_bytes(tokens[:4]), vocabulary_of(model.tokenizer)
    if model.saes and model.info.architecture == "gemma3" and start == _GEMMA_3_START:
        return min(4, len(tokens) - 1)
    is_control = (
        tokens[0] < len(vocabulary.types) and vocabulary.types[tokens[0]] == TokenType.CONTROL
    )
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


def _all_nodes(model: Model, tokens: list[int], skip: int, units: Nodes, logits: Logits) -> Nodes:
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
    model, (tokens, ids, other) = run.model, _read(run, prompt, right, wrong)
    kind = _kind_of(model)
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
    run.used(verify=0)  # A checkpoint serves any number.
    run.begin([tokens])

    nodes = _all_nodes(model, tokens, skip, units.chosen(logits.direction, max_nodes), logits)
    is_here = run.options.get("scheduler") is None
    wiring = units.wiring(nodes, logits.directions) if is_here else None
    rows = _Rows(tokens, skip, nodes, logits.directions, wiring)
    flows, kept, pool = _traced(run, rows, logits, node_threshold, max_edges)
    del rows, wiring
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
