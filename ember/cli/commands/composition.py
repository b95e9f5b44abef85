"""Score how much each head reads of what earlier heads write.

The scores come from the weights alone.
"""

from ember.cli import reports
from ember.cli.flags.jobs import JobParser
from ember.research import composition_scores


def main(argv: list[str]) -> None:
    parser = JobParser("ember composition", __doc__, composition_scores)
    parser.add("--kind", "the later head's input", required=True)
    about = "take the weights as they are stored, without the norms' gains"
    parser.add("--no-fold-norms", about, dest="fold_norms", action="store_false")
    reports.add_flags(parser, listed="pairs of heads")
    args = parser.parse_args(argv)
    model = reports.load(args)
    reports.finish(args, model, composition_scores(model, **parser.options(args, model)))
