"""`@job`: from a function's signature follow the checks of its arguments, its record and replay."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property, wraps
from types import NoneType, SimpleNamespace
from typing import (
    Annotated,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model
from ember.api.access import reader_of, require_model
from ember.api.prompts import Prompt as GivenPrompt
from ember.api.prompts import Prompts as GivenPrompts
from ember.backends.capacity import budget_of
from ember.errors import finite_number, flag, one_of, optional_flag, whole_number
from ember.experiments.signatures import optional_keywords
from ember.formats.json_files import Json
from ember.records.fields import AtLeast, Stored, arms, bare, mark
from ember.records.origin import Origin
from ember.records.result import Recorded, origin_of
from ember.research.runner.runner import Options, Runner
from ember.text.roles import in_place_of

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class Reads:
    """Marks an argument that is one prompt, or a list of them. A file has the ids."""

    def __init__(self, is_one: bool) -> None:
        self.is_one = is_one


Prompt = Annotated[GivenPrompt, Reads(is_one=True)]
Prompts = Annotated[GivenPrompts, Reads(is_one=False)]

#: The arguments that may hold a user's code. A file has its own place for each.
CODE = ("metric", "held_out_metric", "experiment", "variants")
#: The only jobs that a file can name. A file never has anything imported.
JOBS: dict[str, Declaration] = {}
#: `Options` as `help` shows them, with their types as they are written.
_OPTIONS = optional_keywords({k: x.__forward_arg__ for k, x in Options.__annotations__.items()})


class Declaration:
    """A job as its file has it.

    Args:
        name: The job's name in a file.
        function: Takes a `Runner`, and then the arguments that a file has.
        parts: The first axes of the result along which a replay can compute a sample.
    """

    def __init__(self, name: str, function: Callable[..., Any], parts: tuple[str, ...]) -> None:
        if parts[:1] not in ((), ("prompt",), ("item",)):
            raise TypeError(f'the parts of {name} must begin with "prompt", not {parts[0]!r}')
        if name in JOBS and JOBS[name].function.__module__ != function.__module__:
            raise TypeError(f"{JOBS[name].function.__module__} already has a job named {name}")
        self.name, self.parts = name, parts
        self.function: Callable[..., Any] = function

    @cached_property
    def hints(self) -> dict[str, Any]:
        """The type of each argument after the runner, and under "return" that of the result."""
        _, *written = self.function.__annotations__.items()
        # An experiment's type names itself, so it can be looked up only where it is defined.
        known = SimpleNamespace(__annotations__={k: Any if k in CODE else x for k, x in written})
        return get_type_hints(known, self.function.__globals__, include_extras=True)

    @cached_property
    def prompts(self) -> dict[str, Reads]:
        return {name: reads for name, hint in self.hints.items() if (reads := mark(hint, Reads))}

    @cached_property
    def settings(self) -> dict[str, Stored]:
        """Each argument that is neither a prompt nor code, with its form in a file."""
        others = (name for name in self.hints if name not in (*CODE, *self.prompts, "return"))
        return {name: mark(self.hints[name], Stored) or Stored(self.hints[name]) for name in others}

    @property
    def result_class(self) -> type:
        kind: type = get_origin(bare(self.hints["return"])) or bare(self.hints["return"])
        return kind

    @property
    def values(self) -> Stored:
        """The result's form in a file."""
        return mark(self.hints["return"], Stored) or Stored(self.result_class)

    def is_optional(self, name: str) -> bool:
        return inspect.signature(self.function).parameters[name].default is None

    def again(
        self,
        origin: Origin,
        model: Model,
        code: Json,
        options: Options,
        wanted: NDArray[np.bool_] | None,
    ) -> Any:
        """Call the job with the arguments that `origin` records, and with those in `code`."""
        given: Json = {
            name: x[0] if self.prompts[name].is_one else x for name, x in origin.prompts.items()
        }
        for name, value in origin.settings.items():
            stored = self.settings[name]
            made = float if stored.kind is float else stored.given  # Infinity is stored as a word.
            given[name] = value if made is None or value is None else made(value)
        bound = inspect.signature(self.function).bind(None, **given | code)
        run = Runner(self.name, model, code, dict(origin.settings), options, wanted)
        for name, each in origin.prompts.items():  # A role may need this model's tokenizer.
            run.recorded[name] = [in_place_of(ids, ids, reader_of(model)) for ids in each]
        return _run(run, self.function, bound)


