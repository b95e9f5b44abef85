"""Metrics of a site inside the model: one of its values, or a projection."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ember import EmberError, Model, Run, Site
from ember.api.access import shelves_streams
from ember.api.prompts import Positions, is_id
from ember.errors import brief, indices_in, naming, whole_number
from ember.experiments import PerPrompt
from ember.formats.tensors import as_array
from ember.plan.sites import STREAM_STAGES
from ember.plan.values import Doubles
from ember.research.measures import Measure, Reading
from ember.research.metrics import Metric, for_each, one_or_each, positions_of_each
from ember.research.site_measures import Activation, OfSite, Projection
from ember.research.span_measures import Averaged

Index = int | tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SiteMetric(Metric):
    _site: Site
    #: Indices as tuples, or directions as arrays: one for all prompts, or one for each.
    _readouts: Sequence[tuple[int, ...] | Doubles] = field(compare=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def _measures(
        self, model: Model | None, prompts: list[list[int]], vocab_size: int = 0
    ) -> list[Measure]:
        assert model is not None
        [site] = model.expand_sites([self._site])
        return self._at(site, tuple(size or 0 for size in model.site_shape(site)), prompts, model)

    def _at(
        self, site: Site, shape: tuple[int, ...], prompts: list[list[int]], model: Model | None
    ) -> list[Measure]:
        readouts = self._readouts
        if model and shelves_streams(model) and site.stage in STREAM_STAGES:
            readouts = [_of_current_stream(shape, each) for each in readouts]
        of_rows = [_of_row(site, shape, each) for each in readouts]
        name = "indices" if isinstance(of_rows[0], Activation) else "directions"
        return self._at_positions(for_each(name, of_rows, len(prompts)), prompts)

    def _of_run(self, run: object, clean: object, model: Model | None) -> float:
        if not isinstance(run, Run) or self._site not in run:
            raise EmberError(
                f"the {self.name} needs a run that has captured its site: give "
                f"capture=[{str(self._site)!r}] to the run, or use metric(model, prompt)"
            )
        rows, length = run[self._site], len(run.tokens)
        [measure] = self._at(self._site, rows.shape[1:], [run.tokens], model or run.model)
        assert isinstance(measure, Averaged)
        # A site after the last layer has only the rows that got logits, which are the last.
        held = list(run.captured_positions or range(length - len(rows), length))
        read = np.zeros((measure.n_rows, math.prod(rows.shape[1:])), np.float32)
        for position in measure.positions:
            if position not in held:
                raise EmberError(f"this run has not captured position {position} of {self._site}")
            read[position - length] = rows[held.index(position)].ravel()
        return Reading([measure], None).value(0, read, read)


def _of_current_stream(
    shape: tuple[int, ...], readout: tuple[int, ...] | Doubles
) -> tuple[int, ...] | Doubles:
    if isinstance(readout, tuple):
        return (-1, *readout) if len(readout) == 1 else readout
    if readout.shape != shape[1:]:
        return readout
    return np.pad(readout[None], [(shape[0] - 1, 0), (0, 0)])


def _of_row(site: Site, shape: tuple[int, ...], readout: tuple[int, ...] | Doubles) -> OfSite:
    if not isinstance(readout, tuple):
        if readout.shape not in (shape, (math.prod(shape),)):
            advice = "For one direction for each prompt, write PerPrompt(...)"
            if site.stage in STREAM_STAGES and readout.shape == shape[1:]:
                advice = "Give it a row for each stream, with zeros for those that do not count"
            raise EmberError(
                f"a direction at {site} has the shape of a row, {list(shape)}, and not "
                f"{list(readout.shape)}. {advice}"
            )
        return Projection(readout.ravel(), site)
    part = "stream" if site.stage in STREAM_STAGES else "head"
    if len(readout) != len(shape):
        form = "one number" if len(shape) == 1 else f"a {part} and a number within it"
        raise EmberError(
            f"a row of {site} has the shape {list(shape)}, so an index is {form}, and not "
            f"{_spelled(readout)}"
        )
    with naming(f"the activation at {site}"):
        axes = zip([part, "index"][-len(shape) :], readout, shape, strict=True)
        index = tuple(indices_in(*axis)[0] for axis in axes)
    return Activation(index, site, (int(np.ravel_multi_index(index, shape)),))


def _spelled(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]"


def _one_site(given: object) -> Site:
    """Check a metric's site, as far as that is possible before there is a model."""
    if not isinstance(given, str):
        raise EmberError(f"a site is a string such as '10:neurons', not {brief(given)}")
    if (site := Site(given).tidied).encoder:
        raise EmberError(f"a metric cannot read {site}, which is in an encoder")
    if site.stage in ("scores", "pattern"):
        raise EmberError(f"a metric cannot read {site}, whose rows have an axis of keys")
    if not re.fullmatch(r"(-?[0-9]+:)?[^:]*", site):
        raise EmberError(f"a metric reads one site, such as '10:neurons', not {given!r}")
    return site


def _index(given: object) -> tuple[int, ...]:
    if not (is_id(given) or isinstance(given, tuple)):
        raise EmberError(
            f"an index is a whole number, or a tuple such as (head, i), not {brief(given)}. For "
            "one for each prompt, write PerPrompt(...)"
        )
    numbers = given if isinstance(given, tuple) else [given]
    return tuple(whole_number("an index", number, -(2**31)) for number in numbers)


def _direction(given: Any) -> Doubles:
    array = as_array("a direction", given)
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise EmberError(f"a direction must be an array of finite numbers, not {brief(given)}")
    return array.astype(np.float64)  # This copies, so the caller's array may change later.


def _metric(name: str, site: Site, readouts: list[Any], position: Positions) -> Metric:
    if position is None:
        raise EmberError("position cannot be None: give -1 for the last, or slice(None) for all")
    return _SiteMetric(name, _positions=positions_of_each(position), _site=site, _readouts=readouts)


def activation(site: str, index: Index | PerPrompt[Index], position: Positions = -1) -> Metric:
    """One value of a site, such as a neuron or an SAE's feature, after any edits there.

    Args:
        site: One site, such as "10:neurons".
        index: The value's place in a row. At a site with heads it is `(head, i)`, and at one
            with streams `(stream, i)`. Where streams are shelved, `i` alone is of the current one.
        position: One position, or a list, a slice or a `Role`, for the mean over those.
    """
    at, indices = _one_site(site), list(map(_index, one_or_each(index)))
    shown = "" if isinstance(index, PerPrompt) else _spelled(indices[0])
    return _metric(f"activation at {at}{shown}", at, indices, position)


def projection(
    site: str, direction: ArrayLike | PerPrompt[ArrayLike], position: Positions = -1
) -> Metric:
    """The dot product of a site's row, after any edits there, with a direction.

    Args:
        site: One site, such as "8:after_layer".
        direction: It has the shape of a row, or is flat. It is used as it is, and not normalised.
            Where streams are shelved, one of the model's width is for the current stream.
        position: One position, or a list, a slice or a `Role`, for the mean over those.
    """
    at = _one_site(site)
    return _metric(
        f"projection at {at}", at, list(map(_direction, one_or_each(direction))), position
    )
