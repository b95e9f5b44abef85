"""Prompts from a flag, a pipe or a file of rows."""

import argparse
import io
import sys
from pathlib import Path
from typing import NamedTuple

import ember
from ember.cli.arguments import Parser
from ember.errors import EmberError, warn
from ember.formats.prompt_fields import GivenPrompt, in_chat, parse_ids, parse_messages, prompt_in
from ember.formats.records import FORMATS, Record, read_records


class Form(NamedTuple):
    """What a command makes of the text of its prompts."""

    chat: bool = False
    system: str | None = None
    ids: bool = False

    def _sent(self, prompt: GivenPrompt) -> GivenPrompt:
        return in_chat(prompt, self.system) if self.chat else prompt

    def prompt_of(self, given: GivenPrompt) -> GivenPrompt:
        return self._sent(parse_ids(given) if self.ids and isinstance(given, str) else given)

    def prompt_in(self, record: Record, field: str) -> GivenPrompt:
        given = prompt_in(record, field, self.ids)
        try:
            return self._sent(given)
        except EmberError as error:
            raise record.error(error) from error

    def ids_in(self, record: Record, field: str, model: ember.Model) -> list[int]:
        prompt = self.prompt_in(record, field)
        try:
            return model.encode(prompt)
        except EmberError as error:
            raise record.error(error) from error


def add_chat(flags: argparse._ActionsContainer) -> None:
    about = "send a prompt as a user's message"
    flags.add_argument("--chat", action="store_true", default=None, help=about)
    flags.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")


def add_form(flags: argparse._ActionsContainer) -> None:
    """What `form_of` reads."""
    add_chat(flags)
    about = "prompts and any answers are token ids, such as 504,3575"
    flags.add_argument("--ids", action="store_true", help=about)


def form_of(args: argparse.Namespace) -> Form:
    """A command need not have all three flags."""
    chat, system, ids = (vars(args).get(name) for name in ("chat", "system", "ids"))
    form = Form(bool(chat) or system is not None, system, bool(ids))
    if form.chat and form.ids:
        raise EmberError("--ids are read as they are, so they cannot go with --chat or --system")
    return form


def add_input_format(flags: argparse._ActionsContainer) -> None:
    about = "default: by the file's name, or else its first line"
    flags.add_argument("--input-format", type=str.lower, choices=FORMATS, help=about)


def add_prompt(flags: argparse._ActionsContainer, default: str) -> argparse._ActionsContainer:
    """What `read_prompt` reads. Returns the group, whose flags exclude each other."""
    group = flags.add_mutually_exclusive_group()
    add = group.add_argument
    add("-p", "--prompt", metavar="TEXT", help=f"default: what is piped in{default}")
    add("--prompt-file", metavar="FILE", help="UTF-8 text, or - for stdin")
    return group


def add_any_prompt(flags: argparse._ActionsContainer, default: str = "") -> None:
    """What `read_any_prompt` and `form_of` read."""
    about = "a conversation, as a JSON list of messages, or - for stdin"
    add_prompt(flags, default).add_argument("--messages", metavar="FILE", help=about)
    add_form(flags)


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
    text = _read_text(name)
    return text.removesuffix("\n") if text or name else None


def _read_text(name: str | None) -> str:
    try:
        with sys.stdin.buffer if name in (None, "-") else Path(name or "").open("rb") as source:
            return io.TextIOWrapper(source, "utf-8-sig").read()
    except OSError as error:
        raise EmberError(f"cannot read {name or 'stdin'}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise EmberError(f"{name or 'stdin'} is not UTF-8 text: {error}") from error


def read_any_prompt(args: argparse.Namespace) -> GivenPrompt | None:
    """As `read_prompt`, or else the conversation of --messages."""
    if args.messages is None:
        return read_prompt(args)
    if args.ids:
        raise EmberError("--messages holds a conversation, so it cannot go with --ids")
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
    return [form.ids_in(record, "prompt", model) for record in read_records(path, ["prompt"])]
