"""Flags that are arguments of a research job. Its signature gives their choices and defaults."""

import argparse
from collections.abc import Callable
from functools import cached_property
from inspect import get_annotations, signature
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import ember
from ember.cli.arguments import Parser, checked, index_list, position_list
from ember.cli.flags import experiments

Function = Callable[..., Any]


def default_of(job: Function, name: str) -> Any:
    return signature(job).parameters[name].default


def choices_of(job: Function, name: str) -> list[str]:
    """The words of any `Literal` in the annotation of the job's argument."""
    annotation = get_annotations(job, eval_str=True)[name]
    parts = annotation, *get_args(annotation)
    return [word for part in parts if get_origin(part) is Literal for word in get_args(part)]


def add_scheduler(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--scheduler", metavar="ADDRESS", help="share the work on a Dask cluster")


class JobParser(Parser):
    """The parser of a command that calls one job. `options` gives the flags as the job's keywords.

    A job that takes an `experiment` gets the flags that make one. A long job shows its progress,
    and gets --checkpoint and --scheduler.
    """

    def __init__(self, prog: str, about: str | None, job: Function, is_long: bool = True) -> None:
        super().__init__(prog, about)
        self.job, self._is_long, self._names = job, is_long, list[str]()

    @cached_property
    def group(self) -> argparse._ArgumentGroup:
        return self.add_argument_group("the job")

    def parse_args(self, argv: list[str]) -> argparse.Namespace:  # type: ignore[override]
        if "experiment" in signature(self.job).parameters:
            experiments.add_group(self)
        if self._is_long:
            group = self.add_argument_group("long runs")
            about = "keep finished work here, so that the same command goes on after a kill"
            group.add_argument("--checkpoint", type=Path, metavar="FILE", help=about)
            add_scheduler(group)
            self._names += ["checkpoint", "scheduler"]
        return super().parse_args(argv)

    def add(self, flag: str, about: str, **settings: Any) -> None:
        """`--a-b` is the job's argument `a_b`, unless `settings`, argparse's own, has a `dest`."""
        name = settings.setdefault("dest", flag.removeprefix("--").replace("-", "_"))
        if not settings.keys() & {"type", "action"} and (choices := choices_of(self.job, name)):
            settings = {"choices": choices, "metavar": "NAME"} | settings
            about += f". One of {', '.join(settings['choices'])}"
        if "action" not in settings and not settings.get("required"):
            default = settings.setdefault("default", default_of(self.job, name))
            about += "" if default is None else f" (default: {default})"
        self.group.add_argument(flag, help=about, **settings)
        self._names.append(name)

    def add_cells(self) -> None:
        """Adds the flags that choose a part of a sweep."""
        listed = {"type": checked(index_list), "metavar": "LIST"}
        self.add("--layers", "such as 0,4-7, or -1 for the last (default: all)", **listed)
        about = "those to change: 3,5-8, -1 for each prompt's last, 3: or user (default: all)"
        self.add("--positions", about, type=checked(position_list), metavar="LIST")

    def options(self, args: argparse.Namespace, model: ember.Model | None) -> dict[str, Any]:
        """The job's keywords. The experiment is also kept as `args.experiment`, to be reported."""
        options = {name: value for name in self._names if (value := vars(args)[name]) is not None}
        if model and "experiments" in args:
            options["experiment"] = args.experiment = experiments.experiment_of(args, model)
        return options | ({"progress": True} if self._is_long else {})
