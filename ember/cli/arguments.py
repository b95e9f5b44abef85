"""What the subcommands' parsers share."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import ember
from ember.errors import EmberError, whole_number
from ember.experiments import ZeroLayerOutput
from ember.formats.output import check_writable
from ember.models import FAMILIES
from ember.runtime.numa import MODES

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "a GGUF path, owner/repo:file.gguf, or a hub safetensors id, which is converted once"


class Parser(argparse.ArgumentParser):
    """Usage errors are one line. Flags cannot be abbreviated, so new ones break no script."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(
            prog,
            usage,
            description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse type whose own message reaches the user."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except (EmberError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = int(text) if text.strip().removeprefix("-").isdecimal() else text
        return whole_number("it", number, minimum)

    return checked(parse)


def add_threads(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--threads", type=at_least(1), metavar="N", help="default: the physical cores available"
    )


def add_numa(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--numa", choices=MODES, help="how to place threads on memory nodes")


def add_zeroing(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--zero-layer-output",
        type=checked(ZeroLayerOutput),
        action="append",
        default=[],
        metavar="LAYER:STAGE",
        help="zero the attention, mlp or layer output of a layer, counted from 0",
    )


def load_model(args: argparse.Namespace, **options: Any) -> ember.Model:
    """By `--model`, `--threads`, `--numa` and `--tokenizer`."""
    if args.model is None:
        note(f"no --model given, so using {DEFAULT_MODEL}")
    source = DEFAULT_MODEL if args.model is None else args.model
    return ember.load(source, args.threads, tokenizer=args.tokenizer, numa=args.numa, **options)


def add_prompt(flags: argparse._ActionsContainer, default: str) -> None:
    add = flags.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", metavar="TEXT", help=f"default: what is piped in{default}")
    add("--prompt-file", metavar="FILE", help="UTF-8 text, or - for stdin")


def read_prompt(args: argparse.Namespace) -> str | None:
    """None if there is none. The last line end of a file or pipe is no part of the prompt."""
    if args.prompt is not None:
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


def add_arch(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--arch", type=str.lower, choices=FAMILIES, help="fail unless the file is of this family"
    )


def check_arch(arch: str | None, model: ember.Model) -> None:
    if arch not in (None, model.info.architecture):
        raise EmberError(f"--arch is {arch}, but {model.path} is {model.info.architecture}")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None] = ()) -> None:
    """Each output can be written, and is neither an input nor another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        check_writable(path)
        if os.path.realpath(path) in taken:
            raise EmberError(f"writing {path} would overwrite an input or another output")
        taken.add(os.path.realpath(path))


def note(message: str) -> None:
    """Everything but a command's result goes to stderr."""
    print(f"ember: {message}", file=sys.stderr)
