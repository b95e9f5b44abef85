"""What the research subcommands share: their model flags, and a result as table, file or plot."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ember
from ember.api.model import parts_of
from ember.cli import experiment_flags, model_flags, prompt_flags
from ember.cli.arguments import Parser, note, output_file
from ember.display import tables
from ember.display.options import check_figure_path
from ember.display.showing import Shown
from ember.formats.json_files import Json, write_json
from ember.formats.lora.adapter import describe_adapters
from ember.formats.output import check_apart, check_outputs
from ember.formats.prompt_fields import GivenPrompt
from ember.formats.recorded_paths import with_relative_paths
from ember.formats.sae.in_a_model import describe_saes
from ember.formats.tables import write_csv

Row = Sequence[object]


def add_flags(parser: Parser, *, plot: bool = True, experiment: bool = False) -> None:
    model_flags.add_model_group(parser)
    if experiment:
        experiment_flags.add_group(parser)
    add_outputs(parser.add_argument_group("output, beside the table on stdout"), plot=plot)
    parser.set_defaults(plot=None, experiments=[])


def add_outputs(
    group: argparse._ArgumentGroup, *, plot: bool = True, saved: str = "the result"
) -> None:
    add = group.add_argument
    add("--json", type=output_file(".json"), metavar="FILE", help="every figure")
    add("--csv", type=output_file(".csv"), metavar="FILE", help="one row for each figure")
    if plot:
        add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf; needs matplotlib")
    add_save_and_html(group, saved)


def add_save_and_html(flags: argparse._ActionsContainer, saved: str = "the result") -> None:
    about = "one page that needs no other file, where hovering shows exact values"
    flags.add_argument("--html", type=output_file(".html"), metavar="FILE", help=about)
    about = f"{saved} with all that it came from, for `ember replay` and research.load_result"
    flags.add_argument("--save", type=output_file(".json"), metavar="FILE", help=about)


def _outputs_of(args: argparse.Namespace) -> list[Path]:
    """`ember score --json` is a switch, and names no file."""
    given = (vars(args).get(name) for name in ("json", "csv", "plot", "html", "save"))
    return [path for path in given if isinstance(path, Path)]


def check_outputs_of(args: argparse.Namespace, inputs: Iterable[Path | str | None]) -> None:
    """Before the work: that every output can be written, and replaces no input."""
    check_outputs([*_outputs_of(args), vars(args).get("checkpoint")], inputs)
    if args.plot:
        check_figure_path(args.plot)


def load(parser: Parser, args: argparse.Namespace, *inputs: Path | str | None) -> ember.Model:
    """After checking that the flags agree, and that every output can be written."""
    prompt_flags.form_of(args)
    check_outputs_of(args, [*inputs, args.tokenizer, *experiment_flags.inputs(args)])
    model = model_flags.load_model(args)
    outputs = [*_outputs_of(args), vars(args).get("checkpoint")]
    check_apart(outputs, [])  # Loading has noted more inputs.
    return model


def load_for_prompt(
    parser: Parser, args: argparse.Namespace
) -> tuple[ember.Model, GivenPrompt, experiment_flags.Chosen]:
    prompt = prompt_flags.require_prompt(parser, args)
    model = load(parser, args, args.prompt_file, args.messages)
    return model, prompt, experiment_flags.experiment_of(args, model)


def print_table(header: Sequence[str], rows: Iterable[Row], right: Collection[int] = ()) -> None:
    """Columns of numbers keep to the right, and so do those that `right` lists."""
    values = list(rows)
    first = values[0] if values else header
    numeric = [i in right or not isinstance(cell, str) for i, cell in enumerate(first)]
    lines = [header] + [
        [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in values
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        print("  ".join(c.rjust(w) if number else c.ljust(w) for c, w, number in cells).rstrip())


def largest(cells: np.ndarray, count: int) -> list[tuple[int, ...]]:
    """The indices of the cells that are furthest from zero."""
    order = tables.largest(cells, count)
    return [tuple(map(int, np.unravel_index(flat, cells.shape))) for flat in order]


def save(
    args: argparse.Namespace,
    model: ember.Model,
    figures: Json,
    header: Sequence[str],
    rows: Iterable[Row],
    result: Any,
    title: str | None = None,
) -> None:
    """Write each output that was asked for. `figures` are for --json, and `rows` for --csv."""
    if args.json:
        about = parts_of(model).identity.location
        about |= describe_adapters(model.adapters) | describe_saes(model.saes)
        precision = model.precision
        if "long_rope" in model.arithmetic:
            about["long_rope"] = True
        lists = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in figures.items()}
        report = {"schema_version": 1, "model": about, "precision": precision} | lists
        write_json(args.json, with_relative_paths(report, args.json.parent))
    if args.csv:
        write_csv(args.csv, header, rows)
    if args.save:
        result.save(args.save)
    draw(args, result, title)


def draw(args: argparse.Namespace, result: Shown, title: str | None = None) -> None:
    """The last outputs, so that a page can name the saved file. Then all that were written."""
    if args.plot:
        result.plot(args.plot, title=title)
    if args.html:
        result.to_html(args.html, title=title)
    for path in _outputs_of(args):
        note(f"wrote {path}")
