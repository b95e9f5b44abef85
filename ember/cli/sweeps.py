"""`ember patch` and `ember ablate`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ember
from ember.cli import cases, experiment_flags, reports
from ember.cli.arguments import Parser, add_scheduler, at_least, checked, index_list, note
from ember.cli.prompt_flags import form_of, prompts_in
from ember.errors import indices_in
from ember.experiments import Job
from ember.formats.json_files import Json
from ember.formats.output import check_outputs
from ember.research import AblationSweep, PatchSweep, ablation_sweep, patch_sweep
from ember.research.cells import BY_HEAD, BY_POSITION, STAGES
from ember.research.grids import ABLATIONS, DIRECTIONS
from ember.research.means import FIRST_POSITIONS


def _add_sweep_flags(parser: Parser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("sweep")
    add = group.add_argument
    about = (
        f"by head: {', '.join(BY_HEAD)}; by position: {', '.join(BY_POSITION)}; or neurons "
        "(default: heads)"
    )
    add("--over", type=str.lower, choices=STAGES, default="heads", metavar="WHAT", help=about)
    about = "such as 0,4-7, or -1 for the last (default: all)"
    add("--layers", type=checked(index_list), metavar="LIST", help=about)
    about = "those to change, such as 3,5-8, or -1 for each prompt's last (default: all)"
    add("--positions", type=checked(index_list), metavar="LIST", help=about)
    add("--top", type=at_least(1), default=10, metavar="N", help="rows shown (10)")
    about = "keep finished work here, so that the same command goes on after a kill"
    add("--checkpoint", type=Path, metavar="FILE", help=about)
    add_scheduler(group)
    return group


def _add_other_flags(parser: Parser) -> None:
    experiment_flags.add_group(parser, "experiments behind every run")
    reports.add_flags(parser)


def _load(parser: Parser, args: argparse.Namespace, *inputs: Path | None) -> ember.Model:
    check_outputs([args.checkpoint], [*inputs, *experiment_flags.inputs(args)])
    return reports.load(parser, args, args.checkpoint, *inputs)


def _shared_options(args: argparse.Namespace, model: ember.Model) -> dict[str, Any]:
    names = "over", "layers", "positions", "checkpoint", "scheduler"
    options = {name: vars(args)[name] for name in names}
    return options | {"experiment": experiment_flags.experiment_of(args, model), "progress": True}


class _Grid:
    """Names a sweep's cells by their true layers and positions, which need not start at 0."""

    def __init__(
        self,
        model: ember.Model,
        sweep: PatchSweep | AblationSweep,
        prompts: list[list[int]],
        options: dict[str, Any],
    ) -> None:
        self._sweep, self._by_position = sweep, sweep.over in BY_POSITION
        self._labels = list(map(model.tokenizer.labels, prompts))
        self._experiment = Job(model, options["experiment"]).describe()
        #: For each prompt, counted from 0. None if a head or neuron is changed everywhere.
        self._positions: list[list[int]] | None = None
        if chosen := options["positions"] or sweep.positions:
            self._positions = [indices_in("position", chosen, len(ids)) for ids in prompts]
        column = ["neuron"] if sweep.over == "neurons" else ["head"]
        self.place_names = ["layer", *(["position", "token"] if self._by_position else column)]

    @property
    def figures(self) -> Json:
        own = {"positions_by_prompt": self._positions, "experiment": self._experiment}
        return vars(self._sweep) | own

    def _place(self, prompt: int, row: int, column: int) -> list[object]:
        if not (self._by_position and self._positions):
            return [self._sweep.layers[row], column]
        position = self._positions[prompt][column]
        return [self._sweep.layers[row], position, self._labels[prompt][position]]

    def print_largest(self, effects: np.ndarray, name: str, cells: np.ndarray, top: int) -> None:
        if self._by_position and len(set(map(tuple, self._positions or ()))) > 1:
            note("positions differ from prompt to prompt, and the table has the first prompt's")
        means, rows = self._sweep.values.mean(axis=0), []
        for at in reports.largest(effects, top):
            layer, column, *token = self._place(0, *at)
            rows.append([layer, column, *map(repr, token), means[at], cells[at]])
        reports.print_table([*self.place_names, self._sweep.metric, name], rows)

    def rows(self, *columns: np.ndarray) -> Iterator[reports.Row]:
        values = self._sweep.values
        full = [np.broadcast_to(column, values.shape) for column in (values, *columns)]
        for at in np.ndindex(values.shape):
            yield [at[0], *self._place(*at), *(float(column[at]) for column in full)]


