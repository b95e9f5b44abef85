"""Prompts with their answers: one from flags, or many from a file."""

import argparse
import re
import textwrap
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import ember
from ember import research
from ember.api.access import reader_of
from ember.api.prompts import Answer
from ember.api.reader import Reader
from ember.cli import reports
from ember.cli.arguments import Parser, checked, note, position_list
from ember.cli.flags import prompts
from ember.errors import is_many, naming
from ember.experiments import PerPrompt
from ember.formats.given_prompts import parse_ids
from ember.formats.rows import Row, read_rows
from ember.formats.tensors import read_npy
from ember.text.encoded import Encoded

_ANSWERS = ("right", "wrong")
# For each --metric, the function that makes it and the answers that it needs.
_METRICS: dict[str, tuple[Callable[..., research.Metric], tuple[str, ...]]] = {
    "logit-difference": (research.logit_difference, _ANSWERS),
    "probability-difference": (research.probability_difference, _ANSWERS),
    "log-probability": (research.log_probability, ("right",)),
    "loss": (research.loss, ()),
    "mean-logit": (research.mean_logit, ()),
    "kl": (research.kl_divergence, ()),
    "activation": (research.activation, ()),
    "projection": (research.projection, ()),
}
# For each metric of a site, the flag that says what it reads there.
_READOUTS = {"activation": "--metric-index", "projection": "--metric-direction"}
SITE_METRICS = tuple(_READOUTS)
_SET_MEMBER = re.compile(r"[^\s,]+")
_PROMPT_FLAGS = {
    "prompt": (["-p", "--prompt"], "the text that an answer would follow"),
    "clean": (["--clean"], "a prompt that leads to the right answer"),
    "corrupt": (["--corrupt"], "one of the same length that does not"),
}


def _index(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"-?[0-9]{1,9}(,-?[0-9]{1,9})?", text := text.replace(" ", "")):
        raise ValueError(
            f"expected a number such as 90, or a head and one in it, 6,20, not {text!r}"
        )
    return tuple(map(int, text.split(",")))


def add_flags(parser: Parser, *fields: str, metrics: Sequence[str] = tuple(_METRICS)) -> None:
    """`fields` name a row's prompts: "prompt", or "clean" and "corrupt"."""
    group = parser.add_argument_group("prompts: one from flags, or many from a file")
    add = group.add_argument
    for flags, about in (_PROMPT_FLAGS[field] for field in fields):
        add(*flags, metavar="TEXT", help=about)
    for field in _ANSWERS:
        add(f"--{field}", metavar="TEXT", help=f"the {field} answer")
    columns = ", ".join([*fields, *_ANSWERS])
    add("--input", type=Path, metavar="FILE", help=f"JSON Lines or CSV with the fields {columns}")
    prompts.add_input_format(group)
    prompts.add_form(group)
    prompts.add_exact_answers(group)
    if len(metrics) > 1:
        about = f"{', '.join(metrics)} (default: the first)"
        add("--metric", choices=metrics, metavar="NAME", help=about)
    listed: dict[str, Any] = {"type": checked(position_list), "metavar": "LIST"}
    about = "take the metric's mean over these positions, such as assistant or 3:"
    add("--metric-positions", help=about, **listed)
    if "kl" in metrics:
        add("--predicting", help="for kl: over the positions that predict these", **listed)
    add("--metric-site", metavar="SITE", help="what activation or projection reads")
    about = "the activation's place in a row: 90, or 6,20 at a site with heads"
    add("--metric-index", type=checked(_index), metavar="N", help=about)
    add("--metric-direction", type=Path, metavar="FILE", help="the projection's, as NPY")
    parser.set_defaults(metric=metrics[0], fields=fields)


def _answer_fields(args: argparse.Namespace) -> tuple[str, ...]:
    return _METRICS[args.metric][1]


def given_rows(parser: Parser, args: argparse.Namespace) -> list[Row]:
    """The rows of --input, or the one row that the flags give."""
    needed = [*args.fields, *_answer_fields(args)]
    given = {name: vars(args)[name] for name in needed if vars(args)[name] is not None}
    if len(given) != (0 if args.input else len(needed)):
        parser.error(f"give either --input FILE or all of --{', --'.join(needed)}")
    unread = [f"--{name}" for name in _ANSWERS if name not in needed]
    unread += [] if _answer_fields(args) else ["--exact-answers"]
    unread += ["--metric-positions"] if args.metric == "log-probability" else []
    unread += ["--predicting"] if "predicting" in args and args.metric != "kl" else []
    own = ["--metric-site", _READOUTS[args.metric]] if args.metric in _READOUTS else []
    unread += [flag for flag in ("--metric-site", *_READOUTS.values()) if flag not in own]
    parser.forbid(args, " ".join(unread), f"is not read by --metric {args.metric}")
    if any(vars(args)[flag[2:].replace("-", "_")] is None for flag in own):
        parser.error(f"--metric {args.metric} needs {' and '.join(own)}")
    if args.input:
        return list(read_rows(args.input, needed, args.input_format))
    parser.forbid(args, "--input-format", "needs --input")
    return [Row(1, "the flags", given)]


