"""The subcommands. Each file here is one: `ember head-scores` calls `main(argv)` in head_scores.py.

The first line of a file's docstring is its line in `ember --help`.
"""

from importlib import import_module
from types import ModuleType


def names() -> list[str]:
    """Finds the subcommands, and imports none of them."""
    from pkgutil import iter_modules

    return sorted(found.name.replace("_", "-") for found in iter_modules(__path__))


def module_of(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")
