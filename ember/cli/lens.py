"""`ember lens`."""

from itertools import groupby
from operator import attrgetter

from ember.cli import experiment_flags, prompt_flags, reports
from ember.cli.arguments import Parser, at_least, checked, index_list
from ember.research import logit_lens


def _positions(text: str) -> str | list[int]:
    return word if (word := text.strip().lower()) in ("last", "all") else index_list(text)


def main(argv: list[str]) -> None:
    parser = Parser("ember lens", "Show what the model would predict if it stopped at each layer.")
    prompt_flags.add_any_prompt(parser)
    add = parser.add_argument
    about = "last, all, or a list such as 3,5-8,-1 (default: last)"
    add("--positions", type=checked(_positions), default="last", metavar="LIST", help=about)
    add("--top", type=at_least(1), default=5, metavar="K", help="tokens in each cell (default: 5)")
    reports.add_flags(parser, experiment=True)
    args = parser.parse_args(argv)
    model, prompt, experiment = reports.load_for_prompt(parser, args)
    lens = logit_lens(model, prompt, args.positions, experiment)
    experiment_flags.report(experiment)

    table, rows, depths = [], [], {site: depth for depth, site in enumerate(lens.sites)}
    by_position = sorted(lens.top(args.top), key=lambda row: lens.positions.index(row.position))
    for (position, token, site), cell in groupby(
        by_position, attrgetter("position", "token", "site")
    ):
        best = [(row.rank, row.next_id, row.next_token, row.probability) for row in cell]
        shown = "  ".join(f"{word!r} {probability:.1%}" for *_, word, probability in best)
        table.append([position, repr(token), site, shown])
        rows += [[position, token, depths[site], *each] for each in best]
    reports.print_table(["position", "token", "site", "likeliest next"], table)
    header = ["position", "token", "layers_run", "rank", "next_id", "next_token", "probability"]
    entries = [dict(zip(header, row, strict=True)) for row in rows]
    reports.save(args, model, {"tokens": lens.tokens, "top": entries}, header, rows, lens)
