"""Lets a package export names whose modules are imported only when a name is first used."""

import ast
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path


@cache
def _homes(package: str) -> dict[str, str]:
    """The module of each name that the package's `__init__` imports for type checkers."""
    statements = ast.parse(Path(str(sys.modules[package].__file__)).read_bytes()).body
    blocks = [statement for statement in statements if isinstance(statement, ast.If)]
    imports = [node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def lazy_names(package: str, *modules: str) -> Callable[[str], object]:
    """The package's `__getattr__`, for the names that it imports under `if TYPE_CHECKING:`.

    `modules` are modules of the package that need no import of their own, as in `ember.torch`.
    """

    def find(name: str) -> object:
        if name in modules:
            return import_module(f"{package}.{name}")
        if name not in _homes(package):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(import_module(_homes(package)[name]), name)
        setattr(sys.modules[package], name, found)
        return found

    return find
