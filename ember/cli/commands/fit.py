"""Learn a steering vector, a subspace or a mask that raises a metric.

The model's weights stay frozen. With 16 prompts or more, some are held out, and only measured.
--save keeps the result, and --edit 'fitted FILE.json' then applies a vector, a loreft or a mask.
"""

import argparse

import ember
from ember.api.access import reader_of
from ember.cli import reports
from ember.cli.arguments import at_least, checked, note
from ember.cli.flags import cases, prompts
from ember.cli.flags.holding_out import add_held_out, held_out
from ember.cli.flags.jobs import JobParser
from ember.cli.flags.learn import LEARN_HELP, parse_learn
from ember.formats.rows import Row
from ember.research import Diverged, Fit, fit
from ember.research.runner.runner import Ids


def _parser() -> JobParser:
    parser = JobParser("ember fit", __doc__, fit)
    cases.add_flags(parser, "prompt")
    add = parser.group.add_argument
    add("--learn", type=checked(parse_learn), action="append", required=True, help=LEARN_HELP)
    about = "for das and patch-mask: the prompt whose values are patched in. Or the field source"
    add("--source", metavar="TEXT", help=about)
    parser.add("--minimize", "lower the metric instead, as for loss or kl", action="store_true")
    count = {"type": at_least(0), "metavar": "N"}
    parser.add("--steps", "of the optimiser", **count)
    parser.add("--seed", "of all that is drawn at random", **count)
    parser.add("--batch-size", "prompts in a step (default: all)", type=at_least(1), metavar="N")
    number = {"type": float, "metavar": "X"}
    parser.add("--rate", "of every array (default: one that suits each)", **number)
    parser.add("--max-norm", "the greatest length of a vector", **number)
    about = "learn masks of 0 and 1, and give up this much metric for each 0, or if negative, 1"
    parser.add("--sparsity", about, **number)
    add_held_out(parser.group, "prompts that are only measured")
    reports.add_flags(parser, top=None)
    return parser


def _rows(parser: JobParser, args: argparse.Namespace) -> list[Row]:
    """A source need not be as long as its prompt, so `cases.load` is not told of it."""
    if not any(each.has_a_source for each in args.learn):
        parser.forbid(args, "--source", "is read only by das and patch-mask")
        return cases.given_rows(parser, args)
    with_source = argparse.Namespace(**vars(args) | {"fields": ("prompt", "source")})
    return cases.given_rows(parser, with_source)


def _sources(model: ember.Model, args: argparse.Namespace, rows: list[Row]) -> Ids | None:
    if not any(each.has_a_source for each in args.learn):
        return None
    return [reader_of(model).row(row, "source", prompts.form_of(args)).ids for row in rows]


def _report(args: argparse.Namespace, model: ember.Model, fitted: Fit, order: list[int]) -> None:
    reports.finish(args, model, fitted, lambda: {"rows": order})
    if not args.save:
        note("the learned edits were not kept: give --save FILE.json")


def main(argv: list[str]) -> None:
    args = (parser := _parser()).parse_args(argv)
    model, [ids], _ = cases.load(parser, args, rows := _rows(parser, args))
    sources = _sources(model, args, rows)
    held = held_out(args, list(map(tuple, ids)), "prompt(s) would leave none to fit on")
    order = [*sorted({*range(len(ids))} - {*held}), *held]
    metric, options = cases.metric_of(args, order), parser.options(args, model)
    args.answers = cases.answers_of(args, order)
    in_order = sources and [sources[n] for n in order]
    edits = [
        edit
        for number, each in enumerate(args.learn)
        for edit in each.edits(model, in_order, [args.seed, number], options.get("experiment"))
    ]
    try:
        fitted = fit(model, [ids[n] for n in order], edits, metric, held_out=len(held), **options)
    except Diverged as error:
        _report(args, model, error.fitted, order)
        raise
    _report(args, model, fitted, order)
