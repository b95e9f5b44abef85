"""`ember replay`: the same bits again, or with --compare the same job on another model."""

import argparse

from ember.audit.agreement import DEFAULT_TOP, compare_with_model
from ember.audit.recomputing import Code
from ember.audit.recorded_model import Opening
from ember.backends.protocol import PRECISIONS
from ember.cli import reports
from ember.cli.arguments import Parser, at_least, note
from ember.cli.model_flags import add_gpu, add_threads, add_type, gpu_options
from ember.errors import EmberError
from ember.formats.json_files import Json, write_json
from ember.formats.recorded_paths import with_relative_paths
from ember.formats.tables import write_csv
from ember.research import ResultComparison, load_result, replay

_ABOUT = (
    "Compute a saved result, or a run's manifest, again. Exit 0 only if every bit agrees.\n"
    "A file holds no code. A result that used a function or a hook of your own is replayed from "
    "Python, where you pass that in: research.replay(FILE, metric=..., experiment=...)"
)
_ONLY_TO_COMPARE = ("precision", "top", "json", "csv", "plot", "html", "save")
_NOT_TO_COMPARE = ("sample", "seed", "mmproj", "media")


def _parser() -> Parser:
    parser = Parser("ember replay", _ABOUT)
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
    add_threads(group)
    add_gpu(group)

    group = parser.add_argument_group("a result on another model, such as another quantization")
    add = group.add_argument
    about = "print the correlation, the shared top components and the changed signs"
    add("--compare", action="store_true", help=about)
    about = "of the other model (default: the recorded one)"
    add("--precision", type=str.lower, choices=PRECISIONS, help=about)
    about = f"how many of the largest components are the top ({DEFAULT_TOP})"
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
    rows = (
        [found.names[i], f"{found.saved[i]:.4g}", f"{found.other[i]:.4g}", _remark(found, i)]
        for i in dict.fromkeys([*found.saved_top, *found.other_top])
    )
    print()
    reports.print_table(["component", "saved", "other", ""], rows, right=(1, 2))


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


def _figures(found: ResultComparison) -> Json:
    figures: Json = {"schema_version": 1, "job": found.saved_result.origin.job}
    for side, result in (("saved", found.saved_result), ("other", found.other_result)):
        model = result.origin.model
        described = model.describe()["model"]
        about = {key: described[key] for key in ("path", "sha256", "hub") if key in described}
        figures[f"{side}_model"] = about | {"precision": model.precision}
    names = "quantity", "correlation", "largest_difference", "shared_top", "changed_signs"
    return figures | {
        **{name: getattr(found, name) for name in names},
        "saved_top": [found.names[index] for index in found.saved_top],
        "other_top": [found.names[index] for index in found.other_top],
        "components": list(found.names),
        "saved": found.saved.tolist(),
        "other": found.other.tolist(),
    }


def _compare(args: argparse.Namespace) -> None:
    reports.check_outputs_of(args, [args.file, args.tokenizer, *(args.adapters or ())])
    names = "threads", "tokenizer", "type", "adapters", "precision"
    opening = Opening(**{name: vars(args)[name] for name in names}, **gpu_options(args))
    top, saved = args.top or DEFAULT_TOP, load_result(args.file)
    found = compare_with_model(saved, args.model, opening, top, Code(), progress=True)
    first, second = saved.origin.model, found.other_result.origin.model
    if (first.sha256, first.precision) == (second.sha256, second.precision) and not args.adapters:
        note("warning: that is the very model that made the result")
    _print(found)
    if args.json:
        write_json(args.json, with_relative_paths(_figures(found), args.json.parent))
    if args.csv:
        rows = zip(found.names, found.saved.tolist(), found.other.tolist(), strict=True)
        write_csv(args.csv, ["component", "saved", "other"], rows)
    if args.save:
        found.other_result.save(args.save)
    reports.draw(args, found)


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    for name in _NOT_TO_COMPARE if args.compare else _ONLY_TO_COMPARE:
        if vars(args)[name] is not None:
            parser.error(f"--{name} {'does not go with' if args.compare else 'needs'} --compare")
    if args.seed is not None and args.sample is None:
        parser.error("--seed needs --sample")
    if not args.compare:
        return _replay(args)
    if not (args.model or args.precision or args.adapters):
        parser.error("--compare needs the other model: give --model, or --precision")
    return _compare(args)
