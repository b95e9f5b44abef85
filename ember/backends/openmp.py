"""What OpenMP's environment variables mean for the thread count and for the CPUs in use."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ember.backends.cgroups import read_system_file
from ember.errors import warn

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")

_first_process = os.getpid()


def _may_bind() -> bool:
    return hasattr(os, "sched_setaffinity") and any(map(os.environ.get, _BINDING))


def _places() -> set[int]:
    """The CPUs that any loaded libgomp binds its threads to. torch may bring a second one."""
    cpus: set[int] = set()
    maps = read_system_file(Path("/proc/self/maps"))
    for path in set(re.findall(r" (/.*/libgomp[^/\s]*)$", maps, re.MULTILINE)):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            for place in range(library.omp_get_num_places()):
                ids = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, ids)
                cpus.update(ids)
    return cpus


def usable_cpus() -> set[int]:
    """The CPUs that this process's threads may use.

    Once OpenMP has bound a thread to one place, that thread's affinity no longer tells.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    # A fork has none of OpenMP's threads, and its own inherit the affinity.
    bound = _places() if _may_bind() and os.getpid() == _first_process else None
    return bound or os.sched_getaffinity(0)


@contextmanager
def loading_openmp() -> Iterator[None]:
    """Load libgomp within this, so that the calling thread keeps its affinity.

    libgomp takes its places from the caller's affinity, and then binds the caller to one of them.
    Every later thread and subprocess would inherit that one place.
    """
    if not _may_bind():
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, usable_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def requested_threads() -> int | None:
    """The first number of OMP_NUM_THREADS, which may list one for each level of nesting."""
    text = os.environ.get("OMP_NUM_THREADS", "").strip()
    if match := re.fullmatch(r"0*([1-9]\d{0,8})\s*(,.*)?", text):
        return int(match[1])
    if text:
        warn(
            f"OMP_NUM_THREADS={text} is no thread count, so it is ignored: unset it or give threads"
        )
    return None
