"""`ember patch`, and `ember attribution-patch`, which estimates the same grid from gradients."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import ember
from ember.cli import cases, experiment_flags, grids, reports
from ember.cli.arguments import Parser, at_least, note
from ember.formats.json_files import Json
from ember.research import PatchSweep, attribution_patching, patch_sweep
from ember.research.estimates import RULES
from ember.research.grids import DIRECTIONS

_FIELDS = ("clean", "corrupt")


class _Patched(NamedTuple):
    model: ember.Model
    sweep: PatchSweep
    grid: grids.Grid
    #: The prompts' tokens, and the answers'.
    inputs: Json

    @property
    def change(self) -> np.ndarray:
        """[layers, columns]: the mean change in the metric of the run that is patched."""
        sweep = self.sweep
        unpatched = sweep.corrupt if sweep.direction == "denoise" else sweep.clean
        return np.asarray(sweep.values.mean(axis=0) - unpatched.mean())


def _parser(command: str, about: str) -> tuple[Parser, argparse._ArgumentGroup]:
    parser = Parser(command, about)
    cases.add_flags(parser, _FIELDS, kl=True)
    grids.add_over(group := parser.add_argument_group("sweep"))
    grids.add_cells(group)
    about = "noise copies from corrupt to clean (default: denoise)"
    group.add_argument(
        "--direction", type=str.lower, choices=DIRECTIONS, default="denoise", help=about
    )
    grids.add_last_groups(parser)
    return parser, group


def _run(
    parser: Parser, args: argparse.Namespace, job: Callable[..., PatchSweep], **own: Any
) -> _Patched:
    records = cases.records(parser, args, _FIELDS)
    model = reports.load(parser, args, args.input)
    (clean, corrupt), metric, answers = cases.tokenized(model, args, records, _FIELDS)
    options = grids.options_of(args, model)
    sweep = job(model, clean, corrupt, metric=metric, direction=args.direction, **options, **own)
    experiment_flags.report_edits(options["experiment"])
    good, bad = sweep.clean.mean(), sweep.corrupt.mean()
    print(f"Mean {sweep.metric} of {len(clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    if good == bad:
        note("warning: the two baselines are equal, so there is nothing to recover")
    inputs = {"clean_tokens": clean, "corrupt_tokens": corrupt} | answers
    return _Patched(model, sweep, grids.Grid(model, sweep, clean, options), inputs)


def _save(args: argparse.Namespace, patched: _Patched, value_name: str, more: Json) -> None:
    model, sweep, grid, inputs = patched
    shares = {"recovered": sweep.recovered, "recovered_by_prompt": sweep.recovered_by_prompt}
    baselines = sweep.clean[:, None, None], sweep.corrupt[:, None, None]
    rows = grid.rows(*baselines, sweep.recovered_by_prompt)
    header = ["prompt", *grid.place_names, value_name, "clean", "corrupt", "recovered"]
    reports.save(args, model, inputs | grid.figures | shares | more, header, rows, sweep)


def exact(argv: list[str]) -> None:
    about = "Copy each head, neuron or position from a clean run into a corrupt one, and measure."
    parser, group = _parser("ember patch", about)
    grids.add_long_run(group)
    args = parser.parse_args(argv)
    patched = _run(parser, args, patch_sweep)
    sweep = patched.sweep
    columns = {sweep.metric: sweep.values.mean(axis=0), "recovered": sweep.recovered}
    patched.grid.print_cells(reports.largest(patched.change, args.top), columns)
    _save(args, patched, "value", {})


def _print_estimates(patched: _Patched, top: int) -> None:
    """Every verified cell is shown, and "-" stands beside an estimate that was not run."""
    sweep, change = patched.sweep, patched.change
    columns = {"estimated change": change, "estimated recovered": sweep.recovered}
    if (found := sweep.verification) is None:
        patched.grid.print_cells(reports.largest(change, top), columns)
        note("an estimate can be far off, even in its sign: --verify K runs the K largest exactly")
        return
    verified: list[tuple[int, ...]] = [(sweep.layers.index(n), at) for n, at in found.cells]
    columns["exact change"] = np.full(change.shape, "-", object)
    for at, value in zip(verified, found.exact.tolist(), strict=True):
        columns["exact change"][at] = value
    cells = list(dict.fromkeys([*verified, *reports.largest(change, top)]))
    patched.grid.print_cells(cells[: max(top, len(verified))], columns)
    agreement = f"{found.same_sign:.0%} have the right sign"
    if not np.isnan(found.correlation):
        agreement += f", and the correlation is {found.correlation:.3f}"
    print(f"Of the {len(verified)} largest estimate(s), {agreement}")


def estimated(argv: list[str]) -> None:
    about = (
        "Estimate every cell of `ember patch` from one backward pass for each pair, and check the "
        "largest estimates by running them."
    )
    parser, group = _parser("ember attribution-patch", about)
    about = "for the gradients; relp is often nearer for MLPs and the stream (default: exact)"
    group.add_argument("--rule", type=str.lower, choices=RULES, default="exact", help=about)
    about = "also run the K largest effects exactly, and report the agreement"
    group.add_argument("--verify", type=at_least(0), default=0, metavar="K", help=about)
    args = parser.parse_args(argv)
    patched = _run(parser, args, attribution_patching, rule=args.rule, verify=args.verify)
    _print_estimates(patched, args.top)
    more: Json = {"change": patched.change}
    if found := patched.sweep.verification:
        more["verification"] = {
            "cells": found.cells,
            "estimated": found.estimated.tolist(),
            "exact": found.exact.tolist(),
            "same_sign": found.same_sign,
            "correlation": found.correlation,
        }
    _save(args, patched, "estimate", more)
