"""Ablate each head, neuron or position, and measure.

Its values are replaced with zero, their mean or another prompt's.
"""

from pathlib import Path

from ember.cli import reports
from ember.cli.arguments import at_least, note
from ember.cli.flags import cases, prompts
from ember.cli.flags.jobs import JobParser
from ember.research import ablation_sweep


def main(argv: list[str]) -> None:
    parser = JobParser("ember ablate", __doc__, ablation_sweep)
    cases.add_flags(parser, "prompt")
    file = {"type": Path, "metavar": "FILE"}
    parser.add("--over", "what is ablated")
    parser.add_cells()
    parser.add("--ablation", "what is put in")
    parser.add("--mean-of", "prompts for the means (default: the same)", **file)
    parser.add("--first-position", "whether position 0, which is often huge, has a mean of its own")
    parser.add("--resample-from", "prompts to draw one as long from (default: the same)", **file)
    parser.add("--seed", "of that draw (default: 0)", type=at_least(0), metavar="N", default=None)
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    if not args.ablation.endswith("mean"):
        parser.forbid(args, "--mean-of", "needs --ablation mean or position_mean")
    if args.ablation != "mean":
        parser.forbid(args, "--first-position", "needs --ablation mean")
    if args.ablation != "resample" and (args.resample_from or args.seed is not None):
        parser.error("--resample-from and --seed need --ablation resample")
    if args.ablation == "resample" and not (args.input or args.resample_from):
        parser.error("to resample one prompt, give others of its length with --resample-from")
    model, [ids], metric = cases.load(parser, args)
    options = parser.options(args, model)
    for name in options.keys() & {"mean_of", "resample_from"}:
        options[name] = prompts.prompts_in(options[name], model, prompts.form_of(args))
    if (args.ablation, args.first_position) == ("mean", "apart"):
        note("position 0 has a mean of its own; --first-position included gives one mean for all")
    sweep = ablation_sweep(model, ids, metric=metric, **options)
    more = {"change": sweep.change, "first_position": args.first_position}
    more["positions_by_prompt"] = sweep.origin.settings["positions"]
    reports.finish(args, model, sweep, lambda: more)
