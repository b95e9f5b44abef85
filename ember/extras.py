"""Imports a package that only some users install."""

from importlib import import_module
from types import ModuleType

from ember.errors import EmberError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`. If it is missing, say that `purpose` needs the named `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise EmberError(
            f"{purpose} needs {error.name or module}: install ember's `{extra}` extra, "
            f'as in `pip install "PATH/TO/ember[{extra}]"`'
        ) from error