def _run(run: Runner, function: Callable[..., R], bound: inspect.BoundArguments) -> R:
    with budget_of(run.options.get("memory")):
        result = function(run, *bound.args[1:], **bound.kwargs)
    run.finish()
    if isinstance(result, Recorded) and origin_of(result) is None:
        run.recorded_as(result)
    return result


def _checked(name: str, hint: Any, value: object) -> object:
    """Check an argument that is declared as a choice, a truth value or a whole number."""
    kinds = [bare(arm) for arm in arms(bare(hint))]
    if value is None and NoneType in kinds:
        return None
    [kind, *others] = (each for each in kinds if each is not NoneType)
    if not others and get_origin(kind) is Literal:
        one_of(name, value, get_args(kind))
    elif not others and kind is bool:
        return flag(name, value)
    elif not others and kind is int:
        return whole_number(name, value, (mark(hint, AtLeast) or AtLeast(0)).least)
    return value


def checked_options(options: Json) -> Options:
    if options.get("checkpoint_key") is not None and options.get("checkpoint") is None:
        raise EmberError("checkpoint_key needs checkpoint, the file's path")
    if (memory := options.get("memory")) is not None:
        memory = whole_number("memory", int(finite_number("memory", memory)), 1)
    progress = optional_flag("progress", options.get("progress"))
    return cast(Options, options | {"memory": memory, "progress": progress})


def with_options(function: F) -> F:
    """Make `help` list each of `Options`, in the signature and at the end of the docstring."""
    signature, described = inspect.signature(function), inspect.getdoc(Options) or ""
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *_OPTIONS])
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{described.replace('Attributes', 'Options')}"
    return function


class Declared(Protocol[P, R_co]):
    """A job as its callers see it: it takes a model, the function's arguments and `Options`."""

    __name__: str

    @overload
    def __call__(self, model: Model, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, model: Model, *args: Any, **kwargs: Any) -> R_co: ...

    def __wrapped__(self, run: Runner, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


def job(*parts: str) -> Callable[[Callable[Concatenate[Runner, P], R]], Declared[P, R]]:
    """Declare a job. Its callers give a model in place of the runner, and may add `Options`.

    With "prompt" as its `parts`, a replay can compute some prompts alone. A sweep names further
    axes of its result, and computes only the cells that `run.wanted` marks.
    """

    def declare(function: Callable[Concatenate[Runner, P], R]) -> Declared[P, R]:
        name, own = function.__name__, Declaration(function.__name__, function, parts)
        JOBS[name] = own
        runner, *parameters = inspect.signature(function).parameters.values()
        model = runner.replace(name="model", annotation="Model")
        signature = inspect.signature(function).replace(parameters=[model, *parameters])

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            options = {key: kwargs.pop(key) for key in Options.__annotations__ if key in kwargs}
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{name}() {error}") from None
            bound.apply_defaults()
            given, stored = bound.arguments, JOBS[name].settings
            require_model(given["model"])
            given |= {key: _checked(key, own.hints[key], given[key]) for key in own.settings}
            settings = {k: given[k] for k in stored if k in given and not stored[k].optional}
            run = Runner(name, given["model"], given, settings, checked_options(options), None)
            return _run(run, function, bound)

        vars(call)["__signature__"] = signature
        return cast(Declared[P, R], with_options(call))

    return declare


def replays(name: str, *parts: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare how a file has a job whose own arguments are others, or that is a model's method.

    The function takes the arguments as the file has them, and calls the job.
    """

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        JOBS[name] = Declaration(name, function, parts)
        return function

    return declare
