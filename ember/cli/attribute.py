"""`ember attribute`."""

from collections.abc import Iterator

import numpy as np

from ember.cli import cases, experiment_flags, reports
from ember.cli.arguments import Parser, at_least
from ember.research import Attribution, direct_attribution


def _parts(result: Attribution) -> Iterator[tuple[list[object], np.ndarray]]:
    """Each part's name, layer and head, and its value for each prompt."""
    yield ["embedding", "", ""], result.embedding
    for layer, head in np.argwhere(~np.isnan(result.heads[0])).tolist():
        yield ["head", layer, head], result.heads[:, layer, head]
    for layer, values in enumerate(result.mlps.T):
        yield ["mlp", layer, ""], values
    yield ["other", "", ""], result.other
    if result.edits.any():
        yield ["edits", "", ""], result.edits


def main(argv: list[str]) -> None:
    about = "Split a logit difference into what each head and MLP adds to it directly."
    parser, fields = Parser("ember attribute", about), ("prompt",)
    cases.add_flags(parser, fields, kl=False, other_metrics=False)
    parser.add_argument("--top", type=at_least(1), default=10, metavar="N", help="rows shown (10)")
    reports.add_flags(parser, experiment=True)
    args = parser.parse_args(argv)
    records = cases.records(parser, args, fields)
    model = reports.load(parser, args, args.input)
    [prompts], metric, answers = cases.tokenized(model, args, records, fields)
    experiment = experiment_flags.experiment_of(args, model)
    result = direct_attribution(model, prompts, metric, experiment, progress=True)
    experiment_flags.report(experiment)

    parts = list(_parts(result))
    print(f"Mean logit difference of {len(prompts)} prompt(s): {result.total.mean():.3f}")
    largest = sorted(parts, key=lambda part: -abs(part[1].mean()))[: args.top]
    table = ([*place, values.mean()] for place, values in largest)
    reports.print_table(["part", "layer", "head", "adds"], table)
    rows = ([i, *place, float(values[i])] for i in range(len(prompts)) for place, values in parts)
    figures = {"tokens": prompts} | answers | vars(result)
    reports.save(args, model, figures, ["prompt", "part", "layer", "head", "value"], rows, result)
