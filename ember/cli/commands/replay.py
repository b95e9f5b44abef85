"""Compute a saved result or run again, or on another model.

The exit code is 0 only if every bit agrees. A file holds no code, so a result that used a function
or a hook of your own is replayed from Python: research.replay(FILE, metric=..., experiment=...)
"""

import argparse
import textwrap
from pathlib import Path

from ember.audit.agreement import compare_with_model
from ember.audit.recomputing import Code
from ember.audit.recorded_model import Opening
from ember.backends.protocol import PRECISIONS
from ember.cli import reports
from ember.cli.arguments import Parser, at_least, note
from ember.cli.flags.jobs import default_of
from ember.cli.flags.models import add_hardware, add_type, gpu_options
from ember.cli.json_report import write_report
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.research import ResultComparison, compare_results, load_result, replay

_TOP = default_of(compare_results, "top")
_REPORTED = (
    "quantity",
    "correlation",
    "largest_difference",
    "shared_top",
    "changed_signs",
    "beyond_interval",
)


def _parser() -> Parser:
    parser = Parser("ember replay", __doc__)
    add = parser.add_argument
    add("file", help="from --save or result.save, or from --write-run-manifest")
    about = "check only N random cells of a sweep, or prompts of a batch or an attribution"
    add("--sample", type=at_least(1), metavar="N", help=about)
    add("--seed", type=at_least(0), metavar="N", help="of that draw (default: a new one)")

    group = parser.add_argument_group("model")
    add = group.add_argument
    add("-m", "--model", help="default: the recorded path, or beside the file")
    add("--tokenizer", metavar="FILE", help="likewise, if the run used one")
    add("--mmproj", metavar="FILE", help="likewise, for a manifest")
    about = "likewise; give it once for each of a manifest's images or clips, in order"
    add("--media", action="append", metavar="FILE", help=about)
    about = "likewise, for each adapter; the strengths are the recorded ones"
    add("--lora", action="append", dest="adapters", metavar="SOURCE", help=about)
    add_type(group)
    add_hardware(group)

    group = parser.add_argument_group("a result on another model, such as another quantization")
    add = group.add_argument
    about = "print the correlation, the shared top components and the changed signs"
    add("--compare", action="store_true", help=about)
    about = "of the other model (default: the recorded one)"
    add("--precision", choices=PRECISIONS, help=about)
    about = f"how many of the largest components are the top ({_TOP})"
    add("--top", type=at_least(1), metavar="N", help=about)
    reports.add_outputs(group, saved="the other model's result")
    return parser


def _replay(args: argparse.Namespace) -> None:
    names = "threads", "tokenizer", "mmproj", "media", "type", "adapters", "sample", "seed"
    options = {name: vars(args)[name] for name in names} | gpu_options(args)
    result = replay(args.file, args.model, progress=True, **options)
    for each in result.notes:
        note(each)
    if not result.ok:
        raise EmberError("the replay differs: " + "; ".join(result.causes))
    if result.steps_checked:
        print(f"identical: every hash of {result.steps_checked} step(s) agrees")
    else:
        print(f"identical: {result.values_checked:,} value(s) have the same bits")


def _print(found: ResultComparison) -> None:
    origins = found.saved_result.origin, found.other_result.origin
    for side, origin in zip(("saved", "other"), origins, strict=True):
        model = origin.model
        print(f"{side}: {model.name}, precision {model.precision}, SHA-256 {model.sha256[:12]}")
    print(f"\nThe {found.quantity}, for {len(found.names):,} component(s):")
    print(f"  correlation         {found.correlation:.6f}")
    print(f"  largest difference  {found.largest_difference:.3g}")
    print(f"  shared top          {len(found.shared_top)} of {len(found.saved_top)}")
    if found.signed:
        print(f"  changed signs       {_changed_signs(found)}")
    if found.verdict:
        print(f"\n{textwrap.fill(found.verdict, 80)}")
    shown = dict.fromkeys([*found.saved_top, *found.other_top])
    rows = ([found.names[i], found.saved[i], found.other[i], _remark(found, i)] for i in shown)
    print()
    reports.print_table(["component", "saved", "other", ""], rows)


def _changed_signs(found: ResultComparison) -> str:
    if not (changed := found.changed_indices):
        return "0"
    in_top, first = len(set(changed) & set(found.saved_top)), changed[0]
    largest = f"{found.names[first]}, from {found.saved[first]:.3g} to {found.other[first]:.3g}"
    return f"{len(changed):,}, with {in_top} in the top. The largest is {largest}"


def _remark(found: ResultComparison, index: int) -> str:
    remarks = {
        "changed sign": found.saved[index] * found.other[index] < 0,
        "left the top": index not in found.other_top,
        "new in the top": index not in found.saved_top,
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)


def _write_json(path: Path, found: ResultComparison) -> None:
    head: Json = {"job": found.saved_result.origin.job}
    for side, result in (("saved", found.saved_result), ("other", found.other_result)):
        described = result.origin.model.describe()["model"]
        kept = "path", "sha256", "hub", "ollama_name"
        about = {key: described[key] for key in kept if key in described}
        head[f"{side}_model"] = about | {"precision": result.origin.model.precision}
    figures = {name: getattr(found, name) for name in (*_REPORTED, "saved", "other")}
    figures["components"] = list(found.names)
    for name in ("saved_top", "other_top"):
        figures[name] = [found.names[index] for index in getattr(found, name)]
    write_report(path, head, figures)


def _compare(args: argparse.Namespace) -> None:
    reports.check_outputs_of(args, args.file, *(args.adapters or ()))
    names = "threads", "tokenizer", "type", "adapters", "precision"
    opening = Opening(**{name: vars(args)[name] for name in names}, **gpu_options(args))
    top, saved = args.top or _TOP, load_result(args.file)
    found = compare_with_model(saved, args.model, opening, top, Code(), progress=True)
    first, second = saved.origin.model, found.other_result.origin.model
    if (first.sha256, first.precision) == (second.sha256, second.precision) and not args.adapters:
        note("warning: that is the very model that made the result")
    _print(found)
    if args.json:
        _write_json(args.json, found)
    if args.csv:
        found.to_csv(args.csv)
    if args.save:
        found.other_result.save(args.save)
    reports.draw(args, found)


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.compare:
        parser.forbid(args, "--sample --seed --mmproj --media", "does not go with --compare")
        if not (args.model or args.precision or args.adapters):
            parser.error("--compare needs the other model: give --model, or --precision")
        _compare(args)
    else:
        flags = "--precision --top --json --csv --plot --html --save"
        parser.forbid(args, flags, "needs --compare")
        if args.sample is None:
            parser.forbid(args, "--seed", "needs --sample")
        _replay(args)
