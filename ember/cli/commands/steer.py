"""Steer a prompt at several strengths, side by side.

The steering vector is made from pairs of prompts, or is loaded from a file.
"""

import argparse
import shutil
import textwrap
from itertools import zip_longest
from pathlib import Path

import ember
from ember.api.access import reader_of
from ember.cli import reports
from ember.cli.arguments import (
    Parser,
    at_least,
    checked,
    index_list,
    note,
    output_file,
    position_list,
)
from ember.cli.flags import prompts, sampling
from ember.display import Table
from ember.errors import EmberError, finite_number, indices_in
from ember.formats.control_vectors import holds_control_vector
from ember.formats.output import check_apart, check_writable
from ember.formats.rows import Row, read_rows
from ember.research import ControlVector, steering_vector, strength_sweep

_SIDES = ("positive", "negative")
_NARROWEST = 24  # A completion gets at least this many of the terminal's columns.


def _strengths(text: str) -> list[float]:
    return [finite_number("a strength", float(item)) for item in text.split(",")]


def _parser() -> Parser:
    parser = Parser("ember steer", __doc__)
    group = parser.add_argument_group("the vector: from one pair, from many, or from a file")
    add = group.add_argument
    for side in _SIDES:
        add(f"--{side}", metavar="TEXT", help=f"a prompt for the {side} side")
    add("--input", type=Path, metavar="FILE", help="JSON Lines or CSV: positive, negative")
    prompts.add_input_format(group)
    add("--vector", type=Path, metavar="FILE", help="a control-vector GGUF, such as llama.cpp's")
    about = "such as 6 or 10-14 (default: the middle one, or all of a file's)"
    add("--layers", type=checked(index_list), metavar="LIST", help=about)
    about = "each prompt's mean is over these, such as assistant or 3: (default: its last)"
    add("--positions", type=checked(position_list), metavar="LIST", help=about)
    about = "write the vector as a control-vector GGUF"
    add("--save-vector", type=output_file(".gguf"), metavar="FILE", help=about)
    group = parser.add_argument_group("generation")
    add = group.add_argument
    prompts.add_any_prompt(group)
    about = "what the vector is multiplied by (default: -1,0,1)"
    add("--strengths", type=checked(_strengths), default=[-1, 0, 1], metavar="LIST", help=about)
    add("-n", "--max-tokens", type=at_least(1), default=32, metavar="N", help="default: 32")
    sampling.add_to(parser)
    reports.add_flags(parser, plot=False, top=None)
    return parser


def _vector(args: argparse.Namespace, model: ember.Model) -> ControlVector:
    if args.vector:
        vector = ControlVector.load(args.vector)
        layers = args.layers and indices_in("layer", args.layers, model.info.n_layers)
        return vector.of_layers(layers)
    reader, form = reader_of(model), prompts.form_of(args)
    rows = [Row(1, "the flags", vars(args))]
    if args.input:
        rows = list(read_rows(args.input, _SIDES, args.input_format))
    sides = [[reader.row(row, side, form).ids for row in rows] for side in _SIDES]
    return steering_vector(
        model, sides[0], sides[1], args.layers, positions=args.positions, progress=True
    )


def _print_side_by_side(texts: dict[str, str]) -> None:
    room = shutil.get_terminal_size().columns
    across = max(1, min(len(texts), (room + 3) // (_NARROWEST + 3)))
    width = max(_NARROWEST, (room + 3) // across - 3)
    columns = [
        [title, "-" * width, *(w for line in text.splitlines() for w in textwrap.wrap(line, width))]
        for title, text in texts.items()
    ]
    for first in range(0, len(columns), across):
        if first:
            print()
        for cells in zip_longest(*columns[first : first + across], fillvalue=""):
            print(" | ".join(cell.ljust(width) for cell in cells).rstrip())


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    pair = [args.positive is not None, args.negative is not None]
    sources = [all(pair), bool(args.input), bool(args.vector)]
    if sources.count(True) != 1 or pair[0] != pair[1]:
        parser.error("give --positive and --negative, or --input FILE, or --vector FILE")
    form, text = prompts.form_of(args), prompts.read_any_prompt(args)
    if text is None and (args.json or args.csv or args.html or args.save or not args.save_vector):
        parser.error("give a prompt to steer with -p, or only make the vector with --save-vector")
    if not args.input:
        parser.forbid(args, "--input-format", "needs --input")
    if args.vector:
        parser.forbid(args, "--positions", "says how a vector is made, and --vector loads one")
    if text is None:
        generating = f"--strengths --max-tokens {sampling.STEPS} --temperature"
        parser.forbid(args, generating, "needs a prompt: the saved vector has strength 1")
    sampler = sampling.chain_of(parser, args)
    if args.save_vector:
        if 0 in (args.layers or ()):
            raise EmberError("a control-vector file cannot hold a direction for layer 0")
        check_writable(args.save_vector, holds_control_vector(args.save_vector))
        check_apart([args.save_vector], [args.input, args.vector, args.prompt_file, args.messages])
    model = reports.load(args)
    vector = _vector(args, model)
    if args.save_vector:
        vector.save(args.save_vector)
        note(f"wrote {args.save_vector}")
    if text is None:
        return

    prompt = form.prompt_of(text)
    options = {"max_tokens": args.max_tokens, "sampler": sampler}
    results = strength_sweep(model, prompt, vector, args.strengths, progress=True, **options)
    seed = next(iter(results.values())).seed
    if args.seed is None and args.temperature:
        note(f"sampled with --seed {seed}")
    _print_side_by_side({f"strength {key:g}": done.text for key, done in results.items()})
    listed = [{"strength": k, "text": v.text, "tokens": v.tokens} for k, v in results.items()]
    own = {"prompt": text, "seed": seed, "layers": list(vector.directions), "completions": listed}
    texts = Table.of(strength=results, text=[done.text for done in results.values()])
    reports.write(args, model, results, lambda: own, texts)
