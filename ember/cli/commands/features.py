"""Survey a sparse autoencoder's fit and its features.

It measures how well the SAE fits the model, and finds the tokens on which each feature is
strongest.
"""

import argparse
from typing import Any

from ember.cli import reports
from ember.cli.arguments import at_least, checked, number_list
from ember.cli.flags import prompts
from ember.cli.flags.jobs import JobParser
from ember.cli.json_report import fields_of
from ember.display.tables import LINK, Table
from ember.research import SAE, FeatureSurvey, survey_features

_EXAMPLE = ("activation", "sample", "position", "before", "token", "after")


def _print(survey: FeatureSurvey, shown: list[int], sae: SAE) -> None:
    print(reports.headline(survey))
    rows: list[list[object]] = []
    for feature in shown:
        start, examples = [feature, f"{survey.frequency[feature]:.2%}"], survey.examples(feature)
        for activation, sample, position, before, token, after in examples:
            rows.append([*start, activation, sample, position, repr(f"{before}[[{token}]]{after}")])
        if not examples:
            rows.append([*start, 0.0, None, None, ""])
    reports.print_table(["feature", "active", "activation", "sample", "position", "text"], rows)
    if sae.neuronpedia_id:
        print()
        reports.print_table(["feature", LINK], ([x, sae.neuronpedia_url(x)] for x in shown))


def main(argv: list[str]) -> None:
    parser = JobParser("ember features", __doc__, survey_features)
    parser.usage = "ember features --sae SOURCE --input FILE [options]"
    count = {"type": at_least(1), "metavar": "N"}
    prompts.add_texts(parser.group)
    parser.add("--field", "the field that holds the text", metavar="NAME")
    about = "start each text with a BOS token (default: as the model does)"
    parser.add("--add-bos", about, action=argparse.BooleanOptionalAction)
    about = "tokens read at a time (default: as in the SAE's training)"
    parser.add("--window", about, type=at_least(2), metavar="N")
    parser.add("--layer", "which one, of a set of transcoders", type=int, metavar="L")
    about = "those to show, such as 7,100-120 (default: the strongest)"
    parser.add("--features", about, type=checked(number_list), metavar="LIST")
    parser.add("--examples", "for each feature", dest="n_examples", default=3, **count)
    reports.add_flags(parser, listed="how many of the strongest features")
    args = parser.parse_args(argv)
    if len(args.sae or ()) != 1:
        parser.error("give one SAE, with --sae")
    if args.features:
        parser.forbid(args, "--top", "chooses features, and so does --features")
    if not args.input:
        parser.forbid(args, "--field --input-format", "needs --input")
    text = None if args.input else prompts.read_prompt(args)
    if not args.input and not text:
        parser.error("give --input FILE, or the text with -p or --prompt-file, or pipe it in")
    model = reports.load(args)
    options = parser.options(args, model) | {"input_format": args.input_format}
    survey = survey_features(model, args.input or [text], **options)

    shown = args.features or [row.feature for row in survey.top(args.top)]
    [sae] = (each for each in model.saes if each.layer == survey.site.layer)
    _print(survey, shown, sae)
    header = ["feature", "frequency", *_EXAMPLE]
    rows: list[list[Any]]
    rows = [[f, float(survey.frequency[f]), *each] for f in shown for each in survey.examples(f)]
    if sae.neuronpedia_id:
        header, rows = [*header, LINK], [[*row, sae.neuronpedia_url(row[0])] for row in rows]
    examples = [dict(zip(header, row, strict=True)) for row in rows]
    figures = fields_of(survey) | {"examples": examples, "add_bos": args.add_bos}
    reports.write(args, model, survey, lambda: figures, Table.of_rows(header, rows))
