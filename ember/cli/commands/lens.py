"""Show the logit lens, or a Jacobian or tuned lens.

That is what the model would predict if it stopped at each layer.
"""

from itertools import groupby

from ember.cli import reports
from ember.cli.arguments import checked, position_list
from ember.cli.flags import prompts
from ember.cli.flags.jobs import JobParser
from ember.display.tables import Table
from ember.research import load_lens, logit_lens


def _positions(text: str) -> object:
    return word if (word := text.strip().lower()) in ("last", "all") else position_list(text)


def main(argv: list[str]) -> None:
    parser = JobParser("ember lens", __doc__, logit_lens, is_long=False)
    prompts.add_any_prompt(parser)
    about = "last, all, a list such as 3,5-8,-1, a slice such as 3:, or a role such as user"
    parser.add("--positions", about, type=checked(_positions), metavar="LIST")
    about = "a Jacobian or tuned lens: a file, a folder, or a hub name such as owner/repo:lens.pt"
    parser.group.add_argument("--lens", metavar="SOURCE", help=about)
    about = "accept a lens that was fitted on another model of this width"
    parser.add("--any-model", about, action="store_true")
    reports.add_flags(parser, top=5, listed="tokens in each cell")
    args = parser.parse_args(argv)
    prompt = prompts.require_prompt(parser, args)
    through = None if args.lens is None else load_lens(args.lens)
    model = reports.load(args)
    lens = logit_lens(model, prompt, lens=through, **parser.options(args, model))

    top, lines = sorted(lens.top(args.top), key=lambda row: lens.positions.index(row.position)), []
    for place, cell in groupby(top, lambda row: (row.position, row.token, row.site)):
        lines.append([*place, "  ".join(f"{c.next_token!r} {c.probability:.1%}" for c in cell)])
    reports.print_table(["position", "token", "site", "likeliest next"], lines)
    entries = [row._asdict() | {"layers_run": lens.sites.index(row.site)} for row in top]
    table = Table.of_rows(list(entries[0]), (list(each.values()) for each in entries))
    used = {key: x for key, x in lens.origin.settings.items() if key == "lens"}
    reports.write(args, model, lens, lambda: {"tokens": lens.tokens, **used, "top": entries}, table)