def _answers_in(row: Row, field: str, prompt: Encoded, args: argparse.Namespace) -> list[Answer]:
    """The one answer in a field, or for a probability difference each token of its set."""
    is_set, value = args.metric == "probability-difference", row.get(field)
    if is_many(value):
        return list(value) if is_set else [list(value)]
    text = row.text(field)
    texts = _SET_MEMBER.findall(text) if is_set else [text]
    if args.ids:
        with naming(f"{row.where}: {field}"):
            return list(parse_ids(text)) if is_set else [parse_ids(text)]
    if prompt.ends_in_text or args.exact_answers or not all(map(str.isdecimal, texts)):
        return list(texts)
    if isinstance(value, str):
        raise row.error(
            f"{field}: after a prompt of ids, {text!r} could be an id or a text. For an id, give "
            "--ids or a JSON number. For a text, give --exact-answers"
        )
    return [int(text)]


def _read_row(
    reader: Reader, args: argparse.Namespace, row: Row
) -> tuple[list[list[int]], list[list[int]]]:
    """The ids of a row's prompts, and those of its right and its wrong answer or set."""
    read = [reader.row(row, field, prompts.form_of(args)) for field in args.fields]
    names, single = _answer_fields(args), args.metric != "log-probability"
    right, wrong = (_answers_in(row, n, read[0], args) if n in names else [] for n in _ANSWERS)
    with naming(row.where):
        reader.require_pair(read[0].ids, read[-1].ids)
        ids, found = reader.answered(read, right + wrong, single=single, exact=args.exact_answers)
    sides = [list(chain(*found[: len(right)])), list(chain(*found[len(right) :]))]
    for name, side in zip(names, sides, strict=False):
        if not side:
            raise row.error(f"the field {name!r} is missing or empty")
    return ids, sides


def answers_of(args: argparse.Namespace, rows: Sequence[int]) -> dict[str, list[Any]]:
    """The answers that `load` has read, for the rows with these numbers."""
    return {name: [own[n] for n in rows] for name, own in args.answers.items()}


def metric_of(args: argparse.Namespace, rows: Sequence[int]) -> research.Metric:
    """The metric of the rows with these numbers, among those that `load` has read."""
    if args.metric in _READOUTS:
        readout = args.metric_index or read_npy(args.metric_direction)
        return _METRICS[args.metric][0](args.metric_site, readout, args.metric_positions or -1)
    answers = map(PerPrompt, answers_of(args, rows).values())
    where = {"positions": args.metric_positions, "predicting": vars(args).get("predicting")}
    return _METRICS[args.metric][0](*answers, **{k: x for k, x in where.items() if x is not None})


def load(
    parser: Parser, args: argparse.Namespace, rows: list[Row] | None = None
) -> tuple[ember.Model, list[list[list[int]]], research.Metric]:
    """Returns the model, every row's ids for each prompt field, and the metric.

    The answers' ids are kept as `args.answers`, for --json.
    """
    rows = rows or given_rows(parser, args)
    model = reports.load(args)
    reader = reader_of(model)
    ids, sides = zip(*(_read_row(reader, args, row) for row in rows), strict=True)
    args.answers = {name: [own[i] for own in sides] for i, name in enumerate(_answer_fields(args))}
    shown = [reader.shown(column[0]) for column in args.answers.values()]
    if args.metric == "logit-difference":
        args.answers = {name: [token for [token] in own] for name, own in args.answers.items()}
    metric = metric_of(args, range(len(rows)))
    if shown:
        said = " minus ".join(textwrap.shorten(s, 60) if len(s) > 60 else s for s in shown)
        more = ", and so on" if len(rows) > 1 else ""
        note(f"the {metric.name} is {'of ' if len(shown) == 1 else ''}{said}{more}")
    return model, list(map(list, zip(*ids, strict=True))), metric
