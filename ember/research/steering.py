"""Steering: directions from contrasting prompts, added to the residual stream."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ember import Completion, EmberError, Model, Prompt, SamplerChain
from ember.errors import (
    as_path,
    brief,
    finite_number,
    indices_in,
    is_many,
    naming,
    whole_number,
    whole_numbers,
)
from ember.experiments import Add, Edits, PerPrompt
from ember.formats.control_vectors import read_control_vector, write_control_vector
from ember.formats.json_files import array_to_json
from ember.research.arrays import Floats
from ember.research.origins import SavableItems, describe_sampling, mark_items, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups, reader_of, require_model
from ember.research.views import ShownFinding
from ember.text.sampling import with_one_seed

Layers = int | Iterable[int] | None

_TOGETHER = 16  # Strengths that share their passes. Each holds a cache.


class ControlVector(ShownFinding):
    """Directions that are added to layers' outputs, as llama.cpp's control vectors are.

    Attributes:
        directions: For each of some layers, a float32 vector, [hidden].
        architecture: The family of the model that it is for, if that is known.
    """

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

    def __repr__(self) -> str:
        width = len(next(iter(self.directions.values())))
        return f"<ControlVector of width {width}, for layers {brief(list(self.directions))}>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ControlVector:
        """Read the control-vector GGUF file at `path`, from `save` or from llama.cpp."""
        return cls(*read_control_vector(as_path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GGUF file to `path`, which llama.cpp's `--control-vector` reads too."""
        write_control_vector(as_path(path), self.directions, self.architecture)

    def edits(self, strength: float = 1.0, layers: Layers = None) -> Edits:
        """The experiment that adds `strength` times each direction, at every position.

        With `layers`, only those layers' directions are added.
        """
        scaled = self.of_layers(layers)._scaled(strength)
        return Edits(Add(site, vector) for site, vector in scaled.items())

    def of_layers(self, layers: Layers) -> ControlVector:
        """A vector with only these layers' directions. None keeps all."""
        if layers is None:
            return self
        chosen = whole_numbers("layers", layers)
        if missing := [layer for layer in chosen if layer not in self.directions]:
            raise EmberError(
                f"there is no direction for layer {missing[0]}: only {[*self.directions]}"
            )
        return ControlVector({layer: self.directions[layer] for layer in chosen}, self.architecture)

    def _scaled(self, strength: float) -> dict[str, Floats]:
        factor = np.float32(finite_number("a strength", strength))
        return {f"{layer}:after_layer": factor * each for layer, each in self.directions.items()}


def _contrasted(model: Model, prompts: Prompts, name: str) -> list[list[int]]:
    """The ids of prompts whose last row can stand for them."""
    read = reader_of(model).one_or_many(prompts, name)
    for index, prompt in enumerate(read):
        with naming(f"{name}[{index}]"):
            prompt.refuse_first_position(prompt.select(-1), "a prompt's vector")
    return [prompt.ids for prompt in read]


def steering_vector(
    model: Model,
    positive: Prompts,
    negative: Prompts,
    layers: Layers = None,
    *,
    progress: bool = False,
) -> ControlVector:
    """The mean, over pairs of prompts, of the difference in a layer's output at the last token.

    Args:
        model: A loaded model.
        positive: One prompt, or a list of prompts.
        negative: As many prompts, which are subtracted.
        layers: Those that get a direction. By default, the middle one alone.
        progress: Show a bar.

    Returns:
        A `ControlVector`, whose directions are not normalised.
    """
    sides = _contrasted(model, positive, "positive"), _contrasted(model, negative, "negative")
    if len(sides[0]) != len(sides[1]):
        raise EmberError(
            f"there are {len(sides[0])} positive prompts, but {len(sides[1])} negative"
        )
    n_layers = model.info.n_layers
    chosen = indices_in("layer", n_layers // 2 if layers is None else layers, n_layers)
    sites = [f"{layer}:after_layer" for layer in chosen]
    sums = np.zeros((len(chosen), model.info.hidden_size))
    with progress_bar(progress, "contrasting", 2 * len(sides[0]), "prompt") as bar:
        for sign, ids in zip((1, -1), sides, strict=True):
            for group in groups(model, ids):
                for run in model.run_batch([ids[i] for i in group], sites, "none", positions=-1):
                    sums += sign * np.array([run[site][-1] for site in sites], np.float64)
                bar.update(len(group))
    directions = dict(zip(chosen, sums / len(sides[0]), strict=True))
    return ControlVector(directions, model.info.architecture)


class StrengthSweep(dict[float, Completion], SavableItems, ShownFinding):
    """What `strength_sweep` returns: a dict from each strength to its completion, with `save`."""

    def __repr__(self) -> str:
        return f"StrengthSweep({brief({strength: done.text for strength, done in self.items()})})"

    def _items(self) -> list[Completion]:
        return list(self.values())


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
) -> StrengthSweep:
    """Continue one prompt at several strengths of a control vector.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        vector: The directions to add.
        strengths: What they are multiplied by.
        max_tokens: The most tokens of each completion.
        sampler: None takes the likeliest token. All strengths share one seed, so only the steering
            differs.
        layers: Those whose directions are added. By default, all that `vector` has.
        progress: Show a bar.

    Returns:
        A dict from each strength to its `Completion`, which also has `save`.
    """
    require_model(model)
    if not isinstance(vector, ControlVector) or not is_many(strengths):
        raise EmberError("expected a ControlVector and a list of strengths")
    ids, vector = model.encode(prompt), vector.of_layers(layers)
    scaled = {finite_number("a strength", s): vector._scaled(s) for s in strengths}
    if isinstance(sampler, SamplerChain):
        sampler = with_one_seed(sampler)
    results = StrengthSweep()
    with progress_bar(progress, "steering", len(scaled), "strength") as bar:
        for first in range(0, len(scaled), _TOGETHER):
            group = list(scaled)[first : first + _TOGETHER]
            sites = scaled[group[0]]
            steer = [Add(site, PerPrompt(scaled[each][site] for each in group)) for site in sites]
            done = model.complete_batch([ids] * len(group), max_tokens, sampler, experiment=steer)
            results.update(zip(group, done, strict=True))
            bar.update(len(group))
    directions = [
        {"layer": layer, "array": array_to_json(direction)}
        for layer, direction in vector.directions.items()
    ]
    settings = {"strengths": list(scaled), "directions": directions, "max_tokens": max_tokens}
    settings |= describe_sampling(sampler, results.values())
    recorded(results, model, "strength_sweep", {"prompt": [ids]}, settings)
    mark_items(results.values(), results.origin)
    return results
