"""The flags that make an experiment, and what is said about one afterwards."""

import argparse
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ember
from ember.cli.arguments import Parser, checked, note, number_list
from ember.cli.prompt_flags import prompts_in
from ember.errors import EmberError, one_of
from ember.experiments import Edits, Zero, ZeroLayerOutput
from ember.experiments.edit_list import KINDS
from ember.experiments.edits import Edit, Where

_OPERANDS = {"zero": None, "scale": "FACTOR", "mean": "PROMPTS_FILE"} | dict.fromkeys(
    ("add", "replace", "project-out"), "FILE.npy"
)
_AXES: dict[str, dict[str, object]] = {"axes": {"chosen": "chosen", "all": "all"}}
# The options that settle a doubt, and the argument that each word gives.
_READINGS: dict[str, dict[str, dict[str, object]]] = {
    "add": _AXES,
    "replace": _AXES,
    "project-out": _AXES | {"subspace": {"true": True, "false": False}},
    "mean": {"first_position": {"apart": "apart", "included": "included"}},
}


class _EditFlag(NamedTuple):
    kind: str
    site: str
    operand: str
    where: dict[str, Any]


def _edit_flag(text: str) -> _EditFlag:
    kind, *words = shlex.split(text) or [""]
    one_of("an edit's first word", kind := kind.lower().replace("_", "-"), tuple(_OPERANDS))
    plain, where, settled = [], dict[str, Any](), dict[str, Any]()
    for word in words:
        key, equals, value = word.lower().partition("=")
        if not equals:
            plain.append(word)
            continue
        readings = _READINGS.get(kind, {})
        one_of("an edit's option", key, (*Where.__annotations__, *readings))
        if key in readings:
            one_of(key, value, tuple(readings[key]))
            settled[key] = readings[key][value]
        else:
            where[key] = value if key == "phase" else number_list(value)
    if len(plain) != 1 + bool(operand := _OPERANDS[kind]):
        raise ValueError(f"expected '{kind} SITE {operand or ''}', and options such as heads=6,9")
    Zero(plain[0], **where)
    if kind == "scale":
        float(plain[1])
    return _EditFlag(kind, plain[0], plain[-1] if operand else "", where | settled)


def add_to(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--zero-layer-output",
        type=checked(ZeroLayerOutput),
        action="append",
        default=[],
        metavar="LAYER:STAGE",
        help="zero the attention, mlp or layer output of a layer, counted from 0",
    )
    flags.add_argument(
        "--edit",
        type=checked(_edit_flag),
        action="append",
        default=[],
        metavar="EDIT",
        help="such as 'zero 9:heads heads=6,9 positions=14'; may be repeated. Also 'scale SITE X', "
        "'mean SITE PROMPTS_FILE', and add, replace or project-out with SITE FILE.npy",
    )


def require_one(parser: Parser, args: argparse.Namespace, others: int = 0) -> None:
    if len(args.zero_layer_output) + bool(args.edit) + others > 1:
        parser.error("one experiment a run: several changes go together only as --edit flags")


def inputs(args: argparse.Namespace) -> list[str]:
    return [flag.operand for flag in args.edit if flag.kind != "scale"]


def _edits(flag: _EditFlag, model: ember.Model) -> list[Edit]:
    if flag.kind == "mean":
        from ember.research import mean_ablation

        return [
            *mean_ablation(model, prompts_in(Path(flag.operand), model), flag.site, **flag.where)
        ]
    operands: list[object] = [float(flag.operand)] if flag.kind == "scale" else []
    if flag.operand and not operands:
        try:
            operands = [np.load(flag.operand)]
        except (OSError, ValueError, EOFError) as error:
            raise EmberError(f"cannot read {flag.operand} as an NPY array: {error}") from error
    return [KINDS[flag.kind](flag.site, *operands, **flag.where)]


def experiment_of(args: argparse.Namespace, model: ember.Model) -> ember.Experiment | None:
    if args.edit:
        return Edits([edit for flag in args.edit for edit in _edits(flag, model)])
    return next(iter(args.zero_layer_output), None)


def report(experiment: ember.Experiment | None) -> None:
    if isinstance(experiment, ZeroLayerOutput):
        note(f"{experiment.name} made {experiment.interventions} intervention(s)")
    elif isinstance(experiment, Edits):
        for edit, count in zip(experiment.edits, experiment.firings, strict=True):
            if count:  # The others have been warned of.
                note(f"{edit!r} fired {count} time(s)")
