"""Prompts with their answers: one from flags, or many from a file."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import ember
from ember.cli.arguments import Parser, note
from ember.cli.prompt_flags import add_input_format
from ember.errors import EmberError, warn
from ember.formats.records import Record, read_records
from ember.research import Metric, kl_divergence, logit_difference
from ember.research.metrics import token_of
from ember.research.prompts import require_pair

_ANSWERS = ("right", "wrong")
_PROMPT_HELP = {
    "prompt": "the text that an answer would follow",
    "clean": "a prompt that leads to the right answer",
    "corrupt": "one of the same length that does not",
}


class Cases(NamedTuple):
    #: For each of the prompt fields, every row's tokens.
    prompts: list[list[list[int]]]
    metric: Metric
    answers: dict[str, list[int]]


def add_flags(parser: Parser, fields: Sequence[str], *, kl: bool) -> None:
    group = parser.add_argument_group("prompts: one from flags, or many from a file")
    add = group.add_argument
    for field in fields:
        add(*["-p"] * (field == "prompt"), f"--{field}", metavar="TEXT", help=_PROMPT_HELP[field])
    for field in _ANSWERS:
        add(f"--{field}", metavar="TOKEN", help=f"the {field} answer")
    columns = ", ".join([*fields, *_ANSWERS])
    add("--input", type=Path, metavar="FILE", help=f"JSON Lines or CSV with the fields {columns}")
    add_input_format(group)
    add("--exact-answers", action="store_true", help="never put a space before an answer")
    if kl:
        add(
            "--metric",
            type=str.lower,
            choices=("logit-difference", "kl"),
            help="default: the first",
        )
    parser.set_defaults(metric=None)


def records(parser: Parser, args: argparse.Namespace, fields: Sequence[str]) -> list[Record]:
    needed = [*fields, *(() if args.metric == "kl" else _ANSWERS)]
    given = {name: vars(args)[name] for name in needed if vars(args)[name] is not None}
    if len(given) != (0 if args.input else len(needed)):
        parser.error(f"give either --input FILE or all of --{', --'.join(needed)}")
    if args.metric == "kl" and (args.right, args.wrong) != (None, None):
        warn("--metric kl ignores --right and --wrong: leave out either it or them")
    if args.input:
        return list(read_records(args.input, needed, args.input_format))
    return [Record(1, "the flags", given)]


def _answers(model: ember.Model, record: Record, prompt: str, exact: bool) -> Iterator[int]:
    for field in _ANSWERS:
        answer = record.text(field)
        # Spreadsheets and people drop the space that begins most words' tokens.
        spaced = answer[0].isalnum() and ord(answer[0]) < 0xE00 and not prompt[-1].isspace()
        try:
            yield token_of(model, " " * (spaced and not exact) + answer, model.info.vocab_size)
        except EmberError as error:
            raise record.error(error) from error


def tokenized(
    model: ember.Model, args: argparse.Namespace, rows: list[Record], fields: Sequence[str]
) -> Cases:
    """Two fields are a pair, which must have one length."""
    prompts, answers = [], []
    for record in rows:
        texts = [record.text(field) for field in fields]
        try:
            prompts.append([model.encode(text) for text in texts])
            require_pair(model, prompts[-1][0], prompts[-1][-1])
        except EmberError as error:
            raise record.error(error) from error
        if args.metric != "kl":
            answers.append(list(_answers(model, record, texts[0], args.exact_answers)))
    by_field = [list(column) for column in zip(*prompts, strict=True)]
    if not answers:
        return Cases(by_field, kl_divergence(), {})
    right, wrong = map(list, zip(*answers, strict=True))
    first = "{!r} minus {!r}".format(*model.tokenizer.labels(answers[0]))
    note(f"the logit difference is {first}" + ", and so on" * (len(rows) > 1))
    return Cases(by_field, logit_difference(right, wrong), {"right": right, "wrong": wrong})
