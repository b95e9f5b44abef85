from collections.abc import Callable

from numpy import uint8
from numpy.typing import NDArray

class Program:
    def __init__(self, waves: list[list[dict[str, float]]]) -> None: ...
    def count_tiles(self, wave: int, arguments: tuple[int, ...]) -> int: ...
    def run(
        self,
        first: int,
        last: int,
        arguments: tuple[int, ...],
        do_a_chore: Callable[[], bool] | None = None,
    ) -> None: ...

class Team:
    def __init__(self, threads: int, masks: NDArray[uint8] | None) -> None: ...
    def share(self, work: int, job: int, n_tiles: int, scratch_bytes: int) -> None: ...

def use_openmp_in(process: int) -> None: ...
