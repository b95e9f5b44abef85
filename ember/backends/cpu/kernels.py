"""Loads a CPU level's kernels, and chooses the thread count."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from ember import _cpu, _features
from ember.backends.capacity import default_threads, inherited_openmp
from ember.backends.openmp import loading_openmp, requested_threads
from ember.errors import EmberError, whole_number
from ember.levels import compiled
from ember.plan.values import HasFields

if TYPE_CHECKING:
    from ember._kernels import Program, Team

# libgomp ends the process when it cannot start a thread.
_MAX_THREADS = 1024

# The only process that may use OpenMP, or 0 for none. libgomp's threads do not survive a fork, and
# a child that waits for them hangs, so every other process starts threads of ember's own.
_openmp_process = os.getpid() if _cpu.OPENMP and not inherited_openmp() else 0


class Kernels(HasFields):
    """The compiled modules of one level."""

    level: str
    program: type[Program]
    team: type[Team]
    addresses: dict[str, tuple[int, int]]
    leads: dict[float, dict[str, float]]
    token_block_bytes: int
    page_positions: int
    page_values: Callable[[int, int], int]
    matmul_scratch: Callable[[int], int]
    attention_scratch: Callable[[int, int], int]
    common_bytes: Callable[[int, int], int]
    backward_scratch: Callable[[int, int], int]
    strip_columns: int
    recurrent_scratch: Callable[[int, int], int]
    read_memory: Callable[[int, int], int]
    multiply_add: Callable[[bool, bool, int], int]


@cache
def _imported(name: str, level: str) -> ModuleType:
    with loading_openmp():
        return compiled(name, level)


def load_kernels(level: str) -> Kernels:
    """Import a level. It must be supported: even importing runs its instructions."""
    executor, q8, rows, attention, backward = (
        _imported(name, level) for name in ("kernels", "q8", "rows", "attention", "backward")
    )
    floats, recurrent = _imported("floats", level), _imported("recurrent", level)
    executor.use_openmp_in(_openmp_process)
    of_level = q8.KERNELS | floats.KERNELS | rows.KERNELS | attention.KERNELS | backward.KERNELS
    experts = _imported("experts", level)
    experts.borrow(of_level, q8.TOKEN_BLOCK_BYTES)
    recurrent.borrow(of_level)
    return Kernels(
        level=level,
        program=executor.Program,
        team=executor.Team,
        leads=attention.LEADS,
        addresses=of_level | experts.KERNELS | recurrent.KERNELS | _features.KERNELS,
        token_block_bytes=q8.TOKEN_BLOCK_BYTES,
        page_positions=attention.PAGE_POSITIONS,
        page_values=attention.page_values,
        matmul_scratch=lambda row: max(q8.scratch_bytes(row), floats.scratch_bytes(row)),
        attention_scratch=attention.scratch_bytes,
        common_bytes=attention.common_bytes,
        backward_scratch=backward.scratch_bytes,
        strip_columns=recurrent.STRIP_COLUMNS,
        recurrent_scratch=recurrent.scratch_bytes,
        read_memory=q8.read_memory,
        multiply_add=q8.multiply_add,
    )


def choose_threads(requested: int | None, within: frozenset[int] = frozenset()) -> int:
    """The thread count. If `within` is not empty, the threads may use only those CPUs."""
    if requested is None:
        return min(requested_threads() or default_threads(within=within), _MAX_THREADS)
    if (threads := whole_number("threads", requested, 1)) > _MAX_THREADS:
        raise EmberError(f"threads must be at most {_MAX_THREADS}, not {threads}")
    return threads
