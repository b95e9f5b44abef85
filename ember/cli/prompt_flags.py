"""Prompts from a flag, a pipe or a file of rows."""

import argparse
import io
import sys
from pathlib import Path

import ember
from ember.cli.arguments import Parser
from ember.errors import EmberError, warn
from ember.formats.records import FORMATS, Record, read_records


def add_input_format(flags: argparse._ActionsContainer) -> None:
    about = "default: by the file's name, or else its first line"
    flags.add_argument("--input-format", type=str.lower, choices=FORMATS, help=about)


def add_prompt(flags: argparse._ActionsContainer, default: str) -> None:
    add = flags.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", metavar="TEXT", help=f"default: what is piped in{default}")
    add("--prompt-file", metavar="FILE", help="UTF-8 text, or - for stdin")


def read_prompt(args: argparse.Namespace) -> str | None:
    """None if there is none. The last line end of a file or pipe is no part of the prompt."""
    if args.prompt is not None:
        if "\\n" in args.prompt and "\n" not in args.prompt:
            warn(
                r"-p takes \n as two characters, where llama.cpp reads a line end. Write $'\n' for "
                "a line end, or use --prompt-file, which leaves no doubt"
            )
        return str(args.prompt)
    name = args.prompt_file
    if name is None and (sys.stdin is None or sys.stdin.isatty()):
        return None
    try:
        with sys.stdin.buffer if name in (None, "-") else Path(name).open("rb") as source:
            text = io.TextIOWrapper(source, "utf-8-sig").read()
    except OSError as error:
        raise EmberError(f"cannot read {name or 'stdin'}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise EmberError(f"{name or 'stdin'} is not UTF-8 text: {error}") from error
    return text.removesuffix("\n") if text or name else None


def require_prompt(parser: Parser, args: argparse.Namespace) -> str:
    if (text := read_prompt(args)) is None:
        parser.error("give the text with -p or --prompt-file, or pipe it in")
    return text


def ids_in(record: Record, field: str, model: ember.Model) -> list[int]:
    text = record.text(field)
    try:
        return model.encode(text)
    except EmberError as error:
        raise record.error(error) from error


def prompts_in(path: Path, model: ember.Model) -> list[list[int]]:
    return [ids_in(record, "prompt", model) for record in read_records(path, ["prompt"])]
