"""The words of one `--edit` flag, and the edits that they stand for."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ember
from ember.api.reader import Form
from ember.cli.arguments import index_list, joined, number_list, position_list
from ember.cli.flags.prompts import prompts_in
from ember.errors import EmberError, finite_number, one_of
from ember.experiments import Knockout, Noise, Scale, Zero
from ember.experiments.edit_list import KINDS
from ember.experiments.edits import Edit
from ember.formats.tensors import read_npy

_FILE = "FILE.npy"
_OPERANDS = {
    "zero": None,
    "scale": "FACTOR",
    "noise": "SCALE",
    "mean": "PROMPTS_FILE",
    "add": _FILE,
    "replace": _FILE,
    "project-out": _FILE,
    "cap": f"{_FILE} CEILING",
    "knockout": None,
    "fitted": "FILE.json",
}
_WITH_A_NUMBER = {"scale": Scale, "noise": Noise}
_NUMBER = re.compile(r"-inf|[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TRUTH: dict[str, object] = {"true": True, "false": False}
_AXES: dict[str, dict[str, object]] = {"axes": {"chosen": "chosen", "all": "all"}}
# The options that choose between two readings, and the argument that each word gives.
_READINGS: dict[str, dict[str, dict[str, object]]] = {
    "add": _AXES,
    "replace": _AXES,
    "project-out": _AXES | {"subspace": _TRUTH},
    "mean": {"first_position": {"apart": "apart", "included": "included"}, "chat": _TRUTH},
}


class EditFlag(NamedTuple):
    kind: str
    site: str
    operand: str
    options: dict[str, Any]

    @property
    def file(self) -> str | None:
        return self.operand if self.operand and not self._has_a_number else None

    @property
    def _has_a_number(self) -> bool:
        if self.kind in ("add", "replace") and _NUMBER.fullmatch(self.operand):
            return not os.path.exists(self.operand)  # noqa: PTH110 (Path's raises on a long name)
        return self.kind in _WITH_A_NUMBER

    def edits(self, model: ember.Model, form: Form) -> list[Edit]:
        """`form` is how the command reads its own prompts."""
        if self.kind == "mean":
            return self._means(model, form)
        return self._fitted(model) if self.kind == "fitted" else [self._edit()]

    def _fitted(self, model: ember.Model) -> list[Edit]:
        from ember import research

        if not isinstance(found := research.load_result(self.operand), research.Fit):
            raise EmberError(f"{self.operand} is a {found.origin.job}, and not a file of ember fit")
        if (was := found.origin.model.info).architecture != model.info.architecture:
            raise EmberError(f"{self.operand} was fitted on {was.name}, of another architecture")
        if any(step["kind"] == "per-prompt" for step in found.origin.settings["edits"]):
            raise EmberError(
                f"{self.operand} has an edit for each of its own prompts, such as one with that "
                "prompt's source. In Python, make new edits of the arrays in research.load_result"
            )
        return found.edits

    def _edit(self) -> Edit:
        operands: list[object] = []
        if self._has_a_number:
            operands = [float(self.operand)]
        elif self.file:
            operands = [read_npy(self.file)]
        return KINDS[self.kind](self.site, *operands, **self.options)

    def _means(self, model: ember.Model, form: Form) -> list[Edit]:
        from ember.research import mean_ablation

        options = dict(self.options)
        chat = options.pop("chat", form.chat)
        own = Form(chat=True, system=form.system) if chat else Form(ids=form.ids)
        prompts = prompts_in(Path(self.operand), model, own)
        return [*mean_ablation(model, prompts, self.site, **options)]


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"a seed is a whole number from 0, not {text!r}")
    return int(text)


def _number(text: str) -> float:
    return finite_number("it", float(text))


def _streams(text: str) -> list[int] | str:
    return text if text == "all" else index_list(text)


WHERE = {
    "heads": number_list,
    "neurons": number_list,
    "positions": position_list,
    "phase": str,
    "streams": _streams,
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "noise": WHERE | {"seed": _seed},
    "add": WHERE | {"relative": _number},
    "project-out": WHERE | {"fraction": _number},
    "knockout": {
        "queries": position_list,
        "keys": position_list,
        "heads": number_list,
        "phase": str,
    },
}


def parse_words(
    text: str, parsers_of: Callable[[str], dict[str, Any]]
) -> tuple[str, list[str], dict[str, Any]]:
    """The first word, the other plain ones, and the options, which depend on that first word."""
    kind, *words = shlex.split(text) or [""]
    parsers = parsers_of(kind := kind.lower().replace("_", "-"))
    readings = _READINGS.get(kind, {})
    plain, options = [], dict[str, Any]()
    for word in words:
        key, equals, value = word.lower().partition("=")
        # A path such as runs/lr=3.npy is no option.
        if not equals or not (key := key.replace("-", "_")).isidentifier():
            plain.append(word)
            continue
        one_of("an edit's option", key, (*parsers, *readings))
        if key in readings:
            one_of(key, value, tuple(readings[key]))
        if value.startswith("role:"):  # A name of the user's own keeps its capitals.
            value = word.partition("=")[2]
        parsed = readings[key][value] if key in readings else parsers[key](value)
        if isinstance(parsed, list) and isinstance(options.get(key, []), list):
            parsed = joined(options.get(key, []), parsed)
        elif options.get(key, parsed) != parsed:
            raise ValueError(f"{key}= is given twice, and can have only one value")
        options[key] = parsed
    return kind, plain, options


def _parsers_of(kind: str) -> dict[str, Any]:
    one_of("an edit's first word", kind, tuple(_OPERANDS))
    return _OPTIONS.get(kind, WHERE)


def parse_edit(text: str) -> EditFlag:
    """Checks all that can be checked without a model or a file."""
    kind, plain, options = parse_words(text, _parsers_of)
    if kind == "fitted":
        if len(plain) != 1 or options:
            raise ValueError("expected only 'fitted FILE.json', a file from ember fit --save")
        return EditFlag(kind, "", plain[0], options)
    if len(plain) != 1 + len((operand := _OPERANDS[kind] or "").split()):
        usage = f"{kind} {'LAYERS' if kind == 'knockout' else 'SITE'} {operand}".strip()
        raise ValueError(f"expected {usage!r}, and options with no spaces, such as heads=6,9")
    if kind == "cap":
        options["ceiling"] = _number(plain[2])
    if kind == "knockout":
        Knockout(plain[0], **options)
    elif kind in _WITH_A_NUMBER:
        _WITH_A_NUMBER[kind](plain[0], float(plain[1]), **options)
    else:
        Zero(plain[0], **{key: value for key, value in options.items() if key in WHERE})
    return EditFlag(kind, plain[0], plain[1] if operand else "", options)
