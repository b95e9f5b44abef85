"""`ember ablate`."""

import argparse
from pathlib import Path

from ember.cli import cases, experiment_flags, grids, reports
from ember.cli.arguments import Parser, at_least, note, underscored
from ember.cli.prompt_flags import form_of, prompts_in
from ember.research import ablation_sweep
from ember.research.jobs.means import FIRST_POSITIONS
from ember.research.jobs.patch_sweep import ABLATIONS


def _add_ablation_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    about = f"{', '.join(ABLATIONS)} (default: zero)"
    add(
        "--ablation", type=underscored, choices=ABLATIONS, default="zero", metavar="HOW", help=about
    )
    add("--mean-of", type=Path, metavar="FILE", help="prompts for the means (default: the same)")
    about = "whether position 0, which is often huge, has a mean of its own (default: apart)"
    add("--first-position", type=str.lower, choices=FIRST_POSITIONS, default="apart", help=about)
    about = "prompts to draw another of the same length from (default: the same)"
    add("--resample-from", type=Path, metavar="FILE", help=about)
    add("--seed", type=at_least(0), metavar="N", help="of that draw (default: 0)")


def main(argv: list[str]) -> None:
    about = "Replace each head, neuron or position with zero, its mean or another prompt's."
    parser, fields = Parser("ember ablate", about), ("prompt",)
    cases.add_flags(parser, fields, kl=True)
    grids.add_over(group := parser.add_argument_group("sweep"))
    grids.add_cells(group)
    _add_ablation_flags(group)
    grids.add_long_run(group)
    grids.add_last_groups(parser)
    args = parser.parse_args(argv)
    if args.mean_of and not args.ablation.endswith("mean"):
        parser.error("--mean-of needs --ablation mean or position_mean")
    if args.ablation != "mean":
        parser.forbid(args, "--first-position", "needs --ablation mean")
    if args.ablation != "resample" and (args.resample_from or args.seed is not None):
        parser.error("--resample-from and --seed need --ablation resample")
    if args.ablation == "resample" and not (args.input or args.resample_from):
        parser.error("to resample one prompt, give others of its length with --resample-from")
    records = cases.records(parser, args, fields)
    model = reports.load(parser, args, args.input, args.mean_of, args.resample_from)
    [prompts], metric, answers = cases.tokenized(model, args, records, fields)
    options, form = grids.options_of(args, model), form_of(args)
    options.update(ablation=args.ablation, first_position=args.first_position, seed=args.seed or 0)
    for name in ("mean_of", "resample_from"):
        options[name] = vars(args)[name] and prompts_in(vars(args)[name], model, form)
    if (args.ablation, args.first_position) == ("mean", "apart"):
        note("position 0 has a mean of its own; --first-position included gives one mean for all")
    sweep = ablation_sweep(model, prompts, metric=metric, **options)
    experiment_flags.report_edits(options["experiment"])

    print(f"Mean {sweep.metric} of {len(prompts)} prompt(s): {sweep.baseline.mean():.3f}")
    grid = grids.Grid(model, sweep, prompts, options)
    columns = {sweep.metric: sweep.values.mean(axis=0), "change": sweep.change}
    grid.print_cells(reports.largest(sweep.change, args.top), columns)
    baseline = sweep.baseline[:, None, None]
    rows = grid.rows(baseline, sweep.values - baseline)
    header = ["prompt", *grid.place_names, "value", "baseline", "change"]
    figures = {"tokens": prompts} | answers | grid.figures | {"change": sweep.change}
    figures["first_position"] = args.first_position
    if args.ablation == "resample":
        figures["seed"] = options["seed"]
    reports.save(args, model, figures, header, rows, sweep)
