"""What the research subcommands share: their model flags, and a result as table, file or plot."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

import ember
from ember.api.model import parts_of
from ember.cli import experiment_flags, model_flags, prompt_flags, sae_flags
from ember.cli.arguments import Parser, note
from ember.cli.lora_flags import adapter_files
from ember.display.options import check_figure_path
from ember.formats.json_files import Json, write_json
from ember.formats.lora.adapter import describe_adapters
from ember.formats.output import check_apart, check_outputs
from ember.formats.prompt_fields import GivenPrompt
from ember.formats.sae.in_a_model import describe_saes
from ember.formats.tables import write_csv

Row = Sequence[object]


def add_flags(parser: Parser, *, plot: bool = True, experiment: bool = False) -> None:
    model_flags.add_model_group(parser)
    if experiment:
        experiment_flags.add_group(parser)
    add = parser.add_argument_group("output, beside the table on stdout").add_argument
    add("--json", type=Path, metavar="FILE", help="every figure")
    add("--csv", type=Path, metavar="FILE", help="one row for each figure")
    if plot:
        add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf; needs matplotlib")
    parser.set_defaults(plot=None, experiments=[])


def load(parser: Parser, args: argparse.Namespace, *inputs: Path | str | None) -> ember.Model:
    """After checking that the flags agree, and that every output can be written."""
    prompt_flags.form_of(args)
    outputs = [args.json, args.csv, args.plot, vars(args).get("checkpoint")]
    check_outputs(outputs, [*inputs, args.tokenizer, *experiment_flags.inputs(args)])
    if args.plot:
        check_figure_path(args.plot)
    model = model_flags.load_model(args)
    check_apart(outputs, [*sae_flags.files_of(model), *adapter_files(model)])
    return model


def load_for_prompt(
    parser: Parser, args: argparse.Namespace
) -> tuple[ember.Model, GivenPrompt, experiment_flags.Chosen]:
    prompt = prompt_flags.require_prompt(parser, args)
    model = load(parser, args, args.prompt_file, args.messages)
    return model, prompt, experiment_flags.experiment_of(args, model)


def print_table(header: Sequence[str], rows: Iterable[Row]) -> None:
    """Columns of numbers keep to the right."""
    values = list(rows)
    numeric = [not isinstance(cell, str) for cell in (values[0] if values else header)]
    lines = [header] + [
        [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in values
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        print("  ".join(c.rjust(w) if right else c.ljust(w) for c, w, right in cells).rstrip())


def largest(cells: np.ndarray, count: int) -> list[tuple[int, ...]]:
    """The indices of the cells that are furthest from zero."""
    order = np.argsort(-np.abs(cells), axis=None, kind="stable")[:count]
    return [tuple(map(int, np.unravel_index(flat, cells.shape))) for flat in order]


def save(
    args: argparse.Namespace,
    model: ember.Model,
    figures: Json,
    header: Sequence[str],
    rows: Iterable[Row],
    plot: Callable[[Path], object] | None = None,
) -> None:
    if args.json:
        about = parts_of(model).identity.location | {"path": str(model.path)}
        about |= describe_adapters(model.adapters) | describe_saes(model.saes)
        precision = model.precision
        if "long_rope" in model.arithmetic:
            about["long_rope"] = True
        lists = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in figures.items()}
        write_json(args.json, {"schema_version": 1, "model": about, "precision": precision} | lists)
    if args.csv:
        write_csv(args.csv, header, rows)
    if args.plot and plot:
        plot(args.plot)
    for path in filter(None, (args.json, args.csv, args.plot)):
        note(f"wrote {path}")
