"""Turns declared types into those that msgspec checks a file by, and a checked file into values."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.plan.sites import Site
from ember.records.exact_json import read_array
from ember.records.fields import (
    AtLeast,
    Axes,
    DamagedResult,
    Labels,
    arms,
    bare,
    mark,
    require_below,
    stored_fields,
)
from ember.records.origin import Origin
from ember.records.result import Fields

_MOST = 2**63 - 1
_ARRAYS: dict[Any, str] = {
    NDArray[np.float32]: "float32",
    NDArray[np.float64]: "float64",
    NDArray[np.int32]: "int32",
    NDArray[np.int64]: "int64",
}

Index = Annotated[int, Meta(ge=0, le=_MOST)]
_Number = float | Literal["NaN", "Infinity", "-Infinity"]
_Site = Annotated[str, Meta(pattern=r"^([a-z]+\.)?([0-9]{1,9}:)?[a-z_]+$")]


class Closed(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _Array(Closed, kw_only=True):
    data: list[Any] | UnsetType = UNSET
    base64: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if (self.data is UNSET) == (self.base64 is UNSET):
            raise ValueError("an array has either data or base64")


@cache
def array_type(dtype: str, n_axes: int | None) -> Any:
    shape = Annotated[list[Index], Meta(min_length=n_axes or 0, max_length=n_axes or 32)]
    name = f"{dtype}_{n_axes}d" if n_axes else dtype
    return msgspec.defstruct(
        name, [("dtype", Literal[dtype]), ("shape", shape)], bases=(_Array,), kw_only=True
    )


def closed(name: str, types: Mapping[str, Any], optional: Any = ()) -> Any:
    """An object with these keys and no others. Those in `optional` may be missing."""
    fields: list[Any] = [(key, kind) for key, kind in types.items() if key not in optional]
    fields += [(key, kind, UNSET) for key, kind in types.items() if key in optional]
    return msgspec.defstruct(name, fields, bases=(Closed,), kw_only=True)


@cache
def _struct_of(kind: Any) -> Any:
    """A field that was added after a format's first version says so in its `metadata`."""
    fields = list(stored_fields(kind))
    later = [key for key, field, _ in fields if field.metadata.get("since")]
    return closed(kind.__name__, {key: file_type(hint) for key, _, hint in fields}, later)


def file_type(hint: Any, axes: Axes | None = None) -> Any:
    """The type that a value of this declared type has in a file."""
    axes, least, kind = mark(hint, Axes) or axes, mark(hint, AtLeast) or AtLeast(0), bare(hint)
    if len(arms(kind)) > 1:
        return Union[tuple(file_type(arm, axes) for arm in arms(kind))]  # noqa: UP007
    if kind is int:
        return Annotated[int, Meta(ge=least.least, le=_MOST if least.is_bounded else None)]
    if kind in (simple := {float: _Number, Site: _Site, range: tuple[Index, Index]}):
        return simple[kind]
    if hasattr(kind, "__dataclass_fields__"):
        return _struct_of(kind)
    container, parts = get_origin(kind), get_args(kind)
    if kind in _ARRAYS:
        return array_type(_ARRAYS[kind], axes and len(axes.names))
    if container in (list, tuple, dict):
        return container[tuple(map(file_type, parts))]
    return kind


def check(document: object, kind: Any) -> None:
    try:
        msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", str(error), re.DOTALL)
        assert found is not None
        raise DamagedResult(found[2] or "the top level", found[1][:300]) from error
    except UnicodeError as error:
        raise DamagedResult("a text", error) from error


class Restorer:
    """Makes values of a file's checked JSON, and checks that axes of one name have one length.

    Args:
        origin: That of the file.
        sizes: The lengths of the axes that are known beforehand. Others are added as they are met.
    """

    def __init__(self, origin: Origin, sizes: dict[str, int]) -> None:
        self._origin, self.sizes = origin, sizes

    def restored(self, hint: Any, value: Any, where: str) -> Any:
        """`where` is the value's path in the file."""
        if value is None:
            return None
        kinds = [bare(arm) for arm in arms(bare(hint)) if arm is not NoneType]
        listed = (kind for kind in kinds if (get_origin(kind) is list) == isinstance(value, list))
        made = self._made(next(listed, kinds[0]), value, where)
        if axes := mark(hint, Axes):
            self._check_axes(axes, made, where)
        return made

    def _made(self, kind: Any, value: Any, where: str) -> Any:
        container, parts = get_origin(kind), get_args(kind)
        if kind in (float, Site):
            return kind(value)
        if kind is range:
            return range(*value)
        if kind in _ARRAYS:
            try:
                return read_array(value)
            except EmberError as error:
                raise DamagedResult(where, error) from error
        if container is list and parts != (int,):
            return [self.restored(parts[0], x, f"{where}[{i}]") for i, x in enumerate(value)]
        if container is tuple:
            return tuple(self.restored(*each, where) for each in zip(parts, value, strict=True))
        if container is dict and parts[0] is Site:
            return {Site(k): self.restored(parts[1], x, f"{where}.{k}") for k, x in value.items()}
        return self._instance(kind, value, where) if dataclasses.is_dataclass(kind) else value

    def _instance(self, kind: Any, value: Any, where: str) -> Any:
        fields = {
            field.name: self.restored(hint, value[key], f"{where}.{key}")
            for key, field, hint in stored_fields(kind)
            if key in value
        }
        try:
            made = kind(**fields)
            return made._completed(self._origin) if isinstance(made, Fields) else made
        except DamagedResult as error:
            raise DamagedResult(f"{where}.{error.args[0]}", error.args[1]) from error

    def _check_axes(self, axes: Axes, value: Any, where: str) -> None:
        shape = getattr(value, "shape", [len(value)] * len(axes.names))
        for axis, size in zip(axes.names, shape, strict=True):
            if axis and (
                self.sizes.setdefault(axis, size) != size or (not size and axis != "item")
            ):
                belong = self.sizes[axis] or "some"
                raise DamagedResult(
                    where, f"its {axis} axis has {size} entries, where {belong} belong"
                )
        if type(axes) is Labels and axes.names == ("layer",):
            require_below(where, value, self._origin.model.info.n_layers)
