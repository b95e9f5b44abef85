"""Fit a linear probe at each site of an extraction, and score it on held-out samples.

This needs scikit-learn, which is the extra `probe`, and no model.
"""

from pathlib import Path

from ember.cli import reports
from ember.cli.arguments import at_least
from ember.cli.flags.jobs import JobParser
from ember.cli.json_report import figures_of, write_report
from ember.research import probe


def main(argv: list[str]) -> None:
    parser = JobParser("ember probe", __doc__, probe, is_long=False)
    parser.add_argument("directory", type=Path, metavar="DIR", help="from `ember extract`")
    parser.add("--label", "the field to predict", metavar="FIELD", required=True)
    parser.add("--groups", "samples that share this field are held out together", metavar="FIELD")
    about = "one to probe; repeat it for more (default: all)"
    parser.add("--site", about, dest="sites", action="append", metavar="SITE")
    parser.add("--task", "by default, numbers with fractions are regressed")
    parser.add("--folds", "parts that are held out in turn (5)", type=at_least(2), metavar="N")
    parser.add("--penalty", "the weight of the L2 penalty", type=float, metavar="X")
    parser.add("--seed", "of the folds and the shuffled labels", type=at_least(0), metavar="N")
    parser.add("--threads", "fits at a time", type=at_least(1), metavar="N")
    reports.add_outputs(parser.add_argument_group("output, beside the table on stdout"))
    args = parser.parse_args(argv)
    reports.check_outputs_of(args, *map(str, args.directory.rglob("*")))
    found = probe(args.directory, **parser.options(args, None), progress=True)
    print(f"{reports.headline(found)}: {found.score_name}, where chance is {found.chance:.3g}\n")
    low, high = found.interval()
    rows = zip(found.sites, found.scores, low, high, found.control, strict=True)
    reports.print_table(["site", "score", "low", "high", "control"], rows)
    if args.json:
        origin, figures = found.origin, figures_of(found) | {"low": low, "high": high}
        head = {"model": origin.model.describe()["model"], "precision": origin.model.precision}
        figures |= {"scores": found.scores, "control": found.control, "chance": found.chance}
        write_report(args.json, head | {"extraction": figures.pop("extraction")}, figures)
    reports.write_result(args, found)
