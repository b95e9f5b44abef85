"""Signatures for `help` and editors, in which `**where: Unpack[Where]` is spelled out."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any, TypeVar, Unpack, get_args, get_origin, get_type_hints

_Function = TypeVar("_Function", bound=Callable[..., Any])


def optional_keywords(hints: Mapping[str, Any]) -> list[Parameter]:
    """A keyword argument that defaults to None for each name."""
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in hints.items()
    ]


def spelled_out(function: Callable[..., Any]) -> Signature:
    """The signature, with a keyword argument that defaults to None for each key of a TypedDict."""
    signature = inspect.signature(function)
    *others, last = signature.parameters.values()
    if last.kind is not Parameter.VAR_KEYWORD:
        return signature
    if isinstance(hint := last.annotation, str):
        hint = get_type_hints(function)[last.name]
    if get_origin(hint) is not Unpack:
        return signature
    hints = get_type_hints(get_args(hint)[0])
    keywords = (each for each in optional_keywords(hints) if each.name not in signature.parameters)
    return signature.replace(parameters=[*others, *keywords])


def with_keywords(function: _Function) -> _Function:
    """A decorator that gives a function its `spelled_out` signature."""
    function.__signature__ = spelled_out(function)  # type: ignore[attr-defined]
    return function


class ConstructorSignature:
    """A class's `__signature__`: that of its `__init__`, spelled out when it is asked for."""

    def __get__(self, instance: object, owner: Any) -> Signature:
        _, *parameters = spelled_out(owner.__init__).parameters.values()
        return Signature(parameters)
