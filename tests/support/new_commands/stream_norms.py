"""Measure the residual stream after each layer."""

from stream_norms import stream_norms

from ember.cli import reports
from ember.cli.flags.jobs import JobParser


def main(argv: list[str]) -> None:
    parser = JobParser("ember stream-norms", __doc__, stream_norms)
    parser.add("--prompt", "a prompt; repeat it for more", dest="prompts", action="append")
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    model = reports.load(args)
    reports.finish(args, model, stream_norms(model, **parser.options(args, model)))
