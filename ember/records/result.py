"""The base of every result: from its fields and its effect follow its file, table and figure."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np

from ember import display
from ember.display.showing import Shown
from ember.errors import EmberError, as_path, brief, one_of
from ember.formats.json_files import Json
from ember.records.fields import Axes, Labels, mark, stored, stored_fields
from ember.records.origin import Origin

if TYPE_CHECKING:
    from ember.intervals import Interval, Sample

#: An axis of one of these names has a prompt's tokens.
TOKEN_AXES = ("position", "query", "key")


class Recorded(Shown):
    """Something that is shown, and knows its origin.

    The origin is no field, so `vars` does not list it, and `dataclasses.replace` drops it.
    """

    @property
    def origin(self) -> Origin:
        """The model, prompts and settings that this came from."""
        if (origin := origin_of(self)) is None:
            raise EmberError(
                f"this {type(self).__name__} was not returned by ember as it is, so there is no "
                "record of what it was computed from"
            )
        return origin

    def _take(self, origin: Origin) -> None:
        object.__setattr__(self, "_origin", origin)

    def _labels(self, ids: Iterable[int]) -> list[str]:
        """A result that was built by hand has no origin, and so shows only the ids."""
        origin = origin_of(self)
        return origin.labels(ids) if origin else [f"<{token}>" for token in ids]

    def _links(self, features: Iterable[tuple[int, int] | None]) -> list[str]:
        """The page of each layer and feature, or "". Empty if none of the SAEs has pages."""
        if not (ids := origin.model.neuronpedia_ids if (origin := origin_of(self)) else {}):
            return []
        from ember.formats.sae.neuronpedia import neuronpedia_url

        return [neuronpedia_url(ids[x[0]], x[1]) if x and x[0] in ids else "" for x in features]

    def _about(self) -> display.About:
        return self._source()

    def _source(
        self, data: str = "", *, averaged: bool = True, prompts: bool = True
    ) -> display.About:
        """`data` says what the model read, if a count of the origin's prompts would not."""
        from ember.records.captions import about_of

        return about_of(origin_of(self), data, averaged=averaged, with_prompts=prompts)


