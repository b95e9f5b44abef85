"""`ember path-patch`."""

import re

import numpy as np

from ember.cli import cases, experiment_flags, grids, reports
from ember.cli.arguments import Parser, checked, number_list
from ember.experiments import Job
from ember.research import path_patch
from ember.research.jobs.path_patch import Receiver

_FIELDS = ("clean", "corrupt")


def _receiver(text: str) -> Receiver:
    found = re.fullmatch(r"(\S+)(?:\s+heads=(.+))?", text.strip().lower())
    if not found:
        raise ValueError(f"expected logits, or a site such as '9:query heads=6,9', not {text!r}")
    return (found[1], number_list(found[2])) if found[2] else found[1]


def _parser() -> Parser:
    about = (
        "Corrupt each head's paths to the logits, or to chosen receivers, and measure. The other "
        "heads are frozen on the way, and MLPs are recomputed. --layers and --positions are "
        "those of the heads that send."
    )
    parser = Parser("ember path-patch", about)
    cases.add_flags(parser, _FIELDS, kl=True)
    group = parser.add_argument_group("paths")
    add = group.add_argument
    about = (
        "logits (the default), or a receiver such as '9:query heads=6,9' or 8:mlp_input. Repeat it "
        "for several, which are patched together"
    )
    add("--to", type=checked(_receiver), action="append", metavar="RECEIVER", help=about)
    add("--freeze-mlps", action="store_true", help="freeze the MLPs on the way too")
    grids.add_cells(group)
    grids.add_long_run(group)
    grids.add_last_groups(parser)
    return parser


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    records = cases.records(parser, args, _FIELDS)
    model = reports.load(parser, args, args.input)
    (clean, corrupt), metric, answers = cases.tokenized(model, args, records, _FIELDS)
    options = grids.options_of(args, model)
    to = args.to or "logits"
    result = path_patch(
        model, clean, corrupt, to, metric=metric, freeze_mlps=args.freeze_mlps, **options
    )
    experiment_flags.report_edits(options["experiment"])

    good, bad = result.clean.mean(), result.corrupt.mean()
    print(f"Mean {result.metric} of {len(clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    means, change = result.values.mean(axis=0), result.change
    largest = [
        [result.layers[row], head, means[row, head], change[row, head]]
        for row, head in reports.largest(change, args.top)
    ]
    reports.print_table(["layer", "head", result.metric, "change"], largest)

    rows = []
    for (prompt, row, head), value in np.ndenumerate(result.values):
        figures = value, result.clean[prompt], result.corrupt[prompt], value - result.clean[prompt]
        rows.append([prompt, result.layers[row], head, *map(float, figures)])
    header = ["prompt", "layer", "head", "value", "clean", "corrupt", "change"]
    inputs = {"clean_tokens": clean, "corrupt_tokens": corrupt} | answers
    found = vars(result) | {"positions": args.positions, "change": change}
    found["experiment"] = Job(model, options["experiment"]).describe()
    reports.save(args, model, inputs | found, header, rows, result)
