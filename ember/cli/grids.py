"""What the sweep subcommands share: flags that choose cells, and a grid of cells as a report."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ember
from ember.cli import experiment_flags, reports
from ember.cli.arguments import Parser, add_scheduler, at_least, checked, index_list, note
from ember.experiments import Job
from ember.formats.json_files import Json
from ember.research import AblationSweep, Circuit, PatchSweep
from ember.research.sweeping.cells import BY_HEAD, BY_POSITION, STAGES, column_name
from ember.research.sweeping.gaps import cancellation


def add_over(group: argparse._ArgumentGroup) -> None:
    about = (
        f"by head: {', '.join(BY_HEAD)}; by position: {', '.join(BY_POSITION)}; neurons; "
        "experts; or the features of --sae (default: heads)"
    )
    group.add_argument(
        "--over", type=str.lower, choices=STAGES, default="heads", metavar="WHAT", help=about
    )


def add_cells(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    about = "such as 0,4-7, or -1 for the last (default: all)"
    add("--layers", type=checked(index_list), metavar="LIST", help=about)
    about = "those to change, such as 3,5-8, or -1 for each prompt's last (default: all)"
    add("--positions", type=checked(index_list), metavar="LIST", help=about)
    add("--top", type=at_least(1), default=10, metavar="N", help="rows shown (10)")


def add_long_run(group: argparse._ArgumentGroup) -> None:
    about = "keep finished work here, so that the same command goes on after a kill"
    group.add_argument("--checkpoint", type=Path, metavar="FILE", help=about)
    add_scheduler(group)


def add_last_groups(parser: Parser) -> None:
    experiment_flags.add_group(parser, "experiments behind every run")
    reports.add_flags(parser)


def options_of(args: argparse.Namespace, model: ember.Model) -> dict[str, Any]:
    """A sweep's arguments, from whichever of this file's flags the command has."""
    names = "over", "layers", "positions", "checkpoint", "scheduler"
    options = {name: vars(args)[name] for name in names if name in args}
    return options | {"experiment": experiment_flags.experiment_of(args, model), "progress": True}


def require_mean_gap(result: PatchSweep | Circuit) -> None:
    """A command calls this last, so that it has printed and written what needs no mean gap."""
    if why := cancellation(result.metric, result.clean, result.corrupt):
        raise ember.EmberError(why)


class Grid:
    """Names a sweep's cells by their true layers and positions, which need not start at 0."""

    def __init__(
        self,
        model: ember.Model,
        sweep: PatchSweep | AblationSweep,
        prompts: list[list[int]],
        options: dict[str, Any],
    ) -> None:
        self._sweep, self._by_position = sweep, sweep.over in BY_POSITION
        self._labels = list(map(model.tokenizer.labels, prompts))
        self._experiment = Job(model, options["experiment"]).describe()
        #: For each prompt, counted from 0. None if a head or neuron is changed everywhere.
        self._positions: list[list[int]] | None = sweep.origin.settings["positions"]
        column = [column_name(sweep.over)]
        self.place_names = ["layer", *(["position", "token"] if self._by_position else column)]

    @property
    def figures(self) -> Json:
        own = {"positions_by_prompt": self._positions, "experiment": self._experiment}
        return vars(self._sweep) | own

    def _place(self, prompt: int, row: int, column: int) -> list[object]:
        if not (self._by_position and self._positions):
            return [self._sweep.layers[row], column]
        position = self._positions[prompt][column]
        return [self._sweep.layers[row], position, self._labels[prompt][position]]

    def print_cells(self, cells: list[tuple[int, ...]], columns: dict[str, np.ndarray]) -> None:
        """A line for each of `cells`, with its entry of each of `columns`: [layers, columns]."""
        if self._by_position and len(set(map(tuple, self._positions or ()))) > 1:
            note("positions differ from prompt to prompt, and the table has the first prompt's")
        rows = []
        for at in cells:
            layer, column, *token = self._place(0, *at)
            rows.append([layer, column, *map(repr, token), *(c[at] for c in columns.values())])
        reports.print_table([*self.place_names, *columns], rows)

    def rows(self, *columns: np.ndarray) -> Iterator[reports.Row]:
        values = self._sweep.values
        full = [np.broadcast_to(column, values.shape) for column in (values, *columns)]
        for at in np.ndindex(values.shape):
            yield [at[0], *self._place(*at), *(float(column[at]) for column in full)]