class Fields(Recorded):
    """The base of the recorded results that are dataclasses."""

    __slots__ = ("_origin",)

    def __repr__(self) -> str:
        """The text is always short: an array shows its shape, and long lists and texts are cut."""
        shown = [
            f"{field.name}={brief(value)}"
            for field in dataclasses.fields(cast(Any, self))
            if not field.name.startswith("_")
            and (value := getattr(self, field.name)) is not None
            and (field.repr or isinstance(value, np.ndarray))
        ]
        if captures := getattr(self, "captures", None):
            shown.append(f"captures={brief(list(map(str, captures)))}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_origin": origin_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def _completed(self, origin: Origin) -> Self:
        """The result as it was saved, made of its stored fields. May raise `DamagedResult`."""
        return self


class Savable(Recorded):
    """A result that can be written to a file, loaded without its model, and replayed."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the values, with the model's hash, the prompts, the settings and the edits.

        `research.load_result` reads the file, and `ember replay` computes it again. Functions of
        your own are not stored.

        Args:
            path: A JSON file. It appears whole or not at all.
        """
        from ember.records.result_file import write_result

        self._require_whole()
        write_result(as_path(path), self.origin, self._values(), self._shown_ids())
        self.origin.path = as_path(path)

    def _require_whole(self) -> None:
        if not self.origin.is_savable:
            raise EmberError(f"this is one item of a {self.origin.job}: save the whole list")

    def _values(self) -> Json:
        """What a file holds: arrays, numbers, texts, lists and dicts."""
        values: Json = stored(self)
        return values

    def _shown_ids(self) -> Iterable[int]:
        """The tokens that the result can show, beside those of the prompts and answers."""
        return ()

    def _compared(self, saved: Self) -> display.Labelled:
        """A number for each component, by which this is compared with its twin, `saved`."""
        raise NotImplementedError

    def _marked(self) -> Iterable[tuple[str, Axes, Any]]:
        """The key, the axes and the value of each stored field that has axes."""
        return ()

    def _place(self, key: str, cell: Sequence[int]) -> str:
        """Where a cell of a stored array is, such as "prompt 0, layer 4, head 2"."""
        return ""


class Result(Fields, Savable):
    """The base of a job's result, which is a frozen dataclass whose arrays have `Axes`.

    A subclass gives `_effect`, and overrides another method only where the default is not enough.
    """

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # `dataclass` then adds none.

    def _effect(self) -> display.Labelled:
        """The numbers that are ranked, drawn and compared. They may have an axis of prompts."""
        raise NotImplementedError

    def _title(self) -> str:
        legend = self._effect().legend
        return legend[:1].upper() + legend[1:]

    def _note(self) -> str:
        return ""

    # Axes

    def _marked(self) -> Iterable[tuple[str, Axes, Any]]:
        for key, field, hint in stored_fields(type(self)):
            if (axes := mark(hint, Axes)) and (value := getattr(self, field.name)) is not None:
                yield key, axes, value

    def _axis(self, name: str, size: int, prompt: int = 0) -> display.Axis:
        """Where prompts have different tokens on an axis, the labels are those of `prompt`."""
        listed = (x for _, axes, x in self._marked() if type(axes) is Labels and name in axes.names)
        labels: Sequence[Any] = next(listed, range(size))
        if not isinstance(labels[0], str):
            return display.Axis.numbered(name, labels)
        if name in TOKEN_AXES:
            return display.Axis.of_prompt(labels, "token" if name == "position" else name)
        return display.Axis(name, labels)

    def _on(self, values: Any, *names: str, prompt: int = 0) -> display.Labelled:
        """An array on the axes of these names."""
        sizes = zip(names, np.shape(values), strict=True)
        return display.Labelled(np.asarray(values), [self._axis(*each, prompt) for each in sizes])

    def _labelled(self, key: str) -> display.Labelled:
        """A field on its axes."""
        [found] = (self._on(x, *axes.names) for own, axes, x in self._marked() if own == key)
        return found

    def _place(self, key: str, cell: Sequence[int]) -> str:
        for own, axes, values in self._marked():
            if own == key and type(axes) is Axes and len(axes.names) == len(cell):
                prompt = cell[0] if axes.names[0] == "prompt" else 0
                return self._on(values, *axes.names, prompt=prompt).place(cell)
        return ""

    # What follows from the effect

    def interval(self, level: float = 0.95, *, of: str | None = None) -> Interval[Any]:
        """The confidence interval, over the prompts, of the means that the result ranks.

        It says how far the means could move with other prompts of the same kind. A share whose
        unit cannot be told from 0 has infinite ends. One prompt has no interval.

        Args:
            level: The share of such intervals that hold the true mean.
            of: The name of the array. By default `recovered` in patching, `heads` in direct
                attribution, and otherwise `change`. Any array by prompt stands for its mean.

        Returns:
            `low` and `high`, each in the shape of the means.
        """
        if not (samples := self._samples()):
            raise EmberError(f"a {type(self).__name__} is no mean over prompts, so has no interval")
        one_of("of", name := next(iter(samples)) if of is None else of, tuple(samples))
        return samples[name].interval(level)

    def _samples(self) -> dict[str, Sample]:
        """All that `interval` can be of. The first is the default."""
        from ember.intervals import Sample

        by_prompt = {key: x for key, axes, x in self._marked() if axes.names[0] == "prompt"}
        if by_prompt and (effect := self._effect()).is_by_prompt:
            by_prompt = {effect.name: effect.values} | by_prompt
        return {key: Sample(x) for key, x in by_prompt.items()}

    def _drawn(self) -> display.Labelled:
        return self._effect().mean()

    def _compared(self, saved: Self) -> display.Labelled:
        return self._effect().mean()

    def _views(self) -> list[display.View]:
        figure = self._drawn().view(self._title(), self._note())
        return [figure, self._largest()] if isinstance(figure, display.Maps) else [figure]

    def _columns(self, effect: display.Labelled) -> dict[str, Any]:
        """The fields that are columns beside the effect's, each ready to be broadcast to it."""
        fields = (
            (axes.column, self._labelled(key)) for key, axes, _ in self._marked() if axes.column
        )
        return {
            name: each.spread_over(effect.axes)
            for name, each in fields
            if effect.is_by_prompt or not each.is_by_prompt
        }

    def _tables(self, mean: bool) -> Iterable[display.Table]:
        effect = self._drawn() if mean else self._effect()
        return effect.tables(self._columns(effect))

    def _top(self, k: int) -> display.Table:
        drawn = self._drawn()
        return drawn.top(k, self._columns(drawn))


R = TypeVar("R", bound=Recorded)


def origin_of(result: object) -> Origin | None:
    return getattr(result, "_origin", None)


def with_origin(result: R, origin: Origin) -> R:
    result._take(origin)
    return result


# The hooks above are private, so that a result shows its users only their own methods. These
# functions are the way to them for loading, replay and comparison.


def values_of(result: Savable) -> Json:
    return result._values()


def added_since(result: Savable) -> list[str]:
    """The keys of the values that the file was too old to have."""
    fields = stored_fields(type(result)) if isinstance(result, Result) else ()
    return [k for k, f, _ in fields if f.metadata.get("since") and getattr(result, f.name) is None]


def compared(result: Savable, saved: Savable) -> display.Labelled:
    return result._compared(saved)


def axes_of(result: Savable) -> dict[str, tuple[str, ...]]:
    return {key: axes.names for key, axes, _ in result._marked()}


def place_in(result: Savable, key: str, cell: Sequence[int]) -> str:
    return result._place(key, cell)


def require_whole(result: Savable) -> None:
    result._require_whole()
