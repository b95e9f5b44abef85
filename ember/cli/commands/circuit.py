"""Score every edge, and run and draw the circuit.

The edges between the input, the heads, the MLPs and the logits are scored by gradients. The largest
are kept as a circuit, which is run with every other edge corrupted. With 16 pairs or more, some are
held out, and the circuit is run on those, beside random circuits.
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np

import ember
from ember.cli import reports
from ember.cli.arguments import at_least, checked, note
from ember.cli.flags import cases
from ember.cli.flags.holding_out import add_held_out, held_out
from ember.cli.flags.jobs import JobParser, default_of
from ember.cli.json_report import fields_of, figures_of
from ember.display.options import check_figure_path
from ember.formats.json_files import Json
from ember.formats.output import check_outputs
from ember.research import Circuit, Validation, find_circuit
from ember.research.circuits.graph import Graph
from ember.research.circuits.pairs import families
from ember.research.circuits.validation import sizes_of
from ember.research.runner.checkpoint import digest

_CURVE_WRITERS = {".json": "save", ".html": "to_html", ".csv": "to_csv"}


def _sizes(text: str) -> list[int]:
    items = text.split(",")
    if not all(item.strip().isdecimal() and not item.strip().startswith("00") for item in items):
        raise ValueError(f"expected numbers of edges such as 50,200,1000, not {text!r}")
    return list(map(int, items))


def _runs(circuit: Circuit, sizes: list[int], **columns: object) -> list[Json]:
    """A row for each size, with its numbers of edges and nodes and its entry of each column."""
    runs = []
    for at, own in enumerate(map(circuit.resized, sizes)):
        counts = {"n_edges": own.n_edges, "connected": len(own.edges), "nodes": len(own.nodes)}
        runs.append(counts | {name: float(np.asarray(x)[at]) for name, x in columns.items()})
    return runs


def _validated(
    args: argparse.Namespace, circuit: Circuit, checked: Validation, held: list[int]
) -> tuple[list[Json], Json]:
    """Writes the curve's files. Returns the runs, and what else the --json file gains."""
    # A page names the file that was saved.
    for path in sorted(args.curve, key=lambda path: path.suffix.lower() != ".json"):
        getattr(checked, _CURVE_WRITERS.get(path.suffix.lower(), "plot"))(path)
        note(f"wrote {path}")
    columns = {"faithfulness": checked.faithfulness}
    if len(checked.clean) > 1:
        columns |= checked.interval()._asdict()
    if checked.random.size:
        columns |= {"best_random": checked.random.max(axis=1), "p_value": checked.p_value}
    figures = {"pairs": held, **fields_of(checked), "random": checked.random}
    return _runs(circuit, checked.sizes, **columns), {"held_out": figures}


