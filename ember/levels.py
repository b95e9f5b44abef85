"""Chooses the CPU level whose compiled modules may be imported, and imports them."""

import os
from importlib import import_module
from types import ModuleType
from typing import Protocol

from ember import _cpu
from ember.errors import EmberError

#: What each level needs of the CPU, beyond the baseline, and on x86 beyond avx2.
FEATURES = {
    "portable": (),
    "avx2": ("avx2", "f16c", "fma"),
    "avxvnni": ("avxvnni",),
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    "neon": ("neon", "dotprod"),
}


class Team(Protocol):
    """A model's threads. Kernels that Python calls with arrays share their rows among them."""

    def share(self, work: int, job: int, n_tiles: int, scratch_bytes: int) -> None: ...


def choose_level() -> str:
    """The fastest level that runs here, unless EMBER_ISA names another."""
    supported = _cpu.supported_levels()
    level = os.environ.get("EMBER_ISA", "").strip().lower() or supported[-1]
    if level not in supported:
        raise EmberError(
            f"EMBER_ISA={level} is not available on this CPU and build; "
            f"choose among {', '.join(supported)}"
        )
    return level


def compiled(name: str, level: str) -> ModuleType:
    """A level's build of ember/_NAME.pyx. Even importing it runs the level's instructions."""
    if level == "avxvnni" and name not in ("q8", "experts"):  # Only integer dots differ.
        level = "avx2"
    return import_module(f"ember._{name}_{level}")
