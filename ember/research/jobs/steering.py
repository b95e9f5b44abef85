"""Steering: directions from contrasting prompts, added to the residual stream."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ember import Completion, EmberError, SamplerChain
from ember.api.batches import Items
from ember.api.prompts import Positions
from ember.api.results import Timings
from ember.display import About, Axis, Bars, Labelled, Table, View
from ember.display.labels import counted
from ember.errors import (
    as_path,
    brief,
    finite_number,
    indices_in,
    is_many,
    require_instance,
    whole_number,
    whole_numbers,
)
from ember.experiments import Add, Edits, PerPrompt
from ember.formats.control_vectors import read_control_vector, write_control_vector
from ember.formats.json_files import Json, array_from_json, array_to_json
from ember.plan.values import Floats
from ember.records.captions import about_of
from ember.records.envelope import EditArray
from ember.records.fields import Axes, DamagedResult, Stored, reading, stored
from ember.records.origin import Origin
from ember.records.result import Recorded, origin_of, with_origin
from ember.research.jobs.batches import Sampling, Seeds, chain_of
from ember.research.jobs.means import Pooled, pooled_positions
from ember.research.runner.declaration import Prompt, Prompts, job, replays
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage
from ember.text.sampling import describe_chain, with_one_seed

Layers = int | Iterable[int] | None

_TOGETHER = 16  # So many strengths share their passes. Each holds a cache.


def _streams_of(direction: Floats) -> Json:
    return {"streams": "all"} if direction.ndim > 1 else {}


class ControlVector(Recorded):
    """Directions that are added to layers' outputs, as llama.cpp's control vectors are.

    Attributes:
        directions: For each of some layers, a float32 vector, [hidden]. In a model with several
            streams that is added as `Add` adds it, or it is [streams, hidden].
        architecture: The family of the model that it is for, if that is known.
    """

    def __init__(self, directions: Mapping[int, ArrayLike], architecture: str = "") -> None:
        self.architecture = architecture
        self.directions = {
            whole_number("a layer", layer, 0): Add("0:after_layer", vector).array
            for layer, vector in sorted(dict(directions).items())
        }
        shapes = {vector.shape for vector in self.directions.values()}
        if len({(len(x), x[-1:]) for x in shapes}) != 1 or len(min(shapes)) not in (1, 2):
            raise EmberError(f"directions must be vectors of one length, not {sorted(shapes)}")
        if not all(np.isfinite(vector).all() for vector in self.directions.values()):
            raise EmberError("a direction is not finite")

    def __repr__(self) -> str:
        width = next(iter(self.directions.values())).shape[-1]
        return f"<ControlVector of width {width}, for layers {brief(list(self.directions))}>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ControlVector:
        """Read the control-vector GGUF file at `path`, from `save` or from llama.cpp."""
        return cls(*read_control_vector(as_path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GGUF file to `path`, which llama.cpp's `--control-vector` reads too.

        llama.cpp refuses directions that have an axis of streams.
        """
        write_control_vector(as_path(path), self.directions, self.architecture)

    def edits(
        self, strength: float = 1.0, layers: Layers = None, positions: Positions = None
    ) -> Edits:
        """The experiment that adds `strength` times each direction.

        With `layers`, only those layers' directions are added. With `positions`, such as
        `Role("assistant")`, they are added only there.
        """
        scaled = self.of_layers(layers)._scaled(strength)
        at = list(positions) if isinstance(positions, Iterator) else positions
        return Edits(Add(site, x, positions=at, **_streams_of(x)) for site, x in scaled.items())

    def of_layers(self, layers: Layers) -> ControlVector:
        """A vector with only these layers' directions. None keeps all."""
        if layers is None:
            return self
        chosen = whole_numbers("layers", layers)
        if missing := [layer for layer in chosen if layer not in self.directions]:
            raise EmberError(
                f"there is no direction for layer {missing[0]}: only {[*self.directions]}"
            )
        some = ControlVector({layer: self.directions[layer] for layer in chosen}, self.architecture)
        return with_origin(some, origin) if (origin := origin_of(self)) else some

    def _scaled(self, strength: float) -> dict[str, Floats]:
        factor = np.float32(finite_number("a strength", strength))
        return {f"{layer}:after_layer": factor * each for layer, each in self.directions.items()}

    def _about(self) -> About:
        if (origin := origin_of(self)) is None:
            return about_of(None)
        about = about_of(
            origin, f"mean of {counted(len(origin.prompts['positive']), 'prompt pair')}"
        )
        # A vector's file is a GGUF, which holds nothing to replay.
        return replace(
            about, facts=lambda: {k: x for k, x in about.facts().items() if k != "Replay"}
        )

    def _values(self) -> Labelled:
        """The directions as one array, with NaN for a stream that a layer lacks."""
        shape = max(each.shape for each in self.directions.values())
        values = np.full((len(self.directions), *shape), np.nan, np.float32)
        for row, each in zip(values, self.directions.values(), strict=True):
            row[: len(each)] = each
        names = ("stream", "dimension")[-len(shape) :]
        axes = (Axis.numbered(name, range(n)) for name, n in zip(names, shape, strict=True))
        return Labelled(values, [Axis.numbered("layer", self.directions), *axes])

    def _views(self) -> list[View]:
        rows = (each.astype(np.float64).ravel() for each in self.directions.values())
        norms = np.array([np.linalg.norm(row, axis=0) for row in rows])
        return [Bars("Control vector", "norm of the direction", self._values().axes[0], norms)]

    def _tables(self, mean: bool) -> Iterable[Table]:
        return self._values().tables()


