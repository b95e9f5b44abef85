"""For each kind of result, the one number for each component by which two models are compared."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Run, Score
from ember.records.origin import Savable, values_of
from ember.research.arrays import Doubles
from ember.research.attention import HeadScores, Patterns
from ember.research.attribution import Attribution
from ember.research.circuits.circuit import Circuit
from ember.research.circuits.graph import Graph
from ember.research.findings.axes import labels_along
from ember.research.findings.recomputing import BATCHES
from ember.research.grids import AblationSweep, PatchSweep
from ember.research.lens import Lens
from ember.research.path_patching import PathPatch
from ember.research.survey import FeatureSurvey
from ember.research.sweeps import Sweep
from ember.research.token_scores import Saliency
from ember.text.probabilities import softmax


class Effects(NamedTuple):
    """`cells` has an axis for each list of `labels`. NaN is a component that does not exist."""

    quantity: str
    cells: NDArray[np.floating[Any]]
    labels: list[list[str]]
    signed: bool = True
    separator: str = ", "


class Names(Sequence[str]):
    """The names of some of the cells. They are made when asked for, since there may be millions."""

    def __init__(self, effects: Effects, kept: NDArray[np.intp]) -> None:
        self._labels, self._separator, self._kept = effects.labels, effects.separator, kept

    def __repr__(self) -> str:
        return f"<the names of {len(self):,} components>"

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        cell = np.unravel_index(self._kept[index], [len(each) for each in self._labels])
        pairs = zip(self._labels, cell, strict=True)
        return self._separator.join(labels[at] for labels, at in pairs)


def _on_axes(result: Savable, quantity: str, cells: Any, axes: str, signed: bool = True) -> Effects:
    values, pairs = values_of(result), zip(axes.split(), cells.shape, strict=True)
    labels = [labels_along(axis, size, result.origin, values) for axis, size in pairs]
    return Effects(quantity, cells, labels, signed)


def _of_attribution(result: Attribution) -> Effects:
    heads, mlps = result.heads.mean(axis=0), result.mlps.mean(axis=0)
    names = [f"layer {layer}, head {head}" for layer, head in np.ndindex(heads.shape)]
    names += [*(f"layer {layer}, MLP" for layer in range(len(mlps))), "embedding"]
    cells = np.concatenate([heads.ravel(), mlps, [result.embedding.mean()]])
    return Effects("part of the logit difference", cells, [names])


def _of_circuit(circuit: Circuit) -> Effects:
    values = values_of(circuit)
    graph = Graph(circuit.origin.model.info, values["n_kv_heads"], values["is_parallel"])
    cells = np.where(graph.all_edges, values["scores"], np.nan).T
    return Effects("edge's score", cells, [values["senders"], values["receivers"]], separator="->")


def _of_head_scores(scores: HeadScores) -> Effects:
    kinds = values_of(scores)
    effects = _on_axes(
        scores, "head's score", np.stack([*kinds.values()]), "kind layer head", signed=False
    )
    effects.labels[0] = [kind.replace("_", " ") for kind in kinds]
    return effects


def _of_lens(lens: Lens, first: Lens) -> Effects:
    cells = np.zeros(lens.logits.shape[:2])
    for at, token in np.ndenumerate(first.logits.argmax(axis=-1)):
        cells[at] = softmax(lens.logits[at])[token]
    return _on_axes(lens, "probability of the saved best token", cells, "site column", signed=False)


def _of_patterns(result: Patterns) -> Effects:
    cells = np.where(np.tri(len(result.tokens)), np.stack([*result.patterns.values()]), np.nan)
    return _on_axes(result, "attention weight", cells, "pattern query key", signed=False)


def _of_scores(scores: Sequence[Score]) -> Effects:
    names = [
        f"prompt {number}, position {at} {label!r}"
        for number, score in enumerate(scores)
        for at, label in enumerate(score.origin.labels(score.tokens[score.start :]), score.start)
    ]
    cells = np.concatenate([score.logprobs for score in scores])
    return Effects("log-probability", cells, [names], signed=False)


def _of_runs(runs: Sequence[Run]) -> Effects:
    cells: Doubles = np.array([softmax(run.logits[-1]) for run in runs])
    prompts = [f"prompt {number}" for number in range(len(runs))]
    tokens = [f"token {token}" for token in range(cells.shape[1])]
    return Effects("probability of the next token", cells, [prompts, tokens], signed=False)


def require_effects(result: Savable) -> None:
    """Before any work."""
    origin = result.origin
    if origin.job in ("complete_batch", "strength_sweep"):
        raise EmberError(
            f"a {origin.job} holds texts, which have no correlation. A plain replay on the other "
            "model shows where they part"
        )
    if origin.settings.get("logits") == "none" or (origin.job in BATCHES and not origin.n_items):
        raise EmberError(
            "a batch is compared by its last logits, and this one has none. research.compare "
            "(ember compare) compares two models layer by layer"
        )


def effects_of(result: Any, first: Any) -> Effects:
    """`first` is the saved result, and `result` is that or its twin from another model."""
    match result:
        case Sweep():
            return _on_axes(result, f"change in {result.metric}", result.change, "variant")
        case PatchSweep() | AblationSweep() | PathPatch():
            return _on_axes(result, f"change in {result.metric}", result.change, "layer column")
        case Attribution():
            return _of_attribution(result)
        case Circuit():
            return _of_circuit(result)
        case Saliency():
            signed = result.method != "gradient_norm"
            return _on_axes(result, "token's score", result.scores, "position", signed)
        case HeadScores():
            return _of_head_scores(result)
        case Lens():
            return _of_lens(result, first)
        case Patterns():
            return _of_patterns(result)
        case FeatureSurvey():
            return _on_axes(
                result, "feature's frequency", result.frequency, "feature", signed=False
            )
        case Score():
            return _of_scores([result])
    return _of_scores(result) if isinstance(result[0], Score) else _of_runs(result)
