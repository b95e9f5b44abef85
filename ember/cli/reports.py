"""What the research commands share: they load a model, then print a result and write its files."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ember
from ember.cli.arguments import Parser, at_least, note, output_file
from ember.cli.flags import experiments, models, prompts
from ember.cli.json_report import describe_run, figures_of, write_report
from ember.display.options import check_figure_path
from ember.display.showing import top_of, views_of
from ember.display.tables import Table
from ember.display.terminal import heading, table_text
from ember.formats.json_files import Json
from ember.formats.output import check_apart, check_outputs
from ember.formats.tables import write_csv

_OUTPUTS = ("json", "csv", "plot", "html", "save", "export", "viewer")


def add_flags(
    parser: Parser,
    *,
    top: int | None = 10,
    listed: str = "rows of the table",
    plot: bool = True,
    edges: bool = False,
) -> argparse._ArgumentGroup:
    """Adds the flags of the model and the outputs, and returns the outputs' group.

    `top` is the default of --top, if it has one. `edges` is for a circuit or a graph.
    """
    models.add_model_group(parser)
    group = parser.add_argument_group("output, beside the table on stdout")
    if top:
        about = f"{listed} (default: {top})"
        group.add_argument("--top", type=at_least(1), default=top, metavar="N", help=about)
    add_outputs(group, plot=plot)
    if edges:
        about = "how many of the largest edges --plot and --html draw (default: 100)"
        group.add_argument("--draw-edges", type=at_least(1), metavar="N", help=about)
    return group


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


def _files(args: argparse.Namespace, *names: str) -> list[Path]:
    """The files that these flags name. A command may lack a flag, or have it as a switch."""
    return [path for name in names if isinstance(path := vars(args).get(name), Path)]


def check_outputs_of(args: argparse.Namespace, *inputs: str) -> list[Path]:
    """Returns the outputs, once it is sure that each can be written and replaces no input.

    The inputs are `inputs`, and the files that the other flags name.
    """
    written = (*_OUTPUTS, "checkpoint")
    read = [vars(args).get(name) for name in ("tokenizer", "prompt_file", "messages")]
    read += [*inputs, *experiments.inputs(args), *_files(args, *vars(args).keys() - written)]
    check_outputs(outputs := _files(args, *written), read)
    for path in _files(args, "plot"):
        check_figure_path(path)
    return outputs


def load(args: argparse.Namespace) -> ember.Model:
    """Loads the model, after checking that the flags agree and that the outputs can be written."""
    prompts.form_of(args)
    outputs = check_outputs_of(args)
    model = models.load_model(args)
    check_apart(outputs, [])  # Loading has noted more inputs.
    return model


def headline(result: Any) -> str:
    """The title and the note of the result's figure."""
    return heading(views_of(result)[0])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table_text(Table.of_rows(header, rows)))


def finish(
    args: argparse.Namespace, model: ember.Model, result: Any, more: Callable[[], Json] = dict
) -> None:
    """Prints the result's headline, any `top` and its other tables, and then writes its files.

    `more` gives what the --json file has beside `figures_of(result)`.
    """
    figure, *views = views_of(result)
    tables = {tuple(view.columns): view for view in views if isinstance(view, Table)}
    shown = []
    if "top" in args:
        # A page has a table of the largest values too. `top` takes its place, and keeps its title.
        top = top_of(result, args.top)
        shown.append(top.titled(heading(tables.pop(tuple(top.columns), Table({}, "The largest")))))
    print(heading(figure))
    for table in (*shown, *tables.values()):
        print(f"\n{heading(table)}\n{table_text(table)}")
    write(args, model, result, lambda: figures_of(result) | more())


def write(
    args: argparse.Namespace,
    model: ember.Model,
    result: Any,
    figures: Callable[[], Json] = dict,
    table: Table | None = None,
    title: str | None = None,
) -> None:
    """Reports what the experiments did, and writes each file that was asked for.

    `figures` is called only for --json. A `table` is written for --csv in place of the result's.
    """
    if experiment := vars(args).get("experiment"):
        is_one_pass = "checkpoint" not in args
        (experiments.report if is_one_pass else experiments.report_edits)(experiment)
    for path in _files(args, "json"):
        answers = vars(args).get("answers", {})
        write_report(path, describe_run(model, experiment), answers | figures())
    write_result(args, result, table, title)


def write_result(
    args: argparse.Namespace, result: Any, table: Table | None = None, title: str | None = None
) -> None:
    """Writes every file but the --json one, which alone needs a model."""
    for path in _files(args, "csv"):
        if table is None:
            result.to_csv(path)
        else:
            write_csv(path, list(table.columns), table.rows())
    if args.save:
        result.save(args.save)
    draw(args, result, title)


def draw(args: argparse.Namespace, result: Any, title: str | None = None) -> None:
    """Writes --plot and --html, and names every output. It follows --save, which a page names."""
    edges = vars(args).get("draw_edges")
    for path in _files(args, "plot"):
        result.plot(path, title=title, edges=edges)
    if args.html:
        result.to_html(args.html, title=title, edges=edges)
    for path in _files(args, *_OUTPUTS):
        note(f"wrote {path}")
