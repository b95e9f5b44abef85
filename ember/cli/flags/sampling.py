"""The flags that make a sampler chain."""

import argparse
from pathlib import Path
from typing import Any

import ember
from ember.cli.arguments import Parser, at_least, checked
from ember.formats.json_files import read_json

#: The flags of every step but the temperature, for `Parser.forbid`.
STEPS = (
    "--json-schema --json-schema-file --regex --logit-bias --repeat-penalty --frequency-penalty "
    "--presence-penalty --repeat-last-n --top-k --top-p --min-p --min-keep"
)
_DEFAULT_TEMPERATURE = 0.8
_HIGHEST_LIKELY_TEMPERATURE = 3


def _bias(text: str) -> tuple[int, float]:
    token, equals, bias = text.partition("=")
    if not equals or not token.strip().isdecimal():
        raise ValueError(f"expected ID=BIAS, such as 50256=-inf, not {text!r}")
    return int(token), float(bias)


class _StoreTemperature(argparse.Action):
    def __call__(
        self, _: object, args: argparse.Namespace, value: Any, flag: object = None
    ) -> None:
        if flag == "-t" and value > _HIGHEST_LIKELY_TEMPERATURE and value.is_integer():
            raise argparse.ArgumentError(
                self,
                "-t is the temperature here, and the threads in llama.cpp. "
                f"Write --threads {value:g} or --temperature {value:g}",
            )
        args.temperature = value


def add_to(parser: Parser) -> None:
    group = parser.add_argument_group("sampling, applied in this order")
    add = group.add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="JSON", help="write only JSON that fits this schema")
    add("--json-schema-file", type=Path, metavar="FILE", help="the same, from a file")
    add("--regex", metavar="PATTERN", help="write only a text that this matches as a whole")
    add = group.add_argument
    add("--logit-bias", type=checked(_bias), action="append", metavar="ID=BIAS", help="-inf bans")
    add("--repeat-penalty", type=float, default=1.0, metavar="X", help="default: 1, none")
    add("--frequency-penalty", type=float, default=0.0, metavar="X", help="default: 0")
    add("--presence-penalty", type=float, default=0.0, metavar="X", help="default: 0")
    add("--repeat-last-n", type=at_least(0), default=64, metavar="N", help="their reach (64)")
    about = f"0: greedy (default: {_DEFAULT_TEMPERATURE})"
    add("-t", "--temperature", type=float, action=_StoreTemperature, metavar="T", help=about)
    add("--top-k", type=at_least(1), metavar="K", help="keep the K best tokens")
    add("--top-p", type=float, metavar="P", help="keep the best that reach probability P")
    add("--min-p", type=float, metavar="P", help="keep those P times as likely as the best")
    add("--min-keep", type=at_least(0), default=1, metavar="N", help="at least N in those two")
    add("--seed", type=at_least(0), metavar="N", help="default: drawn, and printed")


def chain_of(parser: Parser, args: argparse.Namespace) -> ember.SamplerChain | None:
    """Returns None if the best logit always wins. It also fills in the default temperature."""
    if args.temperature is None:
        args.temperature = _DEFAULT_TEMPERATURE
    if args.top_p is None and args.min_p is None:
        parser.forbid(args, "--min-keep", "needs --top-p or --min-p")
    if _penalties(args) is None and args.repeat_last_n:  # In llama.cpp, 0 turns penalties off.
        parser.forbid(args, "--repeat-last-n", "needs a penalty, such as --repeat-penalty 1.1")
    try:
        return _chain(args)
    except ember.EmberError as error:
        parser.error(str(error))


def _penalties(args: argparse.Namespace) -> tuple[float, float, float] | None:
    penalties = args.repeat_penalty, args.frequency_penalty, args.presence_penalty
    return None if penalties == (1, 0, 0) else penalties


def _chain(args: argparse.Namespace) -> ember.SamplerChain | None:
    chain = plain = ember.SamplerChain(args.seed)
    if args.json_schema_file is not None:
        chain = chain.json_schema(read_json(args.json_schema_file))
    elif args.json_schema is not None:
        if args.json_schema.lower().endswith(".json"):
            raise ember.EmberError("--json-schema takes JSON: give a file with --json-schema-file")
        chain = chain.json_schema(args.json_schema)
    elif args.regex is not None:
        chain = chain.regex(args.regex)
    if args.logit_bias:
        chain = chain.logit_bias(args.logit_bias)
    if penalties := _penalties(args):
        chain = chain.penalties(args.repeat_last_n, *penalties)
    greedy = chain is plain and args.temperature == 0
    chain = chain.temperature(args.temperature)
    if args.top_k is not None:
        chain = chain.top_k(args.top_k)
    if args.top_p is not None:
        chain = chain.top_p(args.top_p, args.min_keep)
    if args.min_p is not None:
        chain = chain.min_p(args.min_p, args.min_keep)
    return None if greedy else chain
