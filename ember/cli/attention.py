"""`ember attention` and `ember head-scores`."""

import numpy as np

from ember.cli import experiment_flags, prompt_flags, reports
from ember.cli.arguments import Parser, at_least, checked
from ember.research import attention_patterns, head_scores


def _heads(text: str) -> list[int | tuple[int, int]]:
    items = [item.partition(".") for item in text.replace(",", " ").split()]
    if not items or not all(a.isdecimal() and (b.isdecimal() or not dot) for a, dot, b in items):
        raise ValueError(f"expected layers or LAYER.HEAD pairs, such as 4.11,5, not {text!r}")
    return [(int(layer), int(head)) if dot else int(layer) for layer, dot, head in items]


def patterns(argv: list[str]) -> None:
    parser = Parser("ember attention", "Show where heads attend. The table is for the last token.")
    prompt_flags.add_any_prompt(parser)
    about = "LAYER.HEAD, or a layer for all of its heads: 4.11,5"
    parser.add_argument("--heads", type=checked(_heads), required=True, metavar="LIST", help=about)
    reports.add_flags(parser, experiment=True)
    args = parser.parse_args(argv)
    model, prompt, experiment = reports.load_for_prompt(parser, args)
    result = attention_patterns(model, prompt, args.heads, experiment)
    experiment_flags.report(experiment)

    labels, table = result.labels, []
    for head, cells in result.patterns.items():
        most = reports.largest(cells[-1], 3)
        table.append([*head, "  ".join(f"{labels[k]!r} at {k} {cells[-1, k]:.0%}" for [k] in most)])
    reports.print_table(["layer", "head", f"{labels[-1]!r} attends most to"], table)
    rows = (
        [*head, query, labels[query], key, labels[key], float(cells[query, key])]
        for head, cells in result.patterns.items()
        for query in range(len(labels))
        for key in range(query + 1)
    )
    header = ["layer", "head", "query", "query_token", "key", "key_token", "weight"]
    listed = []
    if args.json:
        for (layer, number), cells in result.patterns.items():
            listed.append({"layer": layer, "head": number, "pattern": cells.tolist()})
    reports.save(args, model, vars(result) | {"patterns": listed}, header, rows, result)


def scores(argv: list[str]) -> None:
    about = "Find induction, previous-token and duplicate-token heads, on repeated random tokens."
    parser = Parser("ember head-scores", about)
    add = parser.add_argument
    add("--length", type=at_least(2), default=100, metavar="N", help="before the repeat (100)")
    add("--samples", type=at_least(1), default=4, metavar="N", help="prompts to average (4)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: 0")
    add("--top", type=at_least(1), default=5, metavar="N", help="heads shown of each kind (5)")
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    model = reports.load(parser, args)
    result = head_scores(model, args.length, samples=args.samples, seed=args.seed, progress=True)

    kinds = vars(result)
    table = (
        [kind.replace("_", " "), *at, cells[at]]
        for kind, cells in kinds.items()
        for at in reports.largest(cells, args.top)
    )
    reports.print_table(["kind", "layer", "head", "score"], table)
    rows = (
        [*at, *(float(cells[at]) for cells in kinds.values())]
        for at in np.ndindex(result.induction.shape)
        if f"{at[0]}:pattern" in model.sites
    )
    settings = {name: vars(args)[name] for name in ("length", "samples", "seed")}
    reports.save(args, model, settings | kinds, ["layer", "head", *kinds], rows, result)
