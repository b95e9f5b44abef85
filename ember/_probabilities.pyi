from typing import Any

from numpy.typing import NDArray

from ember.levels import Team

_Array = NDArray[Any]
STEPS: int
LOWEST: int

def sums(
    rows: _Array,
    shifts: _Array,
    width: int,
    table: _Array,
    team: Team | None,
    tokens: _Array | None,
    ranks: _Array,
) -> None: ...
def divergences(
    rows: _Array,
    shifts: _Array,
    width: int,
    table: _Array,
    team: Team | None,
    other_rows: _Array,
    other_shifts: _Array,
    out: _Array,
) -> None: ...
def softmax(
    rows: _Array, shifts: _Array, width: int, table: _Array, team: Team | None, out: _Array
) -> None: ...
def slopes(
    rows: _Array,
    shifts: _Array,
    width: int,
    table: _Array,
    team: Team | None,
    tokens: _Array,
    divisors: _Array,
    out_rows: _Array,
) -> None: ...
