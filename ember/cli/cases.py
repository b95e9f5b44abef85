"""Prompts with their answers: one from flags, or many from a file."""

import argparse
import re
import textwrap
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import ember
from ember.api.model import reader_of
from ember.api.prompts import Answer
from ember.api.reader import Reader
from ember.cli import prompt_flags
from ember.cli.arguments import Parser, note
from ember.errors import is_many, naming
from ember.experiments import PerPrompt
from ember.formats.prompt_fields import parse_ids
from ember.formats.rows import Row, read_rows
from ember.research import (
    Metric,
    kl_divergence,
    log_probability,
    logit_difference,
    loss,
    probability_difference,
)
from ember.text.encoded import Encoded

_ANSWERS = ("right", "wrong")
# The answers that each metric needs.
_METRICS = {
    "logit-difference": _ANSWERS,
    "probability-difference": _ANSWERS,
    "log-probability": ("right",),
    "loss": (),
    "kl": (),
}
_SET_MEMBER = re.compile(r"[^\s,]+")
_PROMPT_FLAGS = {
    "prompt": (["-p", "--prompt"], "the text that an answer would follow"),
    "clean": (["--clean"], "a prompt that leads to the right answer"),
    "corrupt": (["--corrupt"], "one of the same length that does not"),
}


class Cases(NamedTuple):
    #: For each of the prompt fields, every row's tokens.
    prompts: list[list[list[int]]]
    metric: Metric
    #: For each answer's field, every row's id for a logit difference, or else its list of ids.
    answers: dict[str, list[Any]]

    def metric_of(self, row: int) -> Metric:
        """For a job that takes one prompt at a time."""
        own = {field: [column[row]] for field, column in self.answers.items()}
        return _metric_for(own) if own else self.metric


def _metric_for(answers: dict[str, list[Any]]) -> Metric:
    if "wrong" not in answers:
        return log_probability(PerPrompt(answers["right"]))
    if is_many(answers["right"][0]):
        return probability_difference(PerPrompt(answers["right"]), PerPrompt(answers["wrong"]))
    return logit_difference(answers["right"], answers["wrong"])


def add_flags(
    parser: Parser, fields: Sequence[str], *, kl: bool, other_metrics: bool = True
) -> None:
    """With `other_metrics` there is a choice beside the logit difference. `kl` is part of it."""
    group = parser.add_argument_group("prompts: one from flags, or many from a file")
    add = group.add_argument
    for flags, about in (_PROMPT_FLAGS[field] for field in fields):
        add(*flags, metavar="TEXT", help=about)
    for field in _ANSWERS:
        add(f"--{field}", metavar="TEXT", help=f"the {field} answer")
    columns = ", ".join([*fields, *_ANSWERS])
    add("--input", type=Path, metavar="FILE", help=f"JSON Lines or CSV with the fields {columns}")
    prompt_flags.add_input_format(group)
    prompt_flags.add_form(group)
    prompt_flags.add_exact_answers(group)
    if other_metrics:
        names = [name for name in _METRICS if kl or name != "kl"]
        about = f"{', '.join(names)} (default: the first)"
        add("--metric", type=_metric_name, choices=names, metavar="NAME", help=about)
    parser.set_defaults(metric="logit-difference")


def _metric_name(text: str) -> str:
    return text.lower().replace("_", "-")


def records(parser: Parser, args: argparse.Namespace, fields: Sequence[str]) -> list[Row]:
    needed = [*fields, *_METRICS[args.metric]]
    given = {name: vars(args)[name] for name in needed if vars(args)[name] is not None}
    if len(given) != (0 if args.input else len(needed)):
        parser.error(f"give either --input FILE or all of --{', --'.join(needed)}")
    unread = [f"--{name}" for name in _ANSWERS if name not in needed]
    unread += [] if _METRICS[args.metric] else ["--exact-answers"]
    parser.forbid(args, " ".join(unread), f"is not read by --metric {args.metric}")
    if args.input:
        return list(read_rows(args.input, needed, args.input_format))
    parser.forbid(args, "--input-format", "needs --input")
    return [Row(1, "the flags", given)]


def _answers_in(record: Row, field: str, prompt: Encoded, args: argparse.Namespace) -> list[Answer]:
    """The one answer in a field, or for a probability difference each token of its set."""
    is_set, value = args.metric == "probability-difference", record.get(field)
    if is_many(value):
        return list(value) if is_set else [list(value)]
    text = record.text(field)
    texts = _SET_MEMBER.findall(text) if is_set else [text]
    if args.ids:
        with naming(f"{record.where}: {field}"):
            return list(parse_ids(text)) if is_set else [parse_ids(text)]
    if prompt.ends_in_text or args.exact_answers or not all(map(str.isdecimal, texts)):
        return list(texts)
    if isinstance(value, str):
        raise record.error(
            f"{field}: after a prompt of ids, {text!r} could be an id or a text. For an id, give "
            "--ids or a JSON number. For a text, give --exact-answers"
        )
    return [int(text)]


def _case(
    reader: Reader, args: argparse.Namespace, record: Row, fields: Sequence[str]
) -> tuple[list[list[int]], dict[str, list[int]]]:
    """A row's prompts, and for each answer's field the ids of its answer or of its set."""
    prompts = [reader.row(record, field, prompt_flags.form_of(args)) for field in fields]
    given = {name: _answers_in(record, name, prompts[0], args) for name in _METRICS[args.metric]}
    single, listed = args.metric != "log-probability", list(chain.from_iterable(given.values()))
    with naming(record.where):
        reader.require_pair(prompts[0].ids, prompts[-1].ids)
        ids, found = reader.answered(prompts, listed, single=single, exact=args.exact_answers)
    each = iter(found)
    answers = {
        name: list(chain.from_iterable(islice(each, len(own)))) for name, own in given.items()
    }
    for name, own in answers.items():
        if not own:
            raise record.error(f"the field {name!r} is missing or empty")
    return ids, answers


def tokenized(
    model: ember.Model, args: argparse.Namespace, rows: list[Row], fields: Sequence[str]
) -> Cases:
    """Two fields are a pair, which must have one length."""
    reader = reader_of(model)
    cases = [_case(reader, args, record, fields) for record in rows]
    by_field = [[prompts[index] for prompts, _ in cases] for index in range(len(fields))]
    answers: dict[str, list[Any]] = {
        name: [own[name] for _, own in cases] for name in _METRICS[args.metric]
    }
    if not answers:
        return Cases(by_field, loss() if args.metric == "loss" else kl_divergence(), {})
    sides = (reader.shown(each[0]) for each in answers.values())
    said = " minus ".join(textwrap.shorten(side, 60) if len(side) > 60 else side for side in sides)
    if args.metric == "logit-difference":
        answers = {field: [token for [token] in column] for field, column in answers.items()}
    metric, more = _metric_for(answers), ", and so on" if len(rows) > 1 else ""
    note(f"the {metric.name} is {'' if 'wrong' in answers else 'of '}{said}{more}")
    return Cases(by_field, metric, answers)
