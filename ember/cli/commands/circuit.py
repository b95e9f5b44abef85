"""Score every edge, and run and draw the circuit.

The edges between the input, the heads, the MLPs and the logits are scored by gradients. The largest
are kept as a circuit, which is run with every other edge corrupted.
"""

import argparse
import textwrap

import ember
from ember.cli import reports
from ember.cli.arguments import at_least, checked
from ember.cli.flags import cases
from ember.cli.flags.jobs import JobParser
from ember.cli.json_report import figures_of
from ember.formats.json_files import Json
from ember.research import Circuit, find_circuit
from ember.research.circuits.graph import Graph

_MULTIPLES = (0.25, 0.5, 2, 5)  # By default, the circuit is also run at these times its size.


def _sizes(text: str) -> list[int]:
    items = text.split(",")
    if not all(item.strip().isdecimal() and not item.strip().startswith("00") for item in items):
        raise ValueError(f"expected numbers of edges such as 50,200,1000, not {text!r}")
    return list(map(int, items))


def _run_sizes(circuit: Circuit, args: argparse.Namespace) -> list[Json]:
    if (others := args.sizes) is None:
        others = [min(int(circuit.n_edges * each), len(circuit.scores)) for each in _MULTIPLES]
    sizes, runs = sorted({circuit.n_edges, *others}), []
    shares = circuit.faithfulness(sizes, progress=True, scheduler=args.scheduler)
    for size, share in zip(sizes, shares, strict=True):
        own = circuit.resized(size)
        counts = {"n_edges": size, "connected": len(own.edges), "nodes": len(own.nodes)}
        runs.append(counts | {"faithfulness": share})
    return runs


def _report(args: argparse.Namespace, model: ember.Model, found: Circuit, runs: list[Json]) -> None:
    good, bad, edges = found.clean.mean(), found.corrupt.mean(), found.edges
    print(f"Mean {found.metric} of {len(found.clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    summary = f"{len(edges):,} of {len(found.scores):,} edges"
    if runs:
        print()
        rows = ([*counts, f"{share:12.3f}"] for *counts, share in map(dict.values, runs))
        reports.print_table(["largest edges", "connected", "nodes", "faithfulness"], rows)
        [share] = (run["faithfulness"] for run in runs if run["n_edges"] == found.n_edges)
        summary += f", with a faithfulness of {share:.2f}"
    print(f"\nThe circuit has {summary}.")
    if edges:
        print(textwrap.fill(f"Its nodes: {' '.join(found.nodes)}", 80), end="\n\n")
        reports.print_table(["edge", "score"], ([e, found.scores[e]] for e in edges[: args.top]))

    def figures() -> Json:
        return figures_of(found) | {"sizes": runs} | found.to_graph()

    reports.write(args, model, found, figures, title=f"{found.method.upper()} circuit: {summary}")


def main(argv: list[str]) -> None:
    parser = JobParser("ember circuit", __doc__, find_circuit)
    cases.add_flags(parser, "clean", "corrupt")
    count = {"type": at_least(1), "metavar": "N"}
    parser.add("--method", "how edges are scored")
    parser.add("--steps", "gradients for eap-ig (default: 5)", **count)
    parser.add("--edges", "how many of the largest make it (default: 200)", dest="n_edges", **count)
    about = "other sizes to run, such as 50,1000 (default: four, around --edges)"
    parser.group.add_argument("--sizes", type=checked(_sizes), metavar="LIST", help=about)
    reports.add_flags(parser, listed="edges shown")
    args = parser.parse_args(argv)
    rows = cases.given_rows(parser, args)
    model, (clean, corrupt), metric = cases.load(parser, args, rows)
    for row, good, bad in zip(rows, clean, corrupt, strict=True):
        if good == bad:
            raise row.error("the clean and corrupt prompts have the same tokens")
    for size in args.sizes or ():  # A bad size is refused before the edges are scored.
        Graph.of(model).checked_size(size)
    circuit = find_circuit(model, clean, corrupt, metric=metric, **parser.options(args, model))
    try:
        runs = _run_sizes(circuit, args)
    except ember.EmberError:  # Pairs whose gaps cancel have scores, but no faithfulness.
        _report(args, model, circuit, [])
        raise
    _report(args, model, circuit, runs)
