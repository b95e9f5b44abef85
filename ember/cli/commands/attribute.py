"""Split a logit difference, or a projection, among the heads and MLPs."""

from ember.cli import reports
from ember.cli.flags import cases
from ember.cli.flags.jobs import JobParser
from ember.research import direct_attribution


def main(argv: list[str]) -> None:
    parser = JobParser("ember attribute", __doc__, direct_attribution)
    cases.add_flags(
        parser, "prompt", metrics=["logit-difference", "mean-logit", *cases.SITE_METRICS]
    )
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    model, [prompts], metric = cases.load(parser, args)
    result = direct_attribution(model, prompts, metric, **parser.options(args, model))
    reports.finish(args, model, result)
