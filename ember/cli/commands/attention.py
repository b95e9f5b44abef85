"""Show where heads attend.

The table is for the prompt's last token.
"""

from ember.cli import reports
from ember.cli.arguments import checked
from ember.cli.flags import prompts
from ember.cli.flags.jobs import JobParser
from ember.cli.json_report import fields_of
from ember.display.tables import largest
from ember.research import attention_patterns


def _heads(text: str) -> list[int | tuple[int, int]]:
    items = [item.partition(".") for item in text.replace(",", " ").split()]
    if not items or not all(a.isdecimal() and (b.isdecimal() or not dot) for a, dot, b in items):
        raise ValueError(f"expected layers or LAYER.HEAD pairs, such as 4.11,5, not {text!r}")
    return [(int(layer), int(head)) if dot else int(layer) for layer, dot, head in items]


def main(argv: list[str]) -> None:
    parser = JobParser("ember attention", __doc__, attention_patterns, is_long=False)
    prompts.add_any_prompt(parser)
    about = "LAYER.HEAD, or a layer for all of its heads: 4.11,5"
    parser.add("--heads", about, type=checked(_heads), required=True, metavar="LIST")
    reports.add_flags(parser, top=None)
    args = parser.parse_args(argv)
    prompt, model = prompts.require_prompt(parser, args), reports.load(args)
    result = attention_patterns(model, prompt, **parser.options(args, model))

    labels, rows, listed = result.labels, [], []
    for (layer, head), cells in result.patterns.items():
        most = (f"{labels[k]!r} at {k} {cells[-1, k]:.0%}" for k in largest(cells[-1], 3))
        rows.append([layer, head, "  ".join(most)])
        listed.append({"layer": layer, "head": head, "pattern": cells})
    reports.print_table(["layer", "head", f"{labels[-1]!r} attends most to"], rows)
    reports.write(args, model, result, lambda: fields_of(result) | {"patterns": listed})
