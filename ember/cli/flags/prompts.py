"""Prompts from a flag, a pipe or a file of rows."""

import argparse
import io
import re
import sys
from pathlib import Path

import ember
from ember.api.access import reader_of
from ember.api.reader import Form
from ember.cli.arguments import Parser
from ember.errors import EmberError
from ember.formats.given_prompts import GivenPrompt, parse_messages


def add_chat(flags: argparse._ActionsContainer) -> None:
    about = "send a prompt as a user's message"
    flags.add_argument("--chat", action="store_true", default=None, help=about)
    flags.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")


def add_form(flags: argparse._ActionsContainer) -> None:
    """Adds the flags that `form_of` reads."""
    add_chat(flags)
    about = "prompts and any answers are token ids, such as 504,3575"
    flags.add_argument("--ids", action="store_true", help=about)


def add_exact_answers(flags: argparse._ActionsContainer) -> None:
    about = "never put a space before an answer"
    flags.add_argument("--exact-answers", action="store_true", help=about)


def form_of(args: argparse.Namespace) -> Form:
    """A command need not have all the flags. With --messages, its other texts are chats too."""
    chat, system, ids, messages = map(vars(args).get, ("chat", "system", "ids", "messages"))
    form = Form(bool(chat or messages) or system is not None, system, bool(ids))
    if form.chat and form.ids:
        raise EmberError(
            "--ids are read as they are, so they cannot go with --chat, --system or --messages"
        )
    if form.ids and vars(args).get("bos"):
        raise EmberError("--ids are read as they are, so --bos adds nothing: put its id first")
    return form


def add_input_format(flags: argparse._ActionsContainer) -> None:
    from ember.formats.rows import FORMATS

    about = "default: by the file's suffix"
    flags.add_argument("--input-format", choices=FORMATS, help=about)


def add_prompt(flags: argparse._ActionsContainer, default: str) -> argparse._ActionsContainer:
    """Adds the flags that `read_prompt` reads, and returns their mutually exclusive group."""
    group = flags.add_mutually_exclusive_group()
    add = group.add_argument
    add("-p", "--prompt", metavar="TEXT", help=f"default: what is piped in{default}")
    add("--prompt-file", metavar="FILE", help="UTF-8 text, or - for stdin")
    return group


def add_texts(flags: argparse._ActionsContainer) -> None:
    """Adds the flags that give one text, or with --input a file of them."""
    about = "one prompt a line, JSON Lines or CSV"
    add_prompt(flags, "").add_argument("--input", type=Path, metavar="FILE", help=about)
    add_input_format(flags)


def add_any_prompt(flags: argparse._ActionsContainer, default: str = "") -> None:
    """Adds the flags that `read_any_prompt` and `form_of` read."""
    about = "a conversation, as a JSON list of messages, or - for stdin"
    add_prompt(flags, default).add_argument("--messages", metavar="FILE", help=about)
    add_form(flags)


def read_prompt(args: argparse.Namespace) -> str | None:
    """Returns None if no prompt is given. Blank lines that end a file or a pipe are dropped."""
    if args.prompt is not None:
        return str(args.prompt)
    name = args.prompt_file
    if name is None and (sys.stdin is None or sys.stdin.isatty()):
        return None
    text = _read_text(name)
    return re.sub(r"[ \t]*\n\s*\Z", "", text) if text or name else None


def _read_text(name: str | None) -> str:
    try:
        with sys.stdin.buffer if name in (None, "-") else Path(name or "").open("rb") as source:
            return io.TextIOWrapper(source, "utf-8-sig").read()
    except OSError as error:
        raise EmberError(f"cannot read {name or 'stdin'}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise EmberError(f"{name or 'stdin'} is not UTF-8 text: {error}") from error


def read_any_prompt(args: argparse.Namespace) -> GivenPrompt | None:
    """Reads the conversation of --messages, or else does as `read_prompt`."""
    if args.messages is None:
        return read_prompt(args)
    text = _read_text(args.messages)
    try:
        return parse_messages(text)
    except EmberError as error:
        raise EmberError(f"{args.messages}: {error}") from error


def require_prompt(parser: Parser, args: argparse.Namespace) -> GivenPrompt:
    form = form_of(args)
    if (given := read_any_prompt(args)) is None:
        parser.error("give the text with -p or --prompt-file, or pipe it in")
    return form.prompt_of(given)


def prompts_in(path: Path, model: ember.Model, form: Form) -> list[list[int]]:
    from ember.formats.rows import read_rows

    return [reader_of(model).row(row, "prompt", form).ids for row in read_rows(path, ["prompt"])]
