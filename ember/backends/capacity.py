"""The cores and the memory that this process may use, by what the system says of it."""

import ctypes
import math
import os
import platform
import re
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path

from ember.backends import cgroups, macos
from ember.backends.cgroups import read_system_file as _read
from ember.backends.openmp import usable_cpus
from ember.errors import EmberError

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_UNCHECKED_BYTES = 32 << 20  # Asking reads several files, which no decode step should wait for.
# Larger batches are no faster, since a pass has at most 256 rows.
_LARGEST_BUDGET = 256 << 20
_SIZES = re.compile(r"\n(MemTotal|SwapTotal|RssAnon|VmSwap|VmSize|VmData):\s+(\d+) kB")

#: A number of bytes, or the function that asks the machine for one.
_budget = ContextVar[int | Callable[[], int]]("memory_budget", default=lambda: _of_the_machine())
_claimed = 0  # The bytes claimed since memory was last checked.


def _core_quota(root: Path) -> float:
    limits: list[str] = []
    for group in cgroups.folders(root, "cpu"):
        old = (_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        limits += [" ".join(old), _read(group / "cpu.max")]
    pairs = (text.partition(" ") for text in limits)
    return min(
        (int(q) / int(p) for q, _, p in pairs if q.isdigit() and p.isdigit()), default=math.inf
    )


def default_threads(root: Path = Path("/"), within: frozenset[int] = frozenset()) -> int:
    """One thread for each physical core that this process may use, within its cgroup's quota."""
    if cores_of_a_mac := macos.performance_cores():
        return cores_of_a_mac
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in within or usable_cpus()}
    return max(1, int(min(len(cores), _core_quota(root))))


def cpu_name(root: Path = Path("/"), numbered: bool = True) -> str:
    """The CPU's name. `numbered` adds its family and model, as a virtual machine's may be vague."""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", _read(root / "proc/cpuinfo"), re.MULTILINE))
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = [f"{key.lower().removeprefix('cpu ')} {facts[key]}" for key in keys if key in facts]
    name = facts.get("model name") or macos.cpu_brand() or platform.machine()
    return ", ".join([name, *(numbers if numbered else ())])


def inherited_openmp() -> bool:
    """Whether this is a fork of a process that may have used libgomp, as torch does."""
    status = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    forked = bool(status) and bool(int(status[6]) & _FORKED_WITHOUT_EXEC)
    return forked and "libgomp" in _read(Path("/proc/self/maps"))


class _HeapTotals(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("rest", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


def _freed_bytes() -> int:
    """What glibc's allocator has kept of freed arrays, for the next ones. Elsewhere this is 0."""
    if (totals := getattr(ctypes.pythonapi, "mallinfo2", None)) is None:
        return 0
    totals.restype = _HeapTotals
    return int(totals().free)


@lru_cache(maxsize=1)
def _limit_files(root: Path, groups: str) -> list[Path]:
    """The files with memory limits. Finding them takes 1 ms, so they are kept by `groups`."""
    names = ("memory.limit_in_bytes", "memory.max")
    paths = (group / name for group in cgroups.folders(root, "memory") for name in names)
    return [path for path in paths if _read(path)]


def spare_memory(root: Path = Path("/")) -> int:
    """The tightest limit, less what this process holds. Other processes are not counted."""
    report = "".join(f"\n{_read(root / name)}" for name in ("proc/meminfo", "proc/self/status"))
    sizes = {name: int(kb) << 10 for name, kb in _SIZES.findall(report)}
    installed = sizes.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = _limit_files(root, _read(root / "proc/self/cgroup"))
    limits = [int(text) for text in map(_read, files) if text.isdigit()]
    freed = _freed_bytes() if root == Path("/") else 0
    held = max(0, sizes.get("RssAnon", 0) + sizes.get("VmSwap", 0) - freed)
    spare = min([installed + sizes.get("SwapTotal", 0), *limits]) - held
    for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            spare = min(spare, cap - sizes.get(used, 0) + freed)
    return max(spare, 0)


def require_memory(n_bytes: int, what: str) -> None:
    """Raise unless there is room. Linux would grant the memory, and later kill the process."""
    if n_bytes > (spare := spare_memory()):
        raise EmberError(
            f"not enough memory: {what} need {n_bytes / 1e6:,.0f} MB, "
            f"and this process can have {spare / 1e6:,.0f} MB more"
        )


def claim_memory(n_bytes: int, what: str) -> None:
    """Raise unless there is room. Small amounts are checked only as they add up."""
    global _claimed
    _claimed += n_bytes
    if _claimed > _UNCHECKED_BYTES:
        _claimed = 0
        require_memory(max(n_bytes, _UNCHECKED_BYTES), what)


def _of_the_machine() -> int:
    return max(1, min(_LARGEST_BUDGET, spare_memory() // 4))


def memory_budget() -> int:
    """The bytes that work may hold in order to be done together. This never changes a result."""
    budget = _budget.get()
    return budget() if callable(budget) else budget


def surely_fits(n_bytes: int) -> bool:
    """Whether `n_bytes` fit the budget, as far as that is known without asking the system."""
    budget = _budget.get()
    return n_bytes <= (_UNCHECKED_BYTES if callable(budget) else budget)


def how_many(n_bytes: int, most: int) -> int:
    """How many items of `n_bytes` each fit the budget together: at least 1, and at most `most`."""
    if surely_fits(most * n_bytes):
        return max(1, most)
    return max(1, min(most, memory_budget() // n_bytes))


@contextmanager
def budget_of(n_bytes: int | None) -> Iterator[None]:
    """Set `memory_budget` to `n_bytes` for a block. With None, the machine is asked only once."""
    token = _budget.set(n_bytes or cache(_of_the_machine))
    try:
        yield
    finally:
        _budget.reset(token)
