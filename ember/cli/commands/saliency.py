"""Score each token of a prompt by the gradient of a metric."""

import argparse

from tqdm import tqdm

from ember.cli import reports
from ember.cli.arguments import Parser, at_least, note
from ember.cli.flags import cases
from ember.cli.flags.jobs import JobParser, choices_of
from ember.display.tables import Table
from ember.display.terminal import table_text
from ember.formats.json_files import Json
from ember.formats.rows import Row
from ember.research import Saliency, integrated_gradients, saliency

_INTEGRATED = "integrated_gradients"
_METRICS = ("logit-difference", "probability-difference", "log-probability", "loss", "mean-logit")


def _with_baseline(row: Row, shared: str | None) -> Row:
    has_its_own = row.get("baseline") is not None
    if has_its_own and shared is not None:
        raise row.error("it has a baseline, and --baseline is another: give only one")
    if not has_its_own and shared is None:
        raise row.error(
            "it has no baseline, which integrated gradients need: give a prompt of the same length "
            "as --baseline, or in the field baseline"
        )
    return row if has_its_own else row._replace(fields={**row.fields, "baseline": shared})


def _figures(results: list[Saliency], site: str) -> Json:
    """Most fields of the result become lists, with an item for each prompt."""
    figures = results[0].origin.settings | {
        "site": site,
        "method": results[0].method,
        "metric": results[0].metric,
        "tokens": [each.tokens for each in results],
        "labels": [each.labels for each in results],
        "scores": [each.scores for each in results],
        "values": [each.value for each in results],
    }
    if figures["method"] == _INTEGRATED:
        figures["steps"] = max(each.origin.settings["steps"] for each in results)
        figures["baseline_tokens"] = [each.origin.prompts["baseline"][0] for each in results]
        figures["baseline_values"] = [each.baseline_value for each in results]
    return figures


def _table(result: Saliency) -> Table:
    positions = range(len(result.tokens))
    return Table.of(position=positions, token=result.labels, id=result.tokens, score=result.scores)


def _rows(parser: Parser, args: argparse.Namespace) -> list[Row]:
    """Checks the flags, and reads the rows. For integrated gradients, each gets its baseline."""
    if args.method != _INTEGRATED and (args.baseline is not None or args.steps):
        parser.error(f"--baseline and --steps need --method {_INTEGRATED}")
    if args.method == _INTEGRATED and args.rule != "exact":
        parser.error("integrated gradients add up only with --rule exact")
    rows = cases.given_rows(parser, args)
    if args.save and len(rows) > 1:
        parser.error(f"--save takes the scores of one prompt, but --input has {len(rows)}")
    if args.method != _INTEGRATED:
        return rows
    args.fields = "prompt", "baseline"
    return [_with_baseline(row, args.baseline) for row in rows]


def main(argv: list[str]) -> None:
    parser = JobParser("ember saliency", __doc__, saliency, is_long=False)
    cases.add_flags(parser, "prompt", metrics=[*_METRICS, *cases.SITE_METRICS])
    parser.add("--method", "the score", choices=[*choices_of(saliency, "method"), _INTEGRATED])
    parser.add("--site", "where the gradient is taken")
    parser.add("--rule", "for the gradient, unless it is integrated")
    add = parser.group.add_argument
    about = "a prompt of the same length to integrate from. A row of --input may have its own"
    add("--baseline", metavar="TEXT", help=about)
    about = "of the integral (default: 32, or more until the scores add up)"
    add("--steps", type=at_least(1), metavar="N", help=about)
    about = "show only each prompt's N largest scores (default: every token, in order)"
    add("--top", type=at_least(1), metavar="N", help=about)
    reports.add_flags(parser, top=None)
    args = parser.parse_args(argv)
    model, sides, _ = cases.load(parser, args, _rows(parser, args))
    options, results, is_alone = parser.options(args, model), [], len(sides[0]) == 1
    if is_integrated := args.method == _INTEGRATED:
        del options["method"], options["rule"]
        options |= {"steps": args.steps, "progress": is_alone}
    shown = tqdm(sides[0], "scoring", unit="prompt", disable=is_alone, mininterval=2)
    for row, prompt in enumerate(shown):
        metric = cases.metric_of(args, [row])
        if is_integrated:
            results.append(integrated_gradients(model, prompt, metric, sides[1][row], **options))
        else:
            results.append(saliency(model, prompt, metric, **options))

    tables = dict(enumerate(map(_table, results)))
    for row, result in enumerate(results):
        print(f"Prompt {row}: {reports.headline(result)}")
        print(table_text(tables[row].largest("score", args.top) if args.top else tables[row]))
    for output, path in (("plot", args.plot), ("page", args.html)):
        if path and not is_alone:
            note(f"the {output} is of the first prompt")
    table = Table.joined(each.under("prompt", row) for row, each in tables.items())
    reports.write(args, model, results[0], lambda: _figures(results, args.site), table)
