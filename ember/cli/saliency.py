"""`ember saliency`: how much each token of a prompt matters, by gradients."""

from collections.abc import Iterator
from typing import Any

from ember.cli import cases, experiment_flags, reports
from ember.cli.arguments import Parser, at_least, note, underscored
from ember.experiments import Job
from ember.formats.json_files import Json
from ember.formats.rows import Row
from ember.research import Saliency, integrated_gradients, saliency
from ember.research.estimates import RULES
from ember.research.progress import progress_bar
from ember.research.token_scores import METHODS

_FIELDS, _INTEGRATED = ("prompt",), "integrated_gradients"


def _parser() -> Parser:
    parser = Parser("ember saliency", "Score each token of a prompt by the gradient of a metric.")
    cases.add_flags(parser, _FIELDS, kl=False)
    add = parser.add_argument_group("scores").add_argument
    methods = (*METHODS, _INTEGRATED)
    about = f"{', '.join(methods)} (default: the first)"
    add(
        "--method",
        type=underscored,
        choices=methods,
        default=methods[0],
        metavar="NAME",
        help=about,
    )
    about = "where the gradient is taken (default: 0:before_layer, the embeddings)"
    add("--site", default="0:before_layer", metavar="SITE", help=about)
    about = "for the gradient, unless it is integrated (default: exact)"
    add("--rule", type=str.lower, choices=RULES, default="exact", help=about)
    about = (
        "the prompt of the same length that integrated gradients start from. A row of --input may "
        "have its own, in the field baseline"
    )
    add("--baseline", metavar="TEXT", help=about)
    about = "of the integral (default: 32, or more until the scores add up)"
    add("--steps", type=at_least(1), metavar="N", help=about)
    about = "show only each prompt's N largest scores (default: every token, in order)"
    add("--top", type=at_least(1), metavar="N", help=about)
    reports.add_flags(parser, experiment=True)
    return parser


def _with_baseline(record: Row, shared: str | None) -> Row:
    has_its_own = record.get("baseline") is not None
    if has_its_own and shared is not None:
        raise record.error("it has a baseline, and --baseline is another: give only one")
    if not has_its_own and shared is None:
        raise record.error(
            "it has no baseline, which integrated gradients need: give a prompt of the same length "
            "as --baseline, or in the field baseline"
        )
    return record if has_its_own else record._replace(fields={**record.fields, "baseline": shared})


def _rows(results: list[Saliency]) -> Iterator[reports.Row]:
    for number, each in enumerate(results):
        for at, cells in enumerate(zip(each.tokens, each.labels, each.scores, strict=True)):
            yield [number, at, *cells[:2], float(cells[2])]


def _figures(results: list[Saliency]) -> Json:
    return {
        "method": results[0].method,
        "metric": results[0].metric,
        "tokens": [each.tokens for each in results],
        "labels": [each.labels for each in results],
        "scores": [each.scores.tolist() for each in results],
        "values": [each.value for each in results],
    }


def _print(result: Saliency, number: int, top: int | None) -> None:
    line = f"Prompt {number}: {result.metric} {result.value:.3f}"
    if result.baseline_value is not None:
        line += f", at the baseline {result.baseline_value:.3f}"
        line += f"; the scores add up to {result.scores.sum():.3f}"
    print(line)
    chosen = [at for [at] in reports.largest(result.scores, top)] if top else None
    rows = (
        [at, repr(result.labels[at]), result.scores[at]]
        for at in chosen or range(len(result.tokens))
    )
    reports.print_table(["position", "token", "score"], rows)


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    integrated = args.method == _INTEGRATED
    if not integrated and (args.baseline is not None or args.steps):
        parser.error(f"--baseline and --steps need --method {_INTEGRATED}")
    if integrated and args.rule != "exact":
        parser.error("integrated gradients add up only with --rule exact")
    records = cases.records(parser, args, _FIELDS)
    if args.save and len(records) > 1:
        parser.error(f"--save takes the scores of one prompt, but --input has {len(records)}")
    if integrated:
        records = [_with_baseline(record, args.baseline) for record in records]
    model = reports.load(parser, args, args.input)
    given = cases.tokenized(model, args, records, [*_FIELDS, "baseline"] if integrated else _FIELDS)
    prompts, baselines = given.prompts[0], given.prompts[-1]
    experiment = experiment_flags.experiment_of(args, model)
    settings: dict[str, Any] = {"site": args.site}
    settings |= {"steps": args.steps} if integrated else {"rule": args.rule}

    options: dict[str, Any] = settings | {"experiment": experiment}
    results, alone = [], len(prompts) == 1
    with progress_bar(not (integrated and alone), "scoring", len(prompts), "prompt") as bar:
        for number, prompt in enumerate(prompts):
            metric = given.metric_of(number)
            if integrated:
                baseline = baselines[number]
                found = integrated_gradients(
                    model, prompt, metric, baseline, progress=alone, **options
                )
            else:
                found = saliency(model, prompt, metric, args.method, **options)
            results.append(found)
            bar.update(1)

    for number, result in enumerate(results):
        _print(result, number, args.top)
    if args.plot and not alone:
        note("the plot is of the first prompt")
    if args.html and not alone:
        note("the page is of the first prompt")
    figures = settings | given.answers | _figures(results)
    figures["experiment"] = Job(model, experiment).describe()
    if integrated:
        figures["steps"] = max(each.origin.settings["steps"] for each in results)
        figures["baseline_tokens"] = baselines
        figures["baseline_values"] = [each.baseline_value for each in results]
    header = ["prompt", "position", "id", "token", "score"]
    reports.save(args, model, figures, header, _rows(results), results[0])
