"""Reads the plain data in a pickle without running it. Nothing is imported, and nothing is called.

A pickle is a program for a stack machine. The machine here builds only numbers, texts, lists,
tuples and dicts. A name in the pickle is looked up in the caller's own table, or else refused.
"""

import pickletools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ember.errors import EmberError

_MOST_STEPS = 1_000_000  # About a second. A tensor of a state dict takes 30.
_MOST_LEVELS = 64
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "NONE"}
_LITERALS |= {"BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_KEYS = (str, int, float, bool, bytes, type(None))

#: For each name that a pickle may use, what stands in for calling it, or None if it is only a name.
Known = Mapping[str, Callable[[tuple[Any, ...]], object] | None]


@dataclass(frozen=True)
class Name:
    """A name that a pickle uses, such as "torch.FloatStorage"."""

    text: str


def _damaged(problem: str) -> EmberError:
    return EmberError(f"its pickle is damaged: {problem}")


def _steps(data: bytes) -> Iterator[tuple[str, Any]]:
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count == _MOST_STEPS:
                raise EmberError(f"its pickle has more than {_MOST_STEPS:,} steps")
            yield opcode.name, argument
    except (ValueError, OverflowError) as error:
        raise _damaged(f"{error!s:.200}") from error


class _Machine:
    def __init__(self, known: Known, outside: Callable[[Any], object]) -> None:
        self._known, self._outside = known, outside
        #: A mark begins a new stack.
        self._stacks: list[list[Any]] = [[]]
        self._memo: dict[int, Any] = {}

    def take(self, count: int) -> list[Any]:
        stack = self._stacks[-1]
        if (first := len(stack) - count) < 0:
            raise _damaged("a step takes more values than there are")
        taken, stack[first:] = stack[first:], []
        return taken

    def _since_mark(self) -> list[Any]:
        if len(self._stacks) == 1:
            raise _damaged("a step looks for a mark, and there is none")
        return self._stacks.pop()

    def _top(self, kind: type = object) -> Any:
        [value] = self.take(1)
        if not isinstance(value, kind):
            raise _damaged(f"a step needs a {kind.__name__}, and finds a {type(value).__name__}")
        self._stacks[-1].append(value)
        return value

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._stacks.append([])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._top()
            case "APPEND" | "APPENDS":
                items = self.take(1) if opcode == "APPEND" else self._since_mark()
                self._top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                self._set(self.take(2) if opcode == "SETITEM" else self._since_mark())
            case "BUILD":  # This step would set a state dict's attributes, which are only versions.
                self.take(1)
                self._top(dict)
            case _:
                made = self._made(opcode, argument)
                self._stacks[-1].append(made)

    def _made(self, opcode: str, argument: Any) -> object:
        if opcode in _LITERALS:
            # Larger numbers can be chosen to collide in a dict, or to be too long to print.
            if isinstance(argument, int) and argument.bit_length() > 64:
                raise EmberError("its pickle has a number of more than 64 bits")
            return argument
        if opcode in _TUPLES:
            return tuple(self.take(_TUPLES[opcode]))
        match opcode:
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return tuple(self._since_mark())
            case "BINGET" | "LONG_BINGET":
                if argument not in self._memo:
                    raise _damaged(f"it recalls value {argument}, which it has not stored")
                return self._memo[argument]
            case "GLOBAL" | "INST":
                name = self._name(*argument.split(" ", 1))
                if opcode == "GLOBAL":
                    return name
            case "STACK_GLOBAL":
                return self._name(*self.take(2))
            case "REDUCE":
                return self._reduced(*self.take(2))
            case "BINPERSID":
                return self._outside(*self.take(1))
        raise EmberError(f"its pickle has the step {opcode}, which tensors and plain data lack")

    def _set(self, items: list[Any]) -> None:
        if len(items) % 2:
            raise _damaged("a dict has a key without a value")
        for key in items[::2]:
            if not isinstance(key, _KEYS):
                raise EmberError(
                    f"a dict has a {type(key).__name__} as a key, not a text or number"
                )
        self._top(dict).update(zip(items[::2], items[1::2], strict=True))

    def _name(self, module: object, name: object) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise _damaged("a name is not a text")
        if (text := f"{module}.{name}") not in self._known:
            raise EmberError(
                f"its pickle names {text!r:.200}, which ember does not run. Only tensors, numbers, "
                "texts, lists and dicts are read: save a state_dict, and not a whole object"
            )
        return Name(text)

    def _reduced(self, called: object, arguments: object) -> object:
        if not (isinstance(called, Name) and (stand_in := self._known[called.text])):
            what = called.text if isinstance(called, Name) else f"a {type(called).__name__}"
            raise _damaged(f"it calls {what}, which is no function")
        if not isinstance(arguments, tuple):
            raise _damaged(f"the arguments of {called.text} are no tuple")
        return stand_in(arguments)


def _measured(
    value: object, level: int, leaves: tuple[type, ...], seen: dict[int, tuple[int, int]]
) -> tuple[int, int]:
    """How many values a walk through this one would meet, and how many levels."""
    if not isinstance(value, list | tuple | dict):
        if not isinstance(value, leaves):
            raise EmberError(f"its pickle holds a bare {type(value).__name__.strip('_').lower()}")
        return 1, 0
    if id(value) not in seen and level < _MOST_LEVELS:
        inside = value.values() if isinstance(value, dict) else value
        parts = [_measured(each, level + 1, leaves, seen) for each in inside]
        seen[id(value)] = 1 + sum(n for n, _ in parts), 1 + max((n for _, n in parts), default=0)
    count, levels = seen.get(id(value), (1, 1))
    if level + levels > _MOST_LEVELS:
        raise EmberError(f"its values hold themselves, or nest more than {_MOST_LEVELS} deep")
    if count > _MOST_STEPS:
        raise EmberError(f"its pickle repeats values until there are more than {_MOST_STEPS:,}")
    return count, levels


def plain_data(data: bytes, known: Known, outside: Callable[[Any], object], leaf: type) -> Any:
    """The value of a pickle. It is small and shallow enough for any code to walk through.

    Args:
        data: The pickle, of protocol 2 or later.
        known: The names that it may use.
        outside: Gives the value that a persistent id stands for.
        leaf: The one class, beside those of plain data, whose objects the value may hold.
    """
    machine = _Machine(known, outside)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A damaged name may have bad escapes.
        for opcode, argument in _steps(data):
            machine.step(opcode, argument)
    [value] = machine.take(1)
    _measured(value, 0, (*_KEYS, leaf), {})
    return value
