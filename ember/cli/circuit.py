"""`ember circuit`."""

import textwrap

from ember.cli import cases, grids, reports
from ember.cli.arguments import Parser, at_least, checked
from ember.formats.json_files import Json
from ember.research import Circuit, find_circuit
from ember.research.circuits.circuit import DEFAULT_EDGES, DEFAULT_STEPS, METHODS
from ember.research.circuits.graph import Graph
from ember.research.sweeping.gaps import cancellation

_FIELDS = ("clean", "corrupt")
_MULTIPLES = (0.25, 0.5, 2, 5)  # Of the circuit's size: the other sizes that are run by default.


def _sizes(text: str) -> list[int]:
    items = text.split(",")
    if not all(item.strip().isdecimal() and not item.strip().startswith("00") for item in items):
        raise ValueError(f"expected numbers of edges such as 50,200,1000, not {text!r}")
    return list(map(int, items))


def _parser() -> Parser:
    about = (
        "Score every edge between the input, the heads, the MLPs and the logits by gradients. Keep "
        "the largest as a circuit, and run it with every other edge corrupted."
    )
    parser = Parser("ember circuit", about)
    cases.add_flags(parser, _FIELDS, kl=True)
    add = parser.add_argument_group("the circuit").add_argument
    add("--method", type=str.lower, choices=METHODS, default=METHODS[0], help="default: the first")
    add("--steps", type=at_least(1), metavar="N", help=f"gradients for eap-ig ({DEFAULT_STEPS})")
    about = f"how many of the largest edges make the circuit ({DEFAULT_EDGES})"
    add("--edges", type=at_least(1), metavar="N", help=about)
    about = "other sizes to run, such as 50,1000 (default: four, around --edges)"
    add("--sizes", type=checked(_sizes), metavar="LIST", help=about)
    add("--top", type=at_least(1), default=10, metavar="N", help="edges shown (10)")
    reports.add_flags(parser)
    return parser


def _run_sizes(circuit: Circuit, others: list[int] | None) -> list[Json]:
    """Pairs whose gaps cancel have no faithfulness at any size."""
    if cancellation(circuit.metric, circuit.clean, circuit.corrupt):
        return []
    if others is None:
        others = [min(int(circuit.n_edges * each), len(circuit.scores)) for each in _MULTIPLES]
    sizes, runs = sorted({circuit.n_edges, *others}), []
    for size, share in zip(sizes, circuit.faithfulness(sizes, progress=True), strict=True):
        own = circuit.resized(size)
        counts = {"n_edges": size, "connected": len(own.edges), "nodes": len(own.nodes)}
        runs.append(counts | {"faithfulness": share})
    return runs


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    records = cases.records(parser, args, _FIELDS)
    model = reports.load(parser, args, args.input)
    (clean, corrupt), metric, answers = cases.tokenized(model, args, records, _FIELDS)
    for record, good_ids, bad_ids in zip(records, clean, corrupt, strict=True):
        if good_ids == bad_ids:
            raise record.error("the clean and corrupt prompts have the same tokens")
    for size in args.sizes or ():  # Before the work, and not after it.
        Graph.of(model).checked_size(size)
    options = {"method": args.method, "steps": args.steps, "n_edges": args.edges}
    circuit = find_circuit(model, clean, corrupt, metric=metric, progress=True, **options)
    runs, scores, edges = _run_sizes(circuit, args.sizes), circuit.scores, circuit.edges

    good, bad = circuit.clean.mean(), circuit.corrupt.mean()
    print(f"Mean {circuit.metric} of {len(clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    summary = f"{len(edges):,} of {len(scores):,} edges"
    if runs:
        print()
        header = ["largest edges", "connected", "nodes", "faithfulness"]
        reports.print_table(header, [list(run.values()) for run in runs])
        [share] = (run["faithfulness"] for run in runs if run["n_edges"] == circuit.n_edges)
        summary += f", with a faithfulness of {share:.2f}"
    print(f"\nThe circuit has {summary}.")
    if edges:
        print(textwrap.fill(f"Its nodes: {' '.join(circuit.nodes)}", 80), end="\n\n")
        reports.print_table(["edge", "score"], [[edge, scores[edge]] for edge in edges[: args.top]])

    figures: Json = {"clean_tokens": clean, "corrupt_tokens": corrupt} | answers
    figures |= {"clean": circuit.clean, "corrupt": circuit.corrupt, "sizes": runs}
    figures |= circuit.to_graph() if args.json else {}
    kept = set(edges)
    rows = ([edge, *edge.split("->"), score, int(edge in kept)] for edge, score in scores.items())
    header = ["edge", "sender", "receiver", "score", "in_circuit"]
    title = f"{args.method.upper()} circuit: {summary}"
    reports.save(args, model, figures, header, rows, circuit, title)
    grids.require_mean_gap(circuit)