def _signed_rows(sites: list[str], work: Work) -> list[Arrays]:
    signs, positions = zip(*work.data, strict=True)
    runs = work.model.run_batch(work.prompts, sites, "none", positions=PerPrompt(positions))
    means = ([run[site].mean(axis=0, dtype=np.float64) for site in sites] for run in runs)
    return [{"rows": sign * np.vstack(rows)} for sign, rows in zip(signs, means, strict=True)]


@job()
def steering_vector(
    run: Runner,
    positive: Prompts,
    negative: Prompts,
    layers: Layers = None,
    *,
    positions: Pooled = None,
) -> ControlVector:
    """The mean, over pairs of prompts, of the difference in a layer's output.

    Args:
        model: A loaded model.
        positive: One prompt, or a list of prompts.
        negative: As many prompts, which are subtracted.
        layers: The layers that get a direction. By default, the middle one alone.
        positions: Each prompt's vector is the mean over these, such as `Role("assistant")`, less
            position 0. By default, it is the last token's. A `PerPrompt` has an item for each pair.

    Returns:
        A `ControlVector`, whose directions are not normalised.
    """
    added, taken = run.prompts(positive, "positive"), run.prompts(negative, "negative")
    if len(added) != len(taken):
        raise EmberError(f"there are {len(added)} positive prompts, but {len(taken)} negative")
    given = list(positions) if isinstance(positions, Iterator) else positions
    given = -1 if given is None else given
    data = [(1, own) for own in pooled_positions(run.model, added, given, "positive")]
    data += [(-1, own) for own in pooled_positions(run.model, taken, given, "negative")]
    if positions is not None:
        run.used(positions=[own for _, own in data])
    n_layers = run.model.info.n_layers
    chosen = indices_in("layer", n_layers // 2 if layers is None else layers, n_layers)
    run.used(layers=chosen)
    sites = [f"{layer}:after_layer" for layer in chosen]
    stage = Stage(partial(_signed_rows, sites), "contrasting")
    items = run.items(added + taken, () if positions is None else sites, data)
    means = run.summed(stage, items)["rows"] / len(added)
    shapes = [run.model.site_shape(site) for site in sites]
    ends = np.cumsum([math.prod(n or 0 for n in shape[:-1]) for shape in shapes])
    each = zip(chosen, np.split(means, ends[:-1]), shapes, strict=True)
    directions = {layer: rows if len(shape) > 1 else rows[0] for layer, rows, shape in each}
    return ControlVector(directions, run.model.info.architecture)


class StrengthSweep(dict[float, Completion], Items):
    """What `strength_sweep` returns: a dict from each strength to its completion, with `save`."""

    _key = "strength"

    def __repr__(self) -> str:
        return f"StrengthSweep({brief({strength: done.text for strength, done in self.items()})})"

    @classmethod
    def _of(cls, items: list[Any], origin: Origin) -> Self:
        if len(loaded := cls(zip(origin.settings["strengths"], items, strict=True))) < len(items):
            raise DamagedResult("settings.strengths", "one of them is listed twice")
        return loaded

    def _items(self) -> list[Completion]:
        return list(self.values())

    def _by_key(self) -> Self:
        return self

    def _title(self) -> str:
        return "Steering"


def _steered(max_tokens: int, work: Work) -> list[Json]:
    steer = [
        Add(site, PerPrompt(each[site] for each in work.data), **_streams_of(first))
        for site, first in work.data[0].items()
    ]
    done = work.model.complete_batch(work.prompts, max_tokens, work.prepared, experiment=steer)
    return list(map(stored, done))


@job()
def strength_sweep(
    run: Runner,
    prompt: Prompt,
    vector: ControlVector,
    strengths: Iterable[float],
    max_tokens: int = 32,
    sampler: SamplerChain | None = None,
    *,
    layers: Layers = None,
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
        layers: The layers whose directions are added. By default, all that `vector` has.

    Returns:
        A dict from each strength to its `Completion`, which also has `save`.
    """
    if not isinstance(vector, ControlVector) or not is_many(strengths):
        raise EmberError("expected a ControlVector and a list of strengths")
    ids, vector = run.prompt(prompt).ids, vector.of_layers(layers)
    scaled = {finite_number("a strength", s): vector._scaled(s) for s in strengths}
    if sampler is not None:
        require_instance("sampler", sampler, SamplerChain, "a SamplerChain")
    directions = [{"layer": n, "array": array_to_json(x)} for n, x in vector.directions.items()]
    run.used(
        strengths=list(scaled), directions=directions, sampler=sampler and describe_chain(sampler)
    )
    run.used(seeds=[sampler and sampler.seed] * len(scaled))
    # A seed that is drawn now is no part of what a checkpoint is of, so the checkpoint keeps it.
    done: Json = {"seed": sampler and with_one_seed(sampler).seed}
    stage = Stage(
        partial(_steered, max_tokens),
        "steering",
        "strength",
        _TOGETHER * len(ids),
        sharing=False,
        prepare=lambda _: sampler and with_one_seed(sampler, done["seed"]),
    )
    items = run.items([ids] * len(scaled), data=[*scaled.values()])
    for item, values in run.each(stage, items, done):
        done[str(item.number)] = values
    run.used(seeds=[done["seed"]] * len(scaled))
    found = (done.get(str(number)) for number in range(len(scaled)))
    return StrengthSweep(zip(scaled, map(_completion, found), strict=True))


def _completion(values: Json | None) -> Any:
    """The completion of these stored values, or None for a strength that a sample leaves out."""
    if values is None:
        return None
    fields: Json = values | {"timings": Timings(**values["timings"])}
    return Completion(**fields)


@dataclass(frozen=True)
class _Direction:
    layer: int
    array: EditArray


@replays("strength_sweep", "item")
def _again(
    run: Runner,
    prompt: Prompt,
    strengths: Annotated[list[float], Axes("item")],
    directions: Annotated[list[Json], Stored(list[_Direction])],
    max_tokens: int,
    sampler: Sampling,
    seeds: Seeds,
) -> StrengthSweep:
    with reading("settings.directions"):
        vector = ControlVector(
            {each["layer"]: array_from_json(each["array"]) for each in directions}
        )
    chain = chain_of(sampler, seeds[0] if seeds else 0)
    return strength_sweep.__wrapped__(run, prompt, vector, strengths, max_tokens, chain)
