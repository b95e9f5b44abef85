"""Reads a label and a group for each row of an extraction, and deals the groups into folds."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, brief, is_many
from ember.plan.values import Doubles
from ember.research.extraction.directory import Extraction
from ember.research.extraction.fields import as_json

Task = Literal["classification", "regression"]
Numbers = NDArray[np.int64]
#: A field's name, or a value for each sample.
Column = str | Iterable[Any]

_DEFAULT_FOLDS = 5
#: How R, pandas, spreadsheets and databases write a missing value.
_MISSING = ("NA", "<NA>", "N/A", "n/a", "#N/A", "nan", "NaN", "None", "null", "NULL")
#: Beside numbers alone, a sign is a missing value too, and a comma may be a decimal point.
_NEARLY_A_NUMBER = re.compile(r"\W+|[-+]?\d+,\d+")


class Dataset(NamedTuple):
    """For each row: its number or its class's index, its group and its fold."""

    classes: list[str] | None
    targets: Doubles
    groups: Numbers
    folds: Numbers
    #: The hash of the positions that each sample's rows are from.
    positions_sha256: str


def as_recorded(column: Column) -> Any:
    """A name as it is, and values as JSON holds them."""
    if isinstance(column, str):
        return column
    if not is_many(column) or isinstance(column, dict | set):
        raise EmberError(f"expected a field's name, or a value for each sample: {brief(column)}")
    return list(map(as_json, column))


def _as_meant(value: Any) -> float | str:
    """A table's cells are text, so "1", 1 and 1.0 are one label, and so are "TRUE" and true."""
    if (text := str(value).strip()).lower() in ("true", "false"):
        return text.lower()
    with suppress(ValueError):
        # Long ids would lose digits, and "1_2" or "inf" is a name.
        if "_" not in text and math.isfinite(number := float(text)) and abs(number) < 2**53:
            return number
    return unicodedata.normalize("NFC", str(value))


def _name(value: float | str) -> str:
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _by_row(run: Extraction, column: Column, sizes: list[int], what: str) -> list[float | str]:
    """Each row's value. A sample of several rows has one for all, or a list with one for each."""
    values = run.field(column) if isinstance(column, str) else list(column)
    if len(values) == sum(sizes):
        sizes = [1] * len(values)
    if len(values) != len(sizes):
        raise EmberError(f"there are {len(values)} {what}s, for {len(sizes)} samples")
    rows: list[float | str] = []
    for number, (value, size) in enumerate(zip(values, sizes, strict=True)):
        own = value if isinstance(value, list) else [value] * size
        if len(own) != size:
            raise EmberError(f"sample {number} has {len(own)} {what}s, for {size} row(s)")
        if any(each is None or each == "" or isinstance(each, list | dict) for each in own):
            raise EmberError(f"sample {number} has no {what} that is a text or a number")
        rows += map(_as_meant, own)
    if isinstance(column, str):
        _refuse_doubtful(rows, column)
    return rows


def _refuse_doubtful(values: list[float | str], field: str) -> None:
    """Refuse a table's texts that may not mean what they spell."""
    texts = list(dict.fromkeys(each for each in values if isinstance(each, str)))
    advice = f"If each text is a class of its own, pass the values as a list: run.field({field!r})"
    are_numbers = all(map(_NEARLY_A_NUMBER.fullmatch, texts)) and any(
        isinstance(each, float) or each[-1].isdigit() for each in values
    )
    are_numbers |= any(isinstance(each, float) and not each.is_integer() for each in values)
    spellings: dict[str, str] = {}
    for text in texts:
        if are_numbers or text.strip() in _MISSING:
            meant = "a number with a decimal comma" if "," in text else "a missing value"
            raise EmberError(f"the field {field!r} has {text!r}, which may be {meant}. {advice}")
        if (twin := spellings.setdefault(text.strip().casefold(), text)) != text:
            raise EmberError(
                f"the field {field!r} has both {twin!r} and {text!r}: spell them alike. {advice}"
            )


