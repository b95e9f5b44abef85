"""Measure each head's effect along chosen paths.

The head's paths to the logits, or to chosen receivers, are corrupted. The other heads are frozen on
the way, and MLPs are recomputed. --layers and --positions are those of the heads that send.
"""

import re

from ember.cli import reports
from ember.cli.arguments import checked, number_list
from ember.cli.flags import cases
from ember.cli.flags.jobs import JobParser
from ember.research import path_patch
from ember.text.regions import spelled
from ember.text.roles import Region


def _receiver(text: str) -> str | tuple[str, list[int]]:
    found = re.fullmatch(r"(\S+)(?:\s+heads=(.+))?", text.strip().lower())
    if not found:
        raise ValueError(f"expected logits, or a site such as '9:query heads=6,9', not {text!r}")
    return (found[1], number_list(found[2])) if found[2] else found[1]


def main(argv: list[str]) -> None:
    parser = JobParser("ember path-patch", __doc__, path_patch)
    cases.add_flags(parser, "clean", "corrupt")
    about = (
        "logits (the default), or a receiver such as '9:query heads=6,9' or 8:mlp_input. Repeat it "
        "for several, which are patched together"
    )
    parser.add("--to", about, type=checked(_receiver), action="append", metavar="RECEIVER")
    parser.add("--freeze-mlps", "freeze the MLPs on the way too", action="store_true")
    parser.add_cells()
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    model, (clean, corrupt), metric = cases.load(parser, args)
    found = path_patch(model, clean, corrupt, metric=metric, **parser.options(args, model))
    given = args.positions
    more = {
        "positions": spelled(given) if isinstance(given, Region) else given,
        "change": found.change,
    }
    reports.finish(args, model, found, lambda: more)
