"""Steering: directions from contrasting prompts, added to the residual stream."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ember.errors import EmberError, as_path, finite_number, whole_number, whole_numbers
from ember.experiments import Add, Edits
from ember.formats.control_vectors import read_control_vector, write_control_vector
from ember.generation import Completion
from ember.model import Model
from ember.prompts import Prompt
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups, token_lists
from ember.text.sampling import SamplerChain

Layers = int | Iterable[int] | None


class ControlVector:
    """`directions[layer]` is added to that layer's output, as llama.cpp's control vectors are."""

    def __init__(self, directions: Mapping[int, ArrayLike], architecture: str = "") -> None:
        self.architecture = architecture
        self.directions = {
            whole_number("a layer", layer, 0): Add("0:after_layer", vector).array
            for layer, vector in sorted(dict(directions).items())
        }
        shapes = {vector.shape for vector in self.directions.values()}
        if len(shapes) != 1 or len(min(shapes)) != 1:
            raise EmberError(f"directions must be vectors of one length, not {sorted(shapes)}")
        if not all(np.isfinite(vector).all() for vector in self.directions.values()):
            raise EmberError("a direction is not finite")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ControlVector:
        return cls(*read_control_vector(as_path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a GGUF file for llama.cpp's `--control-vector`."""
        write_control_vector(as_path(path), self.directions, self.architecture)

    def edits(self, strength: float = 1.0, layers: Layers = None) -> Edits:
        """The experiment that adds `strength` times each direction, at every position."""
        factor = np.float32(finite_number("a strength", strength))
        chosen = list(self.directions) if layers is None else whole_numbers("layers", layers)
        if missing := [layer for layer in chosen if layer not in self.directions]:
            raise EmberError(
                f"there is no direction for layer {missing[0]}: only {[*self.directions]}"
            )
        return Edits(Add(f"{n}:after_layer", factor * self.directions[n]) for n in chosen)


def steering_vector(
    model: Model,
    positive: Prompts,
    negative: Prompts,
    layers: Layers = None,
    *,
    progress: bool = False,
) -> ControlVector:
    """The mean, over pairs, of the difference in each layer's output at the last token.

    The default is the middle layer alone. Directions are not normalised.
    """
    sides = token_lists(model, positive, "positive"), token_lists(model, negative, "negative")
    if len(sides[0]) != len(sides[1]):
        raise EmberError(
            f"there are {len(sides[0])} positive prompts, but {len(sides[1])} negative"
        )
    chosen = whole_numbers("layers", model.info.n_layers // 2 if layers is None else layers)
    sites = [f"{layer}:after_layer" for layer in chosen]
    sums = np.zeros((len(chosen), model.info.hidden_size))
    with progress_bar(progress, "contrasting", 2 * len(sides[0]), "prompt") as bar:
        for sign, ids in zip((1, -1), sides, strict=True):
            for group in groups(ids):
                for run in model.run_batch([ids[i] for i in group], sites, "none"):
                    sums += sign * np.array([run[site][-1] for site in sites], np.float64)
                bar.update(len(group))
    directions = dict(zip(chosen, sums / len(sides[0]), strict=True))
    return ControlVector(directions, model.info.architecture)


def strength_sweep(
    model: Model,
    prompt: Prompt,
    vector: ControlVector,
    strengths: Iterable[float],
    max_tokens: int = 32,
    sampler: SamplerChain | None = None,
    *,
    layers: Layers = None,
    progress: bool = False,
) -> dict[float, Completion]:
    """A completion for each strength. All share one seed, so only the steering differs."""
    if not isinstance(vector, ControlVector) or not isinstance(strengths, Iterable):
        raise EmberError("expected a ControlVector and a list of strengths")
    ids = model._ids(prompt)
    experiments = {finite_number("a strength", s): vector.edits(s, layers) for s in strengths}
    if isinstance(sampler, SamplerChain):
        sampler = sampler._seeded()
    results = {}
    with progress_bar(progress, "steering", len(experiments), "strength") as bar:
        for strength, edits in experiments.items():
            results[strength] = model.complete(ids, max_tokens, sampler, experiment=edits)
            bar.update()
    return results
