"""Fit a Jacobian lens, for `ember lens --lens`.

Each prompt takes one backward pass for each coordinate of the stream, so give a long fit a
--checkpoint. --save keeps the lens with its prompts, and --export writes it for other tools.
"""

from ember.api.access import reader_of
from ember.cli import reports
from ember.cli.arguments import at_least, checked, index_list, output_file
from ember.cli.flags import prompts
from ember.cli.flags.jobs import JobParser
from ember.formats.rows import read_rows
from ember.research import fit_lens


def main(argv: list[str]) -> None:
    parser = JobParser("ember fit-lens", __doc__, fit_lens)
    parser.usage = "ember fit-lens -m MODEL --input FILE --save LENS.json [options]"
    prompts.add_texts(parser.group)
    parser.group.add_argument("--field", metavar="NAME", help="the field that holds the prompt")
    prompts.add_form(parser.group)
    about = "such as 0,4-7 (default: all but the last)"
    parser.add("--layers", about, type=checked(index_list), metavar="LIST")
    parser.add("--max-tokens", "cut each prompt to so many", type=at_least(2), metavar="N")
    parser.add("--skip-first", "positions that do not count", type=at_least(0), metavar="N")
    about = "the matrices as a .pt file, which TransformerLens reads too"
    parser.group.add_argument("--export", type=output_file(".pt"), metavar="FILE", help=about)
    reports.add_flags(parser, top=None)
    args = parser.parse_args(argv)
    if not (args.save or args.export):
        parser.error("the lens would be lost: give --save FILE.json or --export FILE.pt")
    form, field = prompts.form_of(args), args.field or "prompt"
    if args.input:
        rows, model = read_rows(args.input, [field], args.input_format), reports.load(args)
        given = [reader_of(model).row(row, field, form, any_length=True).ids for row in rows]
    else:
        parser.forbid(args, "--field --input-format", "needs --input")
        if (text := prompts.read_prompt(args)) is None:
            parser.error("give --input FILE, or the text with -p or --prompt-file, or pipe it in")
        model = reports.load(args)
        given = [reader_of(model).one(form.prompt_of(text), any_length=True).ids]
    lens = fit_lens(model, given, **parser.options(args, model))
    if args.export:
        lens.export(args.export)
    reports.finish(args, model, lens)
