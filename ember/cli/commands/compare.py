"""Compare two files, backends or precisions.

Both run on the same tokens, and the first is the reference. With one file, the reference backend is
compared with the native one. With one file and --lora, the model is compared with its adapted form.
"""

import argparse
import math
from dataclasses import asdict
from functools import partial

import ember
from ember.api.access import parts_of
from ember.audit.comparison import SiteDifference
from ember.cli.arguments import Parser, checked, note, output_file, site_list
from ember.cli.flags import lora
from ember.cli.flags.models import MODEL_HELP, add_bos, add_hardware, gpu_options
from ember.cli.flags.prompts import add_form, form_of
from ember.convert.sources import is_checkpoint
from ember.errors import EmberError
from ember.formats.json_files import entry_for, write_json
from ember.formats.output import check_outputs
from ember.formats.recorded_paths import recorded_path, with_relative_paths
from ember.research import Comparison, compare

_PROMPT = "When John and Mary went to the shops, John gave the bag to"
_PARTS_SHOWN = 10
_SAME_FILE_TOLERANCE = 1e-5


def _pair(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if len(names) not in (1, 2):
        raise ValueError(f"expected one name for both sides, or two as A,B, not {text!r}")
    return [names[0], names[-1]]


def _tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(f"a tolerance must be 0 or more, not {text}")
    return float(text)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("ember compare", __doc__)
    add = parser.add_argument
    add("reference", help=MODEL_HELP)
    add("other", nargs="?", help="a second file of the same model")
    add("-p", "--prompt", default=_PROMPT, metavar="TEXT", help="default: a short sentence")
    add_form(parser)
    add_bos(parser)
    group = parser.add_argument_group("what is compared")
    add = group.add_argument
    add("--backends", type=checked(_pair), metavar="A,B", help="each is native or reference")
    about = "each is high (the default) or fast"
    add("--precisions", type=checked(_pair), metavar="A,B", help=about)
    about = "what checkpoints are converted to, such as auto,q8_0 (default: auto, as published)"
    add("--type", "--types", type=checked(_pair), metavar="A,B", help=about)
    lora.add_to(group, "the second side")
    about = "such as '*:after_layer' (default: all)"
    add("--sites", type=site_list, action="extend", metavar="SITE,...", help=about)
    add("--no-attribution", action="store_true", help="with two files, skip each part's own error")
    add = parser.add_argument_group("verdict and output").add_argument
    number = checked(_tolerance)
    about = "of mean KL (default: none, or 1e-5 if the files are the same)"
    add("--tolerance", type=number, metavar="KL", help=about)
    add("--site-tolerance", type=number, metavar="E", help="of each site's relative error")
    add("--all-sites", action="store_true", help="with two files, print every site's figures")
    add("--json", type=output_file(".json"), metavar="FILE", help="also write every figure as JSON")
    add_hardware(parser)
    args: argparse.Namespace = parser.parse_args(argv)
    sources = args.reference, args.other or args.reference
    if args.type and sum(map(is_checkpoint, sources)) < len(set(args.type)):
        parser.error("--type gives a type for each checkpoint: a GGUF file runs as it is stored")
    args.sides = [
        (source, kind if is_checkpoint(source) else None)
        for source, kind in zip(sources, args.type or [None, None], strict=True)
    ]
    args.two_files = args.other is not None or len(set(args.sides)) > 1 or bool(args.lora)
    one_difference = args.two_files or len(set(args.precisions or ())) > 1
    args.backends = args.backends or ["native" if one_difference else "reference", "native"]
    args.precisions = args.precisions or ["high", "high"]
    return args


def main(argv: list[str]) -> None:
    args = _parse(argv)
    prompt = form_of(args).prompt_of(args.prompt)
    sides = zip(args.sides, args.precisions, args.backends, strict=True)
    # The reference backend has no GPU. If both sides are on it, loading says so.
    placed = {"native" if "native" in args.backends else "reference": gpu_options(args)}
    load = partial(ember.load, bos=args.bos)
    models = [
        load(source, args.threads, precision, backend, type=kind, **placed.get(backend, {}))
        for (source, kind), precision, backend in sides
    ]
    models[1] = lora.with_adapters(models[1], args)
    check_outputs([args.json], [model.path for model in models])
    attribute = args.two_files and not args.no_attribution
    same_file = not args.lora and _is_same_file(*models)
    same_routing = same_file and len(set(args.precisions)) == 1
    result = compare(models[0], models[1], prompt, args.sites, attribute, same_routing)
    if same_routing and any(site.stage == "router" for site in models[0].sites):
        note("where two experts are nearly tied, the first side follows the second's choice")
    if args.prompt is _PROMPT:
        note(f"no --prompt given, so using {_PROMPT!r}")
    if args.tolerance is None and same_file:
        args.tolerance = _SAME_FILE_TOLERANCE
    failure = _failure(result, args.tolerance, args.site_tolerance)
    if args.json:
        described = {
            role: {"path": recorded_path(model.path), "backend": backend, "precision": precision}
            | entry_for("adapters", model.adapters)
            for role, model, backend, precision in zip(
                ("reference", "other"), models, args.backends, args.precisions, strict=True
            )
        }
        limits = {"tolerance": args.tolerance, "site_tolerance": args.site_tolerance}
        report = {"schema_version": 2, **described, **limits, "passed": failure is None}
        write_json(args.json, with_relative_paths(report | asdict(result), args.json.parent))
    _print(result, every_site=same_file or args.all_sites or bool(args.sites))
    if failure:
        raise EmberError(failure)


def _is_same_file(a: ember.Model, b: ember.Model) -> bool:
    first, second = (parts_of(model).identity.stamps for model in (a, b))
    same_size = [stamp.size for stamp in first] == [stamp.size for stamp in second]
    return a.path.samefile(b.path) or (same_size and a.sha256 == b.sha256)


def _failure(
    result: Comparison, tolerance: float | None, site_tolerance: float | None
) -> str | None:
    for site in result.sites:
        if site.first_non_finite:
            return f"the first value that is not finite is at {site.site}"
    if math.isnan(result.mean_kl):
        return "the mean KL is not a number: the logits are not finite"
    if tolerance is not None and result.mean_kl > tolerance:
        return f"mean KL {result.mean_kl:.2e} is above the tolerance, {tolerance:g}"
    for site in result.sites:
        if site_tolerance is not None and site.larger_error > site_tolerance:
            return f"{site.site}, at {site.larger_error:.2e}, is above the site tolerance"
    return None


def _worst_of_each_stage(sites: list[SiteDifference]) -> list[SiteDifference]:
    """Within a stage, the first site that is not finite counts as the worst."""
    by_stage: dict[str, list[SiteDifference]] = {}
    for site in sites:
        by_stage.setdefault(ember.Site(site.site).stage, []).append(site)
    return [max(each, key=lambda site: site.larger_error) for each in by_stage.values()]


def _print(result: Comparison, every_site: bool) -> None:
    title = "site" if every_site else "worst site of a stage"
    print(f"{title:22}{'relative error':>15}{'cosine':>13}{'at position 0':>15}  first non-finite")
    for site in result.sites if every_site else _worst_of_each_stage(result.sites):
        bad = "{}, at {}".format(*site.first_non_finite) if site.first_non_finite else ""
        figures = f"{site.relative_error:15.2e}{site.cosine:13.8f}{site.first_position_error:15.2e}"
        print(f"{site.site:22}{figures}  {bad}".rstrip())
    if result.parts is not None:
        print(f"\n{'worst parts':22}{'own error':>15}{'answer KL':>13}{'at position 0':>15}")
        for part in result.parts[:_PARTS_SHOWN]:
            changes = "  changes the answer by itself" if part.changes_answer else ""
            figures = f"{part.own_error:15.2e}{part.answer_kl:13.2e}"
            print(f"{part.part:22}{figures}{part.first_position_error:15.2e}{changes}")
        mover = max(result.parts, key=lambda part: part.answer_kl)
        if mover.answer_kl:
            print(f"The answer moves most through {mover.part}: KL {mover.answer_kl:.2e}")
    print(
        f"\nOver {len(result.tokens)} positions: mean KL {result.mean_kl:.2e}, "
        f"largest {max(result.kl):.2e}, top-1 agreement {result.top1_agreement:.1%}"
    )