def patch(argv: list[str]) -> None:
    about = "Copy each head, neuron or position from a clean run into a corrupt one, and measure."
    parser, fields = Parser("ember patch", about), ("clean", "corrupt")
    cases.add_flags(parser, fields, kl=True)
    _add_sweep_flags(parser).add_argument(
        "--direction",
        type=str.lower,
        choices=DIRECTIONS,
        default="denoise",
        help="noise copies from corrupt to clean (default: denoise)",
    )
    _add_other_flags(parser)
    args = parser.parse_args(argv)
    records = cases.records(parser, args, fields)
    model = _load(parser, args, args.input)
    (clean, corrupt), metric, answers = cases.tokenized(model, args, records, fields)
    options = _shared_options(args, model)
    sweep = patch_sweep(model, clean, corrupt, metric=metric, direction=args.direction, **options)
    experiment_flags.report_edits(options["experiment"])

    good, bad = sweep.clean.mean(), sweep.corrupt.mean()
    print(f"Mean {sweep.metric} of {len(clean)} pair(s): clean {good:.3f}, corrupt {bad:.3f}")
    if good == bad:
        note("warning: the two baselines are equal, so there is nothing to recover")
    grid = _Grid(model, sweep, clean, options)
    effects = sweep.values.mean(axis=0) - (bad if args.direction == "denoise" else good)
    grid.print_largest(effects, "recovered", sweep.recovered, args.top)
    shares = {"recovered": sweep.recovered, "recovered_by_prompt": sweep.recovered_by_prompt}
    tokens = {"clean_tokens": clean, "corrupt_tokens": corrupt}
    baselines = sweep.clean[:, None, None], sweep.corrupt[:, None, None]
    rows = grid.rows(*baselines, sweep.recovered_by_prompt)
    header = ["prompt", *grid.place_names, "value", "clean", "corrupt", "recovered"]
    reports.save(args, model, tokens | answers | grid.figures | shares, header, rows, sweep.plot)


def _add_ablation_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    about = f"{', '.join(ABLATIONS)} (default: zero)"
    add("--ablation", type=str.lower, choices=ABLATIONS, default="zero", metavar="HOW", help=about)
    add("--mean-of", type=Path, metavar="FILE", help="prompts for the means (default: the same)")
    about = "whether position 0, which is often huge, has a mean of its own (default: apart)"
    add("--first-position", type=str.lower, choices=FIRST_POSITIONS, default="apart", help=about)
    about = "prompts to draw another of the same length from (default: the same)"
    add("--resample-from", type=Path, metavar="FILE", help=about)
    add("--seed", type=at_least(0), metavar="N", help="of that draw (default: 0)")


def ablate(argv: list[str]) -> None:
    about = "Replace each head, neuron or position with zero, its mean or another prompt's."
    parser, fields = Parser("ember ablate", about), ("prompt",)
    cases.add_flags(parser, fields, kl=True)
    _add_ablation_flags(_add_sweep_flags(parser))
    _add_other_flags(parser)
    args = parser.parse_args(argv)
    if args.mean_of and not args.ablation.endswith("mean"):
        parser.error("--mean-of needs --ablation mean or position_mean")
    if args.ablation != "resample" and (args.resample_from or args.seed is not None):
        parser.error("--resample-from and --seed need --ablation resample")
    if args.ablation == "resample" and not (args.input or args.resample_from):
        parser.error("to resample one prompt, give others of its length with --resample-from")
    records = cases.records(parser, args, fields)
    model = _load(parser, args, args.input, args.mean_of, args.resample_from)
    [prompts], metric, answers = cases.tokenized(model, args, records, fields)
    options, form = _shared_options(args, model), form_of(args)
    options.update(ablation=args.ablation, first_position=args.first_position, seed=args.seed or 0)
    for name in ("mean_of", "resample_from"):
        options[name] = vars(args)[name] and prompts_in(vars(args)[name], model, form)
    if (args.ablation, args.first_position) == ("mean", "apart"):
        note("position 0 has a mean of its own; --first-position included gives one mean for all")
    sweep = ablation_sweep(model, prompts, metric=metric, **options)
    experiment_flags.report_edits(options["experiment"])

    print(f"Mean {sweep.metric} of {len(prompts)} prompt(s): {sweep.baseline.mean():.3f}")
    grid = _Grid(model, sweep, prompts, options)
    grid.print_largest(sweep.change, "change", sweep.change, args.top)
    baseline = sweep.baseline[:, None, None]
    rows = grid.rows(baseline, sweep.values - baseline)
    header = ["prompt", *grid.place_names, "value", "baseline", "change"]
    figures = {"tokens": prompts} | answers | grid.figures | {"change": sweep.change}
    figures["first_position"] = args.first_position
    if args.ablation == "resample":
        figures["seed"] = options["seed"]
    reports.save(args, model, figures, header, rows, sweep.plot)
