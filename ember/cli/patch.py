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
from ember.research.jobs.attribution_patching import DEFAULT_VERIFIED, RULES
from ember.research.jobs.patch_sweep import DIRECTIONS, shown_share
from ember.research.sweeping.gaps import cancellation

_FIELDS = ("clean", "corrupt")


class _Patched(NamedTuple):
    model: ember.Model
    sweep: PatchSweep
    grid: grids.Grid
    #: The prompts' tokens, and the answers'.
    inputs: Json
    #: The shares of the mean gap, [layers, columns], unless the pairs' gaps cancel.
    recovered: np.ndarray | None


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
    if (sweep.clean == sweep.corrupt).all():
        note("the two baselines are equal, so there is nothing to recover")
    recovered = None if cancellation(sweep.metric, sweep.clean, sweep.corrupt) else sweep.recovered
    inputs = {"clean_tokens": clean, "corrupt_tokens": corrupt} | answers
    return _Patched(model, sweep, grids.Grid(model, sweep, clean, options), inputs, recovered)


def _save(args: argparse.Namespace, patched: _Patched, value_name: str, more: Json) -> None:
    model, sweep, grid, inputs, recovered = patched
    shares = {
        "change": sweep.change,
        "recovered": recovered,
        "recovered_by_prompt": sweep.recovered_by_prompt,
    }
    baselines = sweep.clean[:, None, None], sweep.corrupt[:, None, None]
    name, by_prompt = shown_share(sweep.direction, sweep.recovered_by_prompt)
    rows = grid.rows(*baselines, by_prompt)
    header = ["prompt", *grid.place_names, value_name, "clean", "corrupt", name]
    reports.save(args, model, inputs | grid.figures | shares | more, header, rows, sweep)
    grids.require_mean_gap(sweep)


def exact(argv: list[str]) -> None:
    about = "Copy each head, neuron or position from a clean run into a corrupt one, and measure."
    parser, group = _parser("ember patch", about)
    grids.add_long_run(group)
    args = parser.parse_args(argv)
    patched = _run(parser, args, patch_sweep)
    sweep = patched.sweep
    name, cells = "change", sweep.change
    if patched.recovered is not None:
        name, cells = shown_share(sweep.direction, patched.recovered)
    columns = {sweep.metric: sweep.values.mean(axis=0), name: cells}
    patched.grid.print_cells(reports.largest(sweep.change, args.top), columns)
    _save(args, patched, "value", {})


def _print_estimates(patched: _Patched, top: int) -> None:
    """The verified cells come first, and "-" stands beside an estimate that was not run."""
    sweep, change = patched.sweep, patched.sweep.change
    columns = {"estimated change": change}
    if patched.recovered is not None:
        name, shares = shown_share(sweep.direction, patched.recovered)
        columns[f"estimated {name}"] = shares
    if (found := sweep.verification) is None:
        patched.grid.print_cells(reports.largest(change, top), columns)
        return
    verified: list[tuple[int, ...]] = [(sweep.layers.index(n), at) for n, at in found.cells]
    columns["exact change"] = np.full(change.shape, "-", object)
    for at, value in zip(verified, found.exact.tolist(), strict=True):
        columns["exact change"][at] = value
    cells = list(dict.fromkeys([*verified, *reports.largest(change, top)]))
    patched.grid.print_cells(cells[:top], columns)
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
    about = "for the gradients (default: exact for neurons, experts and features, and else relp)"
    group.add_argument("--rule", type=str.lower, choices=RULES, help=about)
    about = f"run the K largest effects exactly, and report the agreement ({DEFAULT_VERIFIED})"
    group.add_argument("--verify", type=at_least(0), metavar="K", help=about)
    args = parser.parse_args(argv)
    verify = DEFAULT_VERIFIED if args.verify is None else args.verify
    patched = _run(parser, args, attribution_patching, rule=args.rule, verify=verify)
    _print_estimates(patched, max(args.top, args.verify or 0))
    more: Json = {}
    if found := patched.sweep.verification:
        more["verification"] = {
            "cells": found.cells,
            "estimated": found.estimated.tolist(),
            "exact": found.exact.tolist(),
            "same_sign": found.same_sign,
            "correlation": found.correlation,
        }
    _save(args, patched, "estimate", more)
