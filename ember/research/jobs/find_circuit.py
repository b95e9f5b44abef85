"""Edge attribution patching, which scores every edge of a model to find a circuit."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import numpy as np

from ember import EmberError
from ember.backends.capacity import claim_memory
from ember.backends.meanwhile import meanwhile
from ember.errors import warn
from ember.formats.json_files import Json
from ember.formats.sae import ADDED_STAGES
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, Count, RandomSeed
from ember.research.circuits.circuit import Circuit, Method
from ember.research.circuits.graph import Graph
from ember.research.circuits.pairs import Group, items_of, pairs_of
from ember.research.circuits.pieces import Pieces
from ember.research.circuits.scoring import early_sites, edge_scores
from ember.research.circuits.validation import Validation
from ember.research.measures import Divergence, Measure, require_gradients, site_of
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import Prompts, job, replays
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage

DEFAULT_STEPS, DEFAULT_EDGES = 5, 200


def _corruptions(method: str, steps: int | None, measures: list[Measure]) -> list[float]:
    """For each run that gives a gradient, how far its embedding is toward the corrupt one."""
    require_gradients(measures)
    if method == "eap-ig":
        count = DEFAULT_STEPS if steps is None else steps
        claim_memory(32 * count, f"{count:,} steps")
        return [(count - step) / count for step in range(count)]
    if steps is not None:
        raise EmberError("steps go with the method eap-ig: eap takes one gradient")
    if any(isinstance(measure, Divergence) for measure in measures):
        raise EmberError(
            "a KL divergence has a gradient of zero at the clean run, where EAP takes it: "
            "use the method eap-ig"
        )
    return [0.0]


def _scored(
    graph: Graph, corruptions: list[float], work: Work
) -> list[tuple[Doubles, float, float]]:
    """Each pair's scores, and its clean and corrupt metric."""
    pieces, early = Pieces(work.model), early_sites(work.model, graph, work.data)
    with meanwhile(pieces.preparing(graph)):
        group = Group(work.model, work.data, graph.sites, graph.sites, early)
        scores = edge_scores(graph, pieces, group, corruptions, work.advance)
    return list(zip(scores, group.clean_values, group.corrupt_values, strict=True))


def _add_squares(squares: Floats, total: Doubles, n_before: int, own: Doubles) -> None:
    """Add `own` to the squares of `n_before` others by Welford's rule, a few rows at a time."""
    for first in range(0, len(own) if n_before else 0, 64):
        rows = slice(first, first + 64)
        squares[rows] += np.square(own[rows] - total[rows] / n_before) * (n_before / (n_before + 1))


