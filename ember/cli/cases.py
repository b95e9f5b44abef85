"""Prompts with their answers: one from flags, or many from a file."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ember
from ember.cli import prompt_flags
from ember.cli.arguments import Parser, note
from ember.errors import EmberError, check_ids, is_many, warn
from ember.experiments import PerPrompt
from ember.formats.prompt_fields import GivenPrompt, is_conversation, parse_ids
from ember.formats.records import Record, read_records
from ember.research import (
    Metric,
    kl_divergence,
    log_probability,
    logit_difference,
    loss,
    probability_difference,
)
from ember.research.metrics import token_of
from ember.research.prompts import require_pair
from ember.text.words import in_a_word, needs_a_space

_ANSWERS = ("right", "wrong")
# The answers that each metric needs.
_METRICS = {
    "logit-difference": _ANSWERS,
    "probability-difference": _ANSWERS,
    "log-probability": ("right",),
    "loss": (),
    "kl": (),
}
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
    add("--exact-answers", action="store_true", help="never put a space before an answer")
    if other_metrics:
        names = [name for name in _METRICS if kl or name != "kl"]
        about = f"{', '.join(names)} (default: the first)"
        add("--metric", type=_metric_name, choices=names, metavar="NAME", help=about)
    parser.set_defaults(metric="logit-difference")


def _metric_name(text: str) -> str:
    return text.lower().replace("_", "-")


def records(parser: Parser, args: argparse.Namespace, fields: Sequence[str]) -> list[Record]:
    needed = [*fields, *_METRICS[args.metric]]
    given = {name: vars(args)[name] for name in needed if vars(args)[name] is not None}
    if len(given) != (0 if args.input else len(needed)):
        parser.error(f"give either --input FILE or all of --{', --'.join(needed)}")
    if unused := [name for name in _ANSWERS if name not in needed and vars(args)[name] is not None]:
        ignored = " and ".join(f"--{name}" for name in unused)
        warn(f"--metric {args.metric} ignores {ignored}: leave out one or the other")
    if args.input:
        return list(read_records(args.input, needed, args.input_format))
    return [Record(1, "the flags", given)]


def _doubt_the_join(model: ember.Model, prompt: list[Any], answer: str) -> None:
    if is_conversation(prompt):
        if prompt[-1].get("role") == "assistant":
            warn(
                "the last message is the assistant's, so the answer follows its closed turn. To go "
                "on with that message's text, give the ids; --exact-answers keeps this reading"
            )
        return
    [last] = model.tokenizer.labels(prompt[-1:])
    if answer.isdecimal():
        warn(
            "an answer that is a number is read as text, though its prompt is ids. For an id, give "
            "--ids or a list such as [504]; --exact-answers keeps this reading"
        )
    elif in_a_word(last[-1:]) and needs_a_space(last, answer):
        warn(
            "an answer after ids gets no space, so it goes on with the prompt's last word. Write "
            "the space, or accept this with --exact-answers"
        )


def _answer_ids(
    model: ember.Model, args: argparse.Namespace, prompt: GivenPrompt, answer: object
) -> list[int]:
    size = model.info.vocab_size
    if not isinstance(answer, str):
        return check_ids(answer, size)
    if args.ids:
        return check_ids(parse_ids(answer), size)
    if not isinstance(prompt, str):
        if not args.exact_answers:
            _doubt_the_join(model, prompt, answer)
        return model.tokenizer.encode_continuation(answer)
    if not args.exact_answers and needs_a_space(prompt, answer):
        answer = f" {answer}"  # Spreadsheets and people drop the space that begins a word's token.
    if args.metric == "log-probability":
        return model.tokenizer.encode_continuation(answer)
    return [token_of(model, answer, size)]


def _answer_set(
    model: ember.Model, args: argparse.Namespace, prompt: GivenPrompt, given: Any
) -> list[int]:
    """Text is cut at commas and spaces. A list holds a text or an id for each token."""
    if isinstance(given, str):
        given = parse_ids(given) if args.ids else given.replace(",", " ").split()
    ids = []
    for each in given:
        own = _answer_ids(model, args, prompt, each if isinstance(each, str) else [each])
        if len(own) != 1:
            raise EmberError(f"{each!r} must be one token, but it is {model.tokenizer.labels(own)}")
        ids += own
    if not ids:
        raise EmberError("there is no token in it")
    return ids


def _answer(
    model: ember.Model, args: argparse.Namespace, record: Record, field: str, prompt: GivenPrompt
) -> list[int]:
    given = value if is_many(value := record.get(field)) else record.text(field)
    try:
        if args.metric == "probability-difference":
            return _answer_set(model, args, prompt, given)
        ids = _answer_ids(model, args, prompt, given)
    except EmberError as error:
        raise record.error(f"{field}: {error}") from error
    if not ids:
        raise record.error(f"the field {field!r} is missing or empty")
    if len(ids) > 1 and args.metric == "logit-difference":
        raise record.error(
            f"the answer {given!r} must be one token, but it is {model.tokenizer.labels(ids)}. "
            "--metric log-probability takes longer answers"
        )
    return ids


def tokenized(
    model: ember.Model, args: argparse.Namespace, rows: list[Record], fields: Sequence[str]
) -> Cases:
    """Two fields are a pair, which must have one length."""
    form, prompts = prompt_flags.form_of(args), []
    answers: dict[str, list[Any]] = {field: [] for field in _METRICS[args.metric]}
    for record in rows:
        given = [form.prompt_in(record, field) for field in fields]
        try:
            prompts.append([model.encode(prompt) for prompt in given])
            require_pair(model, prompts[-1][0], prompts[-1][-1])
        except EmberError as error:
            raise record.error(error) from error
        for field, column in answers.items():
            column.append(_answer(model, args, record, field, given[0]))
    by_field = [list(column) for column in zip(*prompts, strict=True)]
    if not answers:
        return Cases(by_field, loss() if args.metric == "loss" else kl_divergence(), {})
    sides = (" ".join(map(repr, model.tokenizer.labels(each[0]))) for each in answers.values())
    said = " minus ".join(textwrap.shorten(side, 60) if len(side) > 60 else side for side in sides)
    if args.metric == "logit-difference":
        answers = {field: [token for [token] in column] for field, column in answers.items()}
    metric, more = _metric_for(answers), ", and so on" if len(rows) > 1 else ""
    note(f"the {metric.name} is {'' if 'wrong' in answers else 'of '}{said}{more}")
    return Cases(by_field, metric, answers)
