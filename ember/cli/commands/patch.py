"""Patch activations, over heads, neurons or positions.

Each is copied from a clean run into a corrupt one, and the metric is measured.
"""

from contextlib import suppress

from ember.cli import reports
from ember.cli.flags import cases
from ember.cli.flags.jobs import JobParser
from ember.cli.json_report import fields_of
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.research import PatchSweep, patch_sweep


def _figures(sweep: PatchSweep) -> Json:
    figures = {name: getattr(sweep, name) for name in ("change", "recovered_by_prompt")}
    figures |= {"positions_by_prompt": sweep.origin.settings["positions"], "recovered": None}
    with suppress(EmberError):
        figures["recovered"] = sweep.recovered
    if found := sweep.verification:
        agreement = {"same_sign": found.same_sign, "correlation": found.correlation}
        figures["verification"] = fields_of(found) | agreement
    return figures


def run(parser: JobParser, argv: list[str]) -> None:
    """`ember attribution-patch` runs this too, with its own job and flags in `parser`."""
    cases.add_flags(parser, "clean", "corrupt")
    parser.add("--over", "what is patched")
    parser.add_cells()
    parser.add("--direction", "whether the corrupt run or the clean one is patched")
    reports.add_flags(parser)
    args = parser.parse_args(argv)
    model, (clean, corrupt), metric = cases.load(parser, args)
    sweep = parser.job(model, clean, corrupt, metric=metric, **parser.options(args, model))
    reports.finish(args, model, sweep, lambda: _figures(sweep))
    _ = sweep.recovered  # This fails if the pairs' gaps cancel, now that the files are written.


def main(argv: list[str]) -> None:
    run(JobParser("ember patch", __doc__, patch_sweep), argv)
