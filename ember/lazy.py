"""Lets a package export names whose modules are imported only when a name is first used."""

import sys
from collections.abc import Callable
from importlib import import_module


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], object]:
    """The package's `__getattr__`. `modules` maps modules of ember to their names, with spaces."""

    def find(name: str) -> object:
        for module, names in modules.items():
            if name in names.split():
                home = import_module(f"ember.{module}")
                found = home if name == module else getattr(home, name)
                setattr(sys.modules[package], name, found)
                return found
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
