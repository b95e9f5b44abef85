from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

from ember.levels import Team

Kind: type[IntEnum]
Failure: type[IntEnum]

def draw(draws: list[Any], team: Team | None) -> list[int]: ...
def select(rows: NDArray[Any], width: int, out: NDArray[Any], team: Team | None) -> None: ...