def _report(
    args: argparse.Namespace, model: ember.Model, found: Circuit, runs: list[Json], more: Json
) -> None:
    good, bad, edges = found.clean.mean(), found.corrupt.mean(), found.edges
    print(f"Mean {found.metric} of {len(found.clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    summary = f"{len(edges):,} of {len(found.scores):,} edges"
    if runs:
        held = f"{len(more['held_out']['pairs'])} held-out pair(s)" if more else "the same pair(s)"
        print(f"\nOn {held}:")
        header = ["largest edges", *(name.replace("_", " ") for name in list(runs[0])[1:])]
        rows = map(list, map(dict.values, runs))
        reports.print_table(header, (x[:3] + [f"{y:7.3f}" for y in x[3:]] for x in rows))
        [share] = (run["faithfulness"] for run in runs if run["n_edges"] == found.n_edges)
        summary += f", with a {'held-out ' if more else ''}faithfulness of {share:.2f}"
    print(f"\nThe circuit has {summary}.")
    if edges:
        print(textwrap.fill(f"Its nodes: {' '.join(found.nodes)}", 80), end="\n\n")
        reports.print_table(["edge", "score"], ([e, found.scores[e]] for e in edges[: args.top]))

    def figures() -> Json:
        return figures_of(found) | {"sizes": runs} | more | found.to_graph()

    reports.write(args, model, found, figures, title=f"{found.method.upper()} circuit: {summary}")


def _parser() -> JobParser:
    parser = JobParser("ember circuit", __doc__, find_circuit)
    cases.add_flags(parser, "clean", "corrupt")
    count = {"type": at_least(1), "metavar": "N"}
    parser.add("--method", "how edges are scored")
    parser.add("--steps", "gradients for eap-ig (default: 5)", **count)
    parser.add("--edges", "how many of the largest make it (default: 200)", dest="n_edges", **count)
    add = parser.group.add_argument
    about = "other sizes to run, such as 50,1000 (default: four, around --edges)"
    add("--sizes", type=checked(_sizes), metavar="LIST", help=about)
    add_held_out(parser.group, "pairs that only test the circuit")
    random = default_of(Circuit.validate, "random")
    about = f"random circuits to run at each size on those (default: {random})"
    add("--random", default=random, help=about, type=at_least(0), metavar="N")
    about = "of the held-out pairs and the random circuits (default: 0)"
    add("--seed", default=0, help=about, type=at_least(0), metavar="N")
    about = "the held-out curve, as a figure, .html, .csv, or .json to replay; repeat it for more"
    add("--curve", type=Path, action="append", default=[], metavar="FILE", help=about)
    reports.add_flags(parser, listed="edges shown", edges=True)
    return parser


def _check_curves(args: argparse.Namespace) -> None:
    check_outputs([*reports.check_outputs_of(args), *args.curve], [args.input, args.model])
    for path in args.curve:
        if path.suffix.lower() not in _CURVE_WRITERS:
            check_figure_path(path)


def _checkpoint_of_runs(
    args: argparse.Namespace, circuit: Circuit, sizes: list[int], held_out_pairs: object
) -> Path:
    """Running circuits is a second job. Its file is named by its settings, so those may change."""
    scores = [circuit.scores[edge] for edge in circuit.edges]
    settings = digest([scores, sizes, args.random, args.seed, held_out_pairs])
    return Path(args.checkpoint.with_stem(f"{args.checkpoint.stem}.runs-{settings[:8]}"))


def main(argv: list[str]) -> None:
    args = (parser := _parser()).parse_args(argv)
    rows = cases.given_rows(parser, args)
    model, (clean, corrupt), _ = cases.load(parser, args, rows)
    _check_curves(args)
    for row, good, bad in zip(rows, clean, corrupt, strict=True):
        if good == bad:
            raise row.error("the clean and corrupt prompts have the same tokens")
    # A bad size is refused before the edges are scored.
    graph = Graph.of(model, args.metric_site)
    others = args.sizes and sizes_of(graph, 0, args.sizes)
    held = held_out(args, families(clean, corrupt), "pair(s) would leave none to score the edges")
    if args.curve and not held:
        parser.error("--curve needs held-out pairs: give 16 pairs or more, or --held-out")

    def pairs(numbers: list[int]) -> Json:
        sides = {"clean": [clean[n] for n in numbers], "corrupt": [corrupt[n] for n in numbers]}
        return sides | {"metric": cases.metric_of(args, numbers)}

    kept = sorted({*range(len(rows))} - {*held})
    scoring, testing = pairs(kept), pairs(held) if held else {}
    tested = [testing.get("clean"), testing.get("corrupt"), cases.answers_of(args, held)]
    args.answers = cases.answers_of(args, kept)
    circuit = find_circuit(model, **scoring, **parser.options(args, model))
    sizes = sorted({circuit.n_edges, *(others or sizes_of(graph, circuit.n_edges, None))})
    options: Json = {"progress": True, "scheduler": args.scheduler}
    if args.checkpoint:
        options["checkpoint"] = _checkpoint_of_runs(args, circuit, sizes, tested)
    try:
        if held:
            options |= {"sizes": sizes, "random": args.random, "seed": args.seed}
            runs, more = _validated(args, circuit, circuit.validate(**testing, **options), held)
        else:
            shares = circuit.faithfulness(sizes, **options)
            runs, more = _runs(circuit, sizes, faithfulness=shares), {}
    except ember.EmberError:  # Pairs whose gaps cancel have scores, but no faithfulness.
        _report(args, model, circuit, [], {})
        raise
    _report(args, model, circuit, runs, more)
