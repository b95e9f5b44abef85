"""Features are mostly 0, so their file lists only the other values, by row and then by feature."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember import Site
from ember.plan.values import Floats

STORAGE = "ember.sparse_entries.v1"
ENTRY = np.dtype([("row", "<i8"), ("feature", "<i4"), ("value", "<f4")])
Entries = NDArray[Any]


def is_sparse(name: str) -> bool:
    return Site(name).stage == "features"


def entries_of(rows: Floats, first_row: int) -> Entries:
    """The entries of the values that are not 0. -0.0 is kept, so `dense` gives back every bit."""
    where = np.nonzero(rows.view(np.uint32))
    entries = np.empty(len(where[0]), ENTRY)
    entries["row"], entries["feature"] = where[0] + first_row, where[1]
    entries["value"] = rows[where]
    return entries


def dense(entries: Entries, shape: tuple[int, ...]) -> Floats:
    rows = np.zeros(shape, np.float32)
    rows[entries["row"], entries["feature"]] = entries["value"]
    rows.flags.writeable = False
    return rows
