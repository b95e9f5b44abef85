"""Chooses the CPU level whose compiled modules may be imported."""

import os

from ember import _cpu
from ember.errors import EmberError

#: What each level needs of the CPU, beyond the levels before it.
FEATURES = {
    "portable": (),
    "avx2": ("avx2", "f16c", "fma"),
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    "neon": ("neon", "dotprod"),
}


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
