"""Runs a stranger's Jinja template within limits of time and memory.

Jinja's sandbox keeps a template from Python's insides, but lets it loop and grow for ever. Here
every turn of a loop checks the clock, and every value that the template makes is charged to a
budget. The few operations that can make a huge value in one step are charged beforehand.
"""

import json
import math
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ember.errors import EmberError

_ITEM = 16  # An item of a list is charged as this many characters.

# Their results can be as large as the product of two arguments.
_MULTIPLIERS = {
    *("*", "batch", "center", "expandtabs", "indent", "join", "ljust", "rjust", "slice"),
    *("to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill"),
}
_FORESEEN = {*_MULTIPLIERS, "**", "replace", "%", "format", "format_map"}
_FIELD = re.compile(r"%(?:\([^)]*\)?)?[^a-zA-Z%]*|\{[^}]*")  # This is a format string's field.


def _size(value: object, most: float) -> int:
    """About how many characters a value would print as. Counting stops past `most`."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        if isinstance(value := waiting.pop(), str | bytes | range):
            size += len(value) * (_ITEM if isinstance(value, range) else 1)
        elif isinstance(value, int):
            size += value.bit_length() ** 2 // 64  # Arithmetic on it takes that long.
        elif isinstance(value, Collection):
            size += _ITEM * len(value)
            waiting += [*value, *value.values()] if isinstance(value, Mapping) else value
    return size


def _width(field: str) -> float:
    """The width that a format field asks for. One that comes from an argument is unbounded."""
    is_computed = "*" in field if field[0] == "%" else "{" in field.partition(":")[2]
    return math.inf if is_computed else sum(map(float, re.findall(r"\d+", field)))


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)


class _Budget:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        # Real templates look at every message for each message, or copy all the text so far.
        size, n_messages = _size(variables, math.inf), len(variables.get("messages", ()))
        self.left = 2**24 + (512 + 16 * n_messages) * size
        self.most_written = 2**18 + 8 * size
        self._seconds = 0.5 + 1e-5 * size + 5e-5 * n_messages**2
        self._earliest_end = time.monotonic() + self._seconds  # This clock is quicker to read.
        self._end = time.thread_time() + self._seconds

    def require(self, size: float) -> None:
        if time.monotonic() > self._earliest_end and time.thread_time() > self._end:
            raise EmberError(f"the chat template was stopped: it ran for {self._seconds:.1f} s")
        if size > self.left:
            raise EmberError("the chat template was stopped: it makes too much text")

    def charge(self, value: Any) -> Any:
        self.require(size := len(value) if type(value) is str else _size(value, self.left))
        self.left -= size
        return value

    def foresee(self, name: str, operands: list[Any]) -> None:
        """Refuse an operation before it runs, if its result could exceed what is left."""
        if name not in _FORESEEN:
            return
        numbers = [abs(each) for each in operands if isinstance(each, int)]
        if name == "**" and len(numbers) == 2:
            self.require((numbers[0].bit_length() * numbers[1]) ** 2 // 64)
        elif name == "replace" and len(operands) > 2:
            text, old, new = map(str, operands[:3])
            self.require(text.count(old) * len(new))
        elif name in ("%", "format", "format_map"):
            fields = _FIELD.findall(str(operands[0]))
            self.require(len(fields) * _size(operands[1:], self.left) + sum(map(_width, fields)))
        elif name in _MULTIPLIERS and not (name == "*" and len(numbers) == 2):
            sizes = (_size(each, self.left) for each in operands if not isinstance(each, int))
            self.require(math.prod(sorted([1, 1, *numbers, *sizes])[-2:]))


_budget = ContextVar[_Budget]("budget")  # Unset while compiling, so Jinja folds no constants.


@pass_context
def _charged(_: Context, value: object) -> object:
    return _budget.get().charge(value)


def _within_budget(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    n_own = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja's own first argument.

    @wraps(function)
    def limited(*arguments: Any, **options: Any) -> Any:
        arguments = _listed(arguments) if name in _MULTIPLIERS else arguments
        _budget.get().foresee(name, [*arguments[n_own:], *options.values()])
        return _budget.get().charge(function(*arguments, **options))

    return limited


class _Metering(NodeTransformer):
    """Charges what passes through no operator, filter or call."""

    @staticmethod
    def _charging(node: nodes.Expr) -> nodes.Expr:
        return nodes.Filter(node, "_charged", [], [], None, None, lineno=node.lineno)

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(self._charging(nodes.Const(0)), lineno=0))
                node.test = node.test and self._charging(node.test)  # type: ignore[arg-type]
            case nodes.Concat() | nodes.Output():
                node.nodes = list(map(self._charging, node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Compare():
                return self._charging(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return self._charging(node)
        return node


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """A namespace's contents change after it is charged for, so they must not become text."""
        return "<Namespace>"


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.foresee(operator, [left, right])
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        name, budget = str(getattr(function, "__name__", "")), _budget.get()
        arguments = _listed(arguments) if name in _MULTIPLIERS else arguments
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        own = [value for key, value in options.items() if not key.startswith("_")]
        budget.foresee(name, [owner, *arguments, *own])
        return budget.charge(super().call(context, function, *arguments, **options))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """The filter `tojson` as transformers defines it. Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    """A function that renders the template with transformers' settings.

    Compiling and rendering may both raise any exception.
    """
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _within_budget(name, each) for name, each in filters.items()}
    environment.filters["_charged"] = _charged
    environment.globals["namespace"] = _Namespace
    del environment.globals["lipsum"]  # Filler text, of any length.
    tree = _Metering().visit(environment.parse(source)).set_environment(environment)
    template = environment.from_string(tree)

    def render(variables: Mapping[str, Any]) -> str:
        budget = _Budget(variables)
        token = _budget.set(budget)
        try:
            text = template.render(variables)
        finally:
            _budget.reset(token)
        budget.left = budget.most_written
        return str(budget.charge(text))

    return render
