"""Loads a CPU level's kernels, and chooses the thread count."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ember import _cpu
from ember.errors import EmberError, whole_number

if TYPE_CHECKING:
    from ember._kernels import Program

# libgomp ends the process when it cannot start a thread.
_MAX_THREADS = 1024

_importing_process = os.getpid()


@dataclass(frozen=True)
class Kernels:
    """The compiled modules of one level."""

    level: str
    program: type[Program]
    addresses: dict[str, tuple[int, int]]
    token_block_bytes: int
    page_positions: int
    page_values: Callable[[int, int], int]
    matmul_scratch: Callable[[int], int]
    attention_scratch: Callable[[int, int], int]


def load_kernels(level: str) -> Kernels:
    """Import a level. It must be supported: even importing runs its instructions."""
    executor, q8, rows, attention = (
        import_module(f"ember._{name}_{level}") for name in ("kernels", "q8", "rows", "attention")
    )
    return Kernels(
        level=level,
        program=executor.Program,
        addresses=q8.KERNELS | rows.KERNELS | attention.KERNELS,
        token_block_bytes=q8.TOKEN_BLOCK_BYTES,
        page_positions=attention.PAGE_POSITIONS,
        page_values=attention.page_values,
        matmul_scratch=q8.scratch_bytes,
        attention_scratch=attention.scratch_bytes,
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quota(root: Path) -> float:
    """The tightest CPU quota, in cores, on this process's cgroup and those above it."""
    base = root / "sys/fs/cgroup"
    limits = [(_read(base / "cpu/cpu.cfs_quota_us"), _read(base / "cpu/cpu.cfs_period_us"))]
    own = Path(_read(root / "proc/self/cgroup").rpartition("0::/")[2])
    for group in (own, *own.parents):
        quota, _, period = _read(base / group / "cpu.max").partition(" ")
        limits.append((quota, period))
    return min(
        (int(q) / int(p) for q, p in limits if q.isdigit() and p.isdigit()), default=math.inf
    )


def default_threads(root: Path = Path("/"), within: frozenset[int] = frozenset()) -> int:
    """One thread for each physical core that this process may use, within its cgroup's quota."""
    cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in within or cpus}
    return max(1, int(min(len(cores), _quota(root))))


def choose_threads(requested: int | None, within: frozenset[int] = frozenset()) -> int:
    """`within`, if not empty, is the only CPUs that the threads will be allowed."""
    threads = (
        default_threads(within=within)
        if requested is None
        else whole_number("threads", requested, 1)
    )
    if threads > _MAX_THREADS:
        raise EmberError(f"threads must be at most {_MAX_THREADS}, not {threads}")
    return threads if _cpu.OPENMP else 1


def usable_threads(threads: int) -> int:
    """libgomp's threads do not survive a fork, and a child that waits for them hangs."""
    return threads if os.getpid() == _importing_process else 1
