"""`ember features`."""

import argparse
from pathlib import Path

import numpy as np

from ember.cli import prompt_flags, reports
from ember.cli.arguments import Parser, at_least, checked, number_list
from ember.research import FeatureSurvey, survey_features
from ember.research.jobs.top_examples import Example


def _parser() -> Parser:
    about = (
        "Measure how well a sparse autoencoder fits the model, and find the tokens on which its "
        "features are strongest."
    )
    parser = Parser("ember features", about, "ember features --sae SOURCE --input FILE [options]")
    group = parser.add_argument_group("text")
    add = group.add_argument
    about = "a prompt on each line, or JSON Lines or CSV"
    sources = prompt_flags.add_prompt(group, "")
    sources.add_argument("--input", type=Path, metavar="FILE", help=about)
    prompt_flags.add_input_format(group)
    add("--field", default="prompt", metavar="NAME", help="that holds the text (default: prompt)")
    about = "start each text with a BOS token (default: as the model does)"
    add("--add-bos", action=argparse.BooleanOptionalAction, help=about)
    about = "tokens read at a time (default: as in the SAE's training)"
    add("--window", type=at_least(2), metavar="N", help=about)
    add = parser.add_argument_group("features").add_argument
    about = "those to show, such as 7,100-120 (default: the strongest)"
    add("--features", type=checked(number_list), metavar="LIST", help=about)
    add("--top", type=at_least(1), default=10, metavar="N", help="how many of the strongest (10)")
    add("--examples", type=at_least(1), default=3, metavar="N", help="for each feature (3)")
    reports.add_flags(parser)
    return parser


def _print(survey: FeatureSurvey, examples: dict[int, list[Example]]) -> None:
    never, n_features = np.count_nonzero(survey.frequency == 0), len(survey.frequency)
    print(f"{survey.site} on {survey.n_tokens} token(s) of {survey.n_samples} sample(s)")
    print(f"L0 {survey.l0:.1f}, explained variance {survey.explained_variance:.3f}")
    print(f"{never} of {n_features} features were never active")
    table: list[reports.Row] = []
    for feature, found in examples.items():
        share = f"{survey.frequency[feature]:.2%}"
        for activation, sample, position, before, token, after in found:
            text = repr(f"{before}[[{token}]]{after}")
            table.append([feature, share, activation, sample, position, text])
        if not found:
            table.append([feature, share, 0.0, "-", "-", ""])
    reports.print_table(["feature", "active", "activation", "sample", "position", "text"], table)


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if len(args.sae or ()) != 1:
        parser.error("give one SAE, with --sae")
    if args.features:
        parser.forbid(args, "--top", "chooses features, and so does --features")
    if not args.input:
        parser.forbid(args, "--field --input-format", "needs --input")
    text = None if args.input else prompt_flags.read_prompt(args)
    if not args.input and not text:
        parser.error("give --input FILE, or the text with -p or --prompt-file, or pipe it in")
    model = reports.load(parser, args, args.input, args.prompt_file)
    settings = {name: vars(args)[name] for name in ("window", "add_bos", "field", "input_format")}
    survey = survey_features(
        model,
        args.input or [text],
        features=args.features,
        n_examples=args.examples,
        progress=True,
        **settings,
    )

    shown = args.features or [feature for [feature] in reports.largest(survey.largest, args.top)]
    examples = {feature: survey.examples(feature) for feature in shown}
    _print(survey, examples)
    header = ["feature", "frequency", *Example.__annotations__]
    rows = [
        [feature, float(survey.frequency[feature]), *example]
        for feature, found in examples.items()
        for example in found
    ]
    figures = {name: value for name, value in vars(survey).items() if not name.startswith("_")}
    figures["examples"] = [dict(zip(header, row, strict=True)) for row in rows]
    reports.save(args, model, figures | {"add_bos": args.add_bos}, header, rows, survey)
