"""Composition scores: how much of what one head can write a later head can read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np

from ember import EmberError, Model
from ember.api.access import parts_of, require_one_stream
from ember.display import About, Axis, Labelled, View
from ember.plan.heads import Heads, why_no_heads
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, DamagedResult
from ember.records.origin import Origin
from ember.records.result import Result, origin_of
from ember.research.runner.declaration import job
from ember.research.runner.items import Item, Work
from ember.research.runner.runner import Arrays, Runner, Stage

Kind = Literal["q", "k", "v"]

_INPUTS = {"q": "queries", "k": "keys", "v": "values"}
# This share is added to a Gram matrix's diagonal. It is more than float32's rounding can take.
_JITTER = 2e-6


@dataclass(frozen=True, eq=False)
class CompositionScores(Result):
    """The result of `composition_scores`.

    Attributes:
        kind: "q", "k" or "v": the later head's input.
        values: [from layer, head, to layer, head]. It is 0 unless the first layer is the earlier,
            and NaN for a layer that has no attention, or no keys, of its own.
    """

    kind: Kind
    values: Annotated[Doubles, Axes("from_layer", "from_head", "to_layer", "to_head")]

    def _completed(self, origin: Origin) -> Self:
        if self.values.shape != (origin.model.info.n_layers, origin.model.info.n_heads) * 2:
            raise DamagedResult("values", "they are not of this model's layers and heads")
        return self

    def _effect(self) -> Labelled:
        cells, layers = self._labelled("values"), np.arange(len(self.values))
        is_earlier = (layers[:, None] < layers)[:, None, :, None]
        cells = replace(cells, values=np.where(is_earlier, self.values, np.nan))
        return cells.named("score", f"{self.kind.upper()}-composition", signed=False)

    def _about(self) -> About:
        return self._source("from its weights alone", prompts=False)

    def _views(self) -> list[View]:
        effect, (n_layers, n_heads) = self._effect(), self.values.shape[:2]
        names = [f"{layer}.{head}" for layer, head in np.ndindex(n_layers, n_heads)]
        axes = Axis("from head", names[:-n_heads]), Axis("to head", names[n_heads:])
        cells = effect.values.reshape(len(names), -1)[:-n_heads, n_heads:]
        note = "5.1 is head 1 of layer 5."
        if origin := origin_of(self):
            note += f" Random weights would score about {origin.model.info.hidden_size**-0.5:.3f}."
        title = f"What heads give to later heads' {_INPUTS[self.kind]}"
        return [replace(effect, values=cells, axes=axes).view(title, note), self._largest()]


def _triangles(model: Model, matrices: Floats) -> Floats:
    """For each [head_dim, hidden] matrix M, an R for which R.T @ R is M @ M.T.

    R then stands for M.T wherever only a Frobenius norm is wanted. This is Cholesky's rule, written
    out because LAPACK's bits differ between CPUs.
    """
    rest = np.array([model.matmul(each, each) for each in matrices], np.float64)
    floors = _JITTER * np.diagonal(rest, axis1=1, axis2=2) + 1e-300
    triangles = np.zeros_like(rest)
    for at in range(rest.shape[1]):
        rest[:, at, at] = np.maximum(rest[:, at, at], 0) + floors[:, at]
        row = triangles[:, at, at:] = rest[:, at, at:] / np.sqrt(rest[:, at, at, None])
        rest[:, at + 1 :, at + 1 :] -= row[:, 1:, None] * row[:, None, 1:]
    return triangles.astype(np.float32)


def _shrunk(model: Model, n_heads: int, far: Floats, near: Floats) -> Floats:
    """Each head's product far.T @ near, as [heads, head_dim, hidden] of the norm 1.

    Only `near` meets the other head. Either may be shared by several heads.
    """
    triangles, out = _triangles(model, far), np.empty((n_heads, *near.shape[1:]), np.float32)
    for head, own in enumerate(out):
        triangle, matrix = (each[head * len(each) // n_heads] for each in (triangles, near))
        product = model.matmul(triangle, matrix.T)
        size = np.sqrt(np.square(product).sum(axis=1).sum(dtype=np.float64))
        np.divide(product, np.float32(size or 1), out=own)
    return out


def _matrix(heads: Heads, stage: str) -> Floats:
    return heads.writing() if stage == "output" else heads.reading(stage)[0]


def _scores(kind: Kind, fold: bool, layers: list[int], work: Work) -> list[Arrays]:
    """Score the items, which are earlier layers. All are held while each later one is read once."""
    model, info, plan = work.model, work.model.info, parts_of(work.model).backend.plan
    stages = {"q": ("key", "query"), "k": ("query", "key"), "v": ("output", "value")}[kind]
    senders = dict[int, Floats]()
    found = {
        item.data: np.zeros((info.n_heads, info.n_layers, info.n_heads)) for item in work.items
    }
    for layer in (each for each in layers if each >= min(found)):
        heads = Heads(plan, layer, fold)
        if senders:
            reading = _shrunk(model, info.n_heads, *(_matrix(heads, each) for each in stages))
            rows = reading.reshape(-1, info.hidden_size)
            for earlier, writing in senders.items():
                squares = model.matmul(writing.reshape(-1, info.hidden_size), rows)
                np.square(squares, out=squares)
                by_column = squares.reshape(*writing.shape[:2], -1).sum(axis=1, dtype=np.float32)
                sums = by_column.reshape(info.n_heads, info.n_heads, -1).sum(2, dtype=np.float64)
                found[earlier][:, layer] = np.sqrt(sums)
            work.advance(len(senders))
        if layer in found:
            value, output = _matrix(heads, "value"), _matrix(heads, "output")
            senders[layer] = _shrunk(model, info.n_heads, value, output)
    return [{"values": each} for each in found.values()]


@job()
def composition_scores(run: Runner, kind: Kind, *, fold_norms: bool = True) -> CompositionScores:
    """Score every pair of heads by how much the later one reads of what the earlier one writes.

    A score is |AB| / (|A| |B|) in Frobenius norms. A is the earlier head's `OV`. B is the later
    head's `QK` for "q", the transpose of that for "k", and its `OV` for "v".

    Args:
        model: A loaded model. Only its weights are read, a few layers at a time.
        kind: "q", "k" or "v": the later head's input.
        fold_norms: As in `Model.head`.

    Returns:
        A `CompositionScores`, whose `values` are [from layer, head, to layer, head].
    """
    require_one_stream(run.model, "composition", "use head_scores or patch_sweep")
    model = run.model = run.model.unspliced() if run.model.saes else run.model
    info, plan = model.info, parts_of(model).backend.plan
    layers = [layer for layer in range(info.n_layers) if not why_no_heads(plan, layer)]
    if len(layers) < 2:
        raise EmberError("composition needs two layers with attention heads of their own")
    found = {"values": run.full([info.n_layers, info.n_heads] * 2, 0.0)}
    items = []
    for number, layer in enumerate(layers[:-1]):
        n_bytes = 4 * info.hidden_size * info.n_heads * Heads(plan, layer, False).head_dim
        items.append(Item(number, [], n_bytes, layer, steps=len(layers) - 1 - number))
    stage = Stage(partial(_scores, kind, fold_norms, layers), "composing", "pair of layers")
    for item, value in run.each(stage, items, found):
        found["values"][item.data] = value["values"]
    absent = sorted({*range(info.n_layers)} - {*layers})
    found["values"][absent] = found["values"][:, :, absent] = np.nan
    return CompositionScores(kind, found["values"])
