"""Chooses the CPU level whose compiled modules may be imported."""

import os

from ember import _cpu
from ember.errors import EmberError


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