@job()
def find_circuit(
    run: Runner,
    clean: Prompts,
    corrupt: Prompts,
    *,
    metric: AnyMetric,
    method: Method = "eap-ig",
    steps: Count | None = None,
    n_edges: int | None = None,
) -> Circuit:
    """Score every edge between the input, the heads, the MLPs and the logits, by gradients.

    Args:
        model: A loaded model.
        clean: One prompt, or a list of prompts.
        corrupt: For each clean prompt, one with as many tokens. Pairs may differ in length.
        metric: A built-in metric. With `activation` or `projection`, the circuit ends at that site.
        method: "eap" takes the gradient of the clean run. "eap-ig" takes the mean of several runs,
            whose embeddings go from the corrupt prompt's toward the clean one's.
        steps: How many runs "eap-ig" takes. By default, 5.
        n_edges: The circuit is this many of the largest scores in magnitude, less the edges that
            lead nowhere. By default, 200, which is doubled until some path is left.
    """
    good, bad, measures = run.pairs(clean, corrupt, metric)
    site = site_of(measures)
    if run.model.saes and not (site and site.stage in ADDED_STAGES):
        run.model = run.model.unspliced()  # Unedited, SAEs change no bit.
    graph = Graph.of(model := run.model, site)
    pairs, corruptions = pairs_of(model, good, bad, measures), _corruptions(method, steps, measures)
    size = min(DEFAULT_EDGES, graph.n_edges) if n_edges is None else graph.checked_size(n_edges)
    run.used(steps=(steps := len(corruptions) if method == "eap-ig" else None))
    found: Arrays = {"scores": run.full(graph.all_edges.shape, 0.0, "the edges' scores")}
    found["values"] = run.full((2, len(pairs)), 0.0)
    # Each score's squared deviations from its mean, summed, and how many pairs they are of.
    claim_memory(found["scores"].nbytes * 3 // 2, "the edges' scores")
    found |= {"squares": np.zeros(graph.all_edges.shape, np.float32), "n_squared": np.zeros(1)}
    items = items_of(model, pairs, len(corruptions), found["scores"].nbytes)
    stage = Stage(partial(_scored, graph, corruptions), "scoring edges", "run", sharing=False)
    for item, (own, *values) in run.each(stage, items, found):
        _add_squares(found["squares"], found["scores"], item.number, own)
        found["n_squared"] += 1
        found["scores"] += own
        found["values"][:, item.number] = values
    scores = found["scores"]
    scores /= len(pairs)
    if not np.isfinite(scores).all():
        raise EmberError("the edges' scores are not finite")
    while size and not graph.pruned(graph.largest(scores, size)).any():
        if n_edges is not None:
            warn(f"the {size} largest edges make no path {graph.course}: ask for more")
            break
        size = min(2 * size, graph.n_edges)
    run.used(n_edges=size)
    # An old checkpoint may have had no squares.
    has_spread = 1 < len(pairs) == found["n_squared"][0]
    deviations = found["squares"]
    deviations /= max(1, len(pairs) - 1)
    return Circuit(
        metric=run.metric_name,
        method=method,
        steps=steps,
        n_edges=size,
        clean=found["values"][0],
        corrupt=found["values"][1],
        _n_kv_heads=graph.n_kv_heads,
        _is_parallel=graph.is_parallel,
        _senders=graph.senders,
        _receivers=[receiver.name for receiver in graph.receivers],
        _scores=scores,
        _deviations=np.sqrt(deviations, out=deviations) if has_spread else None,
        _sink_start=graph.sink and graph.sink.start,
        _convolutions=graph.convolutions or None,
        _model=model,
        _pairs=pairs,
    )


@replays("find_circuit")
def _again(
    run: Runner,
    clean: Prompts,
    corrupt: Prompts,
    held_out_clean: Prompts | None = None,
    held_out_corrupt: Prompts | None = None,
    *,
    metric: AnyMetric,
    held_out_metric: AnyMetric | None = None,
    method: Method,
    steps: Count | None,
    n_edges: int,
) -> Circuit:
    """A file also has the pairs and the metric that were last given to `on`."""
    given: Json = {"method": method, "steps": steps, "n_edges": n_edges, **run.options}
    circuit = find_circuit(run.model, clean, corrupt, metric=metric, **given)
    if held_out_clean is None or held_out_corrupt is None or held_out_metric is None:
        return circuit
    return circuit.on(held_out_clean, held_out_corrupt, metric=held_out_metric, **run.options)


@replays("validate_circuit")
def _validated_again(
    run: Runner,
    clean: Prompts,
    corrupt: Prompts,
    held_out_clean: Prompts,
    held_out_corrupt: Prompts,
    *,
    metric: AnyMetric,
    held_out_metric: AnyMetric,
    method: Method,
    steps: Count | None,
    n_edges: int,
    sizes: Annotated[list[int], Axes("size")],
    random: int,
    seed: RandomSeed,
) -> Validation:
    """A validation's file has the call that found the circuit, and a replay finds it again."""
    given: Json = {"method": method, "steps": steps, "n_edges": n_edges, **run.options}
    circuit = find_circuit(run.model, clean, corrupt, metric=metric, **given)
    checks: Json = {"sizes": sizes, "random": random, "seed": seed, **run.options}
    return circuit.validate(held_out_clean, held_out_corrupt, metric=held_out_metric, **checks)
