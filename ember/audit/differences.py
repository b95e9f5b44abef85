"""Compares what was recorded with what a replay gave, bit for bit."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.records.documents import ALTERED

_NOT_COMPUTED = ("timings",)


@dataclasses.dataclass(frozen=True)
class Replay:
    """True if everything agreed. Otherwise `causes` says what differs, the likeliest cause first.

    Attributes:
        causes: A sentence for each difference.
        step: For a manifest, the step at which the values first differ. Step 0 is the prefill.
        site: For a manifest, the site at which they first differ.
        steps_checked: For a manifest, the number of steps whose hashes were compared.
        notes: Differences that decide nothing, such as in the metadata of a model's file.
        values_checked: For a result, how many of its numbers were compared.
        field: For a result, the first that differs, such as "values.baseline[3]".
    """

    causes: list[str]
    step: int | None = None
    site: str | None = None
    steps_checked: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)
    values_checked: int = 0
    field: str | None = None

    def __repr__(self) -> str:
        if self.causes:
            return f"<Replay that differs: {'; '.join(self.causes)}>"
        steps, values = self.steps_checked, self.values_checked
        checked = f"{steps} step(s)" if steps else f"{values:,} value(s)"
        return f"<Replay with the same bits: {'; '.join([checked, *self.notes])}>"

    @property
    def ok(self) -> bool:
        """Whether everything agreed."""
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok


def verdict(found: Replay, harmless: list[str], is_altered: bool) -> Replay:
    """The outcome of a replay that has run, given the differences that it `found`.

    `harmless` differences are only notes, unless the replay fails: they may then explain why.
    A record that `is_altered` fails even if nothing else differs.
    """
    if found.causes:
        return dataclasses.replace(found, causes=harmless + found.causes)
    causes = [ALTERED] if is_altered else []
    return dataclasses.replace(found, causes=causes, notes=harmless + found.notes)


class Mismatch(NamedTuple):
    """The first place where a field differs. In an array, that is a `cell`, one of `n_cells`."""

    field: str
    cell: tuple[int, ...]
    saved: object
    again: object
    n_cells: int = 1

    @property
    def where(self) -> str:
        return self.field + "".join(f"[{at}]" for at in self.cell)

    def told(self, record: str, place: str = "") -> str:
        """`record` is what holds the saved value, and `place` names the cell."""
        where = f"{self.where} ({place})" if place else self.where
        told = (
            f"{where} is {self.saved!r:.200} in the {record}, but {self.again!r:.200} in the replay"
        )
        return told if self.n_cells == 1 else f"{told} ({self.n_cells:,} cells differ)"


def differences(saved: Any, again: Any, field: str) -> Iterator[Mismatch]:
    """In a saved array that is masked, only the cells that are not masked count."""
    if isinstance(saved, dict) and isinstance(again, dict):
        if saved.keys() != again.keys():
            yield Mismatch(field, (), sorted(saved), sorted(again))
        for key in saved:
            if key in again and key not in _NOT_COMPUTED:
                own = f"{field}[{key}]" if isinstance(key, int) else f"{field}.{key}"
                yield from differences(saved[key], again[key], own)
    elif isinstance(saved, np.ndarray) and isinstance(again, np.ndarray):
        yield from _of_arrays(saved, again, field)
    elif isinstance(saved, list | tuple) and isinstance(again, list | tuple):
        for index, pair in enumerate(zip(saved, again, strict=False)):
            yield from differences(*pair, f"{field}[{index}]")
        if len(saved) != len(again):
            yield Mismatch(field, (), f"a list of {len(saved)}", f"a list of {len(again)}")
    elif isinstance(saved, float) and isinstance(again, float):
        if saved.hex() != again.hex():
            yield Mismatch(field, (), float(saved), float(again))
    elif np.ndarray in (type(saved), type(again)) or saved != again:
        yield Mismatch(field, (), saved, again)


def _of_arrays(saved: NDArray[Any], again: NDArray[Any], field: str) -> Iterator[Mismatch]:
    if (saved.dtype, saved.shape) != (again.dtype, again.shape):
        old, new = (f"{each.dtype} {list(each.shape)}" for each in (saved, again))
        yield Mismatch(field, (), old, new)
        return
    cells, again, bits = np.ma.getdata(saved), np.ma.getdata(again), f"u{saved.itemsize}"
    # Any NaN is as good as another: CPUs differ in the sign of those that they make.
    same = (cells.view(bits) == again.view(bits)) | (np.isnan(cells) & np.isnan(again))
    differs = ~(same | np.ma.getmask(saved))
    if count := int(np.count_nonzero(differs)):
        index = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
        yield Mismatch(field, index, cells[index].item(), again[index].item(), count)


def count_numbers(values: Any) -> int:
    """How many computed numbers `differences` compares: arrays' cells, and generated tokens."""
    if isinstance(values, np.ndarray):
        return int(np.ma.count(values))
    if isinstance(values, dict):
        n_generated = len(values["tokens"]) if "stop_reason" in values else 0
        computed = (item for key, item in values.items() if key not in _NOT_COMPUTED)
        return n_generated + sum(map(count_numbers, computed))
    if isinstance(values, list | tuple):
        return sum(map(count_numbers, values))
    return int(isinstance(values, float))