def _numbered(keys: Iterable[Hashable]) -> Numbers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _targets(labels: list[Any], task: Task | None, name: str) -> tuple[list[str] | None, Doubles]:
    distinct = sorted(set(labels), key=lambda each: (isinstance(each, str), each))
    if len(distinct) < 2:
        raise EmberError(
            f"{name} has only one class, {_name(distinct[0])!r}: a probe needs at least two"
        )
    texts = [each for each in distinct if isinstance(each, str)]
    if task == "regression" and texts:
        raise EmberError(f"a regression needs numbers, but {name} has {texts[0]!r}")
    is_measured = not texts and len(distinct) > 2 and not all(map(float.is_integer, distinct))
    if task == "regression" or (task is None and is_measured):
        return None, np.array(labels)
    indices = {each: index for index, each in enumerate(distinct)}
    return list(map(_name, distinct)), np.array([indices[each] for each in labels], np.float64)


def _dealt(kinds: Numbers, groups: Numbers, n_folds: int, seed: int) -> Numbers:
    """Each group's fold. Groups go, the largest first, where their classes are rarest so far.

    A library's split may change with its version, and a saved probe must get the same folds.
    """
    counts = np.zeros((groups.max() + 1, kinds.max() + 1))
    np.add.at(counts, (groups, kinds), 1)
    shares = counts / counts.sum(axis=0)
    order = np.random.RandomState(np.random.MT19937(seed)).permutation(len(counts))
    filled, folds = np.zeros((n_folds, counts.shape[1])), np.zeros(len(counts), np.int64)
    for group in order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]:
        folds[group] = np.lexsort([filled.sum(axis=1), (filled * shares[group]).sum(axis=1)])[0]
        filled[folds[group]] += shares[group]
    return folds


def dataset_of(
    run: Extraction,
    label: Column,
    groups: Column | None,
    task: Task | None,
    n_folds: int | None,
    seed: int,
) -> Dataset:
    sizes, alike, positions = [], [], hashlib.sha256()
    for sample in run.samples():
        chosen = sample["selected_token_positions"]
        positions.update(f"{sample['pooling']}{chosen}".encode())
        sizes.append(len(chosen) if sample["pooling"] == "none" else 1)
        alike += [(sample["prompt_hash"], chosen[0], chosen[-1])] * sizes[-1]
    name = f"the label {label!r}" if isinstance(label, str) else "the label"
    classes, targets = _targets(_by_row(run, label, sizes, "label"), task, name)
    # Without groups, the rows of one sample stay together, and so do samples that are repeated.
    numbers = _numbered(alike if groups is None else _by_row(run, groups, sizes, "group"))
    n_groups, unit = int(numbers.max()) + 1, "sample" if groups is None else "group"
    if n_groups < (n_folds or 2):
        raise EmberError(f"{n_folds or 2} folds need as many distinct {unit}s, not {n_groups}")
    kinds = targets.astype(np.int64) if classes else np.zeros(len(targets), np.int64)
    # Dealing so many classes would take rows x classes of memory.
    if classes and 2 * len(classes) > len(kinds):
        _refuse_class(classes, int(np.bincount(kinds).argmin()), name, unit)
    folds = _dealt(kinds, numbers, n_folds or min(_DEFAULT_FOLDS, n_groups), seed)[numbers]
    for index in range(len(classes or ())):
        if classes and len(set(folds[kinds == index].tolist())) < 2:
            _refuse_class(classes, index, name, unit)
    return Dataset(classes, targets, numbers, folds, positions.hexdigest())


def _refuse_class(classes: list[str], index: int, name: str, unit: str) -> None:
    are_numbers = len(classes) > 2 and not any(isinstance(_as_meant(x), str) for x in classes)
    advice = '. If the label is a quantity, give task="regression"' if are_numbers else ""
    raise EmberError(
        f"the class {classes[index]!r} of {name} is in too few {unit}s to be both learned and "
        f"held out{advice}"
    )
