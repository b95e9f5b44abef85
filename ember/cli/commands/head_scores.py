"""Find induction, previous-token and duplicate-token heads.

The heads are scored on random tokens that are then repeated.
"""

from ember.cli import reports
from ember.cli.arguments import at_least
from ember.cli.flags.jobs import JobParser
from ember.research import head_scores


def main(argv: list[str]) -> None:
    parser = JobParser("ember head-scores", __doc__, head_scores)
    parser.add("--length", "tokens before the repeat", type=at_least(2), metavar="N")
    parser.add("--samples", "prompts to average", type=at_least(1), metavar="N")
    parser.add("--seed", "of the tokens", type=at_least(0), metavar="N")
    reports.add_flags(parser, top=5, listed="heads of each kind")
    args = parser.parse_args(argv)
    model = reports.load(args)
    reports.finish(args, model, head_scores(model, **parser.options(args, model)))
