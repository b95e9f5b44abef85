"""The flags that make experiments, which act in the order typed, and what is said about them."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import ember
from ember import experiments
from ember.cli.arguments import Parser, checked, note, output_file
from ember.cli.flags.prompts import form_of

_EDIT, _ZERO, _STATS = "--edit", "--zero-layer-output", "--activation-stats"


class _Typed(NamedTuple):
    flag: str
    value: Any


class Chosen(list[ember.Experiment]):
    """The flags' experiments, to give as `experiment=`. They are also kept by flag, to report."""

    def __init__(self) -> None:
        self.edits: list[experiments.Edits] = []
        self.zeroings: list[experiments.ZeroLayerOutput] = []
        self.statistics: list[experiments.ActivationStats] = []


def _parse_edit(text: str) -> object:
    from ember.cli.flags.edit import parse_edit

    return parse_edit(text)


def add_group(parser: Parser, *, statistics: bool = False) -> None:
    group = parser.add_argument_group("experiments, which act in the order given")

    def add(flag: str, parse: Callable[[str], object], metavar: str, about: str) -> None:
        kind = checked(lambda text: _Typed(flag, parse(text)))
        group.add_argument(
            flag, dest="experiments", action="append", type=kind, metavar=metavar, help=about
        )

    about = (
        "such as 'zero 9:heads heads=6,9 positions=-1'. Also 'scale SITE X', 'noise SITE SCALE "
        "seed=N', 'mean SITE PROMPTS_FILE', and add, replace or project-out with SITE FILE.npy. "
        "add and replace also take a number. 'cap SITE FILE.npy CEILING', and 'knockout 6-8 "
        "queries=-1 keys=1:4'. 'fitted FILE.json' has what ember fit saved. Positions may "
        "be a slice, or a role such as assistant"
    )
    add(_EDIT, _parse_edit, "EDIT", about)
    about = "zero the attention, mlp or layer output of a layer, counted from 0"
    add(_ZERO, lambda text: experiments.ZeroLayerOutput(text), "LAYER:STAGE", about)
    if statistics:
        add(_STATS, output_file(".json"), "FILE", "write norms and hashes as JSON")
    parser.set_defaults(experiments=[])


def inputs(args: argparse.Namespace) -> list[str | None]:
    return [value.file for flag, value in vars(args).get("experiments", ()) if flag == _EDIT]


def outputs(args: argparse.Namespace) -> list[Path]:
    return [value for flag, value in args.experiments if flag == _STATS]


def experiment_of(args: argparse.Namespace, model: ember.Model) -> Chosen:
    """Checks the experiments' sites. Consecutive edits become one `Edits`, as in the library."""
    chosen, form = Chosen(), form_of(args)
    for flag, run in groupby(args.experiments, lambda typed: typed.flag):
        values = [typed.value for typed in run]
        if flag == _EDIT:
            chosen.append(
                edits := experiments.Edits([e for each in values for e in each.edits(model, form)])
            )
            chosen.edits.append(edits)
        elif flag == _ZERO:
            chosen.extend(values)
            chosen.zeroings += values
        else:
            chosen.extend(statistics := list(map(experiments.ActivationStats, values)))
            chosen.statistics += statistics
    if chosen:
        experiments.Job(model, chosen)
    return chosen


def announce(chosen: Chosen) -> None:
    for zeroing in chosen.zeroings:
        note(f"{zeroing.name} is active: zeroing {zeroing.layer}:{zeroing.stage}")


def report_edits(chosen: Chosen) -> None:
    """A job of many passes reports only these counts, since its workers send back no others."""
    for edits in chosen.edits:
        for edit, count in zip(edits.edits, edits.firings, strict=True):
            note(f"{edit!r} fired {count} time(s)")


def report(chosen: Chosen) -> None:
    report_edits(chosen)
    for zeroing in chosen.zeroings:
        note(f"{zeroing.name} made {zeroing.interventions} intervention(s)")
    for stats in chosen.statistics:
        note(f"{stats.name} wrote {stats.n_records} records to {stats.path}")
