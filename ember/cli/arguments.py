"""What the subcommands' parsers share."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn, TypeVar

import ember
from ember.errors import EmberError, whole_number
from ember.formats.output import check_writable
from ember.models import FAMILIES

T = TypeVar("T")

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
