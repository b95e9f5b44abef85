"""`ember patch` and `ember ablate`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ember.cli import cases, reports
from ember.cli.arguments import Parser, add_scheduler, at_least, note
from ember.cli.prompt_flags import prompts_in
from ember.research import AblationSweep, PatchSweep, ablation_sweep, patch_sweep
from ember.research.cells import BY_HEAD, BY_POSITION
from ember.research.grids import ABLATIONS, DIRECTIONS
from ember.research.means import FIRST_POSITIONS


def _add_sweep_flags(parser: Parser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("sweep")
    choices = (*BY_HEAD, *BY_POSITION, "experts")
    about = f"by head: {', '.join(BY_HEAD)}; by position: {', '.join(BY_POSITION)}; or experts"
    about += " (default: heads)"
    group.add_argument(
        "--over", type=str.lower, choices=choices, default="heads", metavar="WHAT", help=about
    )
    group.add_argument("--top", type=at_least(1), default=10, metavar="N", help="rows shown (10)")
    add_scheduler(group)
    return group


def _place_names(sweep: PatchSweep | AblationSweep) -> list[str]:
    if sweep.over in BY_POSITION:
        return ["layer", "position", "token"]
    return ["layer", "head" if sweep.over in BY_HEAD else "expert"]


def _print_largest(
    sweep: PatchSweep | AblationSweep, effects: np.ndarray, name: str, cells: np.ndarray, top: int
) -> None:
    means, places = sweep.values.mean(axis=0), _place_names(sweep)
    rows = [
        [*[*at, repr(sweep.columns[at[1]])][: len(places)], means[at], cells[at]]
        for at in reports.largest(effects, top)
    ]
    reports.print_table([*places, sweep.metric, name], rows)


def _rows(
    sweep: PatchSweep | AblationSweep, labels: list[list[str]], *columns: np.ndarray
) -> Iterator[reports.Row]:
    full = [np.broadcast_to(column, sweep.values.shape) for column in (sweep.values, *columns)]
    for at in np.ndindex(sweep.values.shape):
        token = [labels[at[0]][at[2]]] if sweep.over in BY_POSITION else []
        yield [*at, *token, *(float(column[at]) for column in full)]


def patch(argv: list[str]) -> None:
    about = "Copy each head, or each position, from a clean run into a corrupt one, and measure."
    parser, fields = Parser("ember patch", about), ("clean", "corrupt")
    cases.add_flags(parser, fields, kl=True)
    _add_sweep_flags(parser).add_argument(
        "--direction",
        type=str.lower,
        choices=DIRECTIONS,
        default="denoise",
        help="noise copies from corrupt to clean (default: denoise)",
    )
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    records = cases.records(parser, args, fields)
    model = reports.load(parser, args, args.input)
    (clean, corrupt), metric, answers = cases.tokenized(model, args, records, fields)
    options = {"direction": args.direction, "scheduler": args.scheduler}
    sweep = patch_sweep(model, clean, corrupt, args.over, metric=metric, progress=True, **options)

    good, bad = sweep.clean.mean(), sweep.corrupt.mean()
    print(f"Mean {sweep.metric} of {len(clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    if good == bad:
        note("warning: the two baselines are equal, so there is nothing to recover")
    effects = sweep.values.mean(axis=0) - (bad if args.direction == "denoise" else good)
    _print_largest(sweep, effects, "recovered", sweep.recovered, args.top)
    shares = {"recovered": sweep.recovered, "recovered_by_prompt": sweep.recovered_by_prompt}
    tokens = {"clean_tokens": clean, "corrupt_tokens": corrupt}
    rows = _rows(
        sweep,
        list(map(model.tokenizer.labels, clean)),
        *(sweep.clean[:, None, None], sweep.corrupt[:, None, None], sweep.recovered_by_prompt),
    )
    header = ["prompt", *_place_names(sweep), "value", "clean", "corrupt", "recovered"]
    reports.save(args, model, tokens | answers | vars(sweep) | shares, header, rows, sweep.plot)


def ablate(argv: list[str]) -> None:
    about = "Replace each head, or each position, with zero or its mean, and measure."
    parser, fields = Parser("ember ablate", about), ("prompt",)
    cases.add_flags(parser, fields, kl=True)
    add = _add_sweep_flags(parser).add_argument
    add("--ablation", type=str.lower, choices=ABLATIONS, default="zero", help="default: zero")
    add("--mean-of", type=Path, metavar="FILE", help="prompts for the means (default: the same)")
    about = "whether position 0, which is often huge, has a mean of its own (default: apart)"
    add("--first-position", type=str.lower, choices=FIRST_POSITIONS, default="apart", help=about)
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    if args.mean_of and args.ablation == "zero":
        parser.error("--mean-of needs --ablation mean or position_mean")
    records = cases.records(parser, args, fields)
    model = reports.load(parser, args, args.input, args.mean_of)
    [prompts], metric, answers = cases.tokenized(model, args, records, fields)
    others = args.mean_of and prompts_in(args.mean_of, model)
    options = {"ablation": args.ablation, "mean_of": others, "scheduler": args.scheduler}
    options["first_position"] = args.first_position
    if (args.ablation, args.first_position) == ("mean", "apart"):
        note("position 0 has a mean of its own; --first-position included gives one mean for all")
    sweep = ablation_sweep(model, prompts, args.over, metric=metric, progress=True, **options)

    print(f"Mean {sweep.metric} of {len(prompts)} prompt(s): {sweep.baseline.mean():.3f}")
    _print_largest(sweep, sweep.change, "change", sweep.change, args.top)
    baseline = sweep.baseline[:, None, None]
    labels = list(map(model.tokenizer.labels, prompts))
    rows = _rows(sweep, labels, baseline, sweep.values - baseline)
    header = ["prompt", *_place_names(sweep), "value", "baseline", "change"]
    figures = {"tokens": prompts} | answers | vars(sweep) | {"change": sweep.change}
    figures["first_position"] = args.first_position
    reports.save(args, model, figures, header, rows, sweep.plot)
