"""What the subcommands' parsers share."""

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ember.errors import EmberError, whole_number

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


def note(message: str) -> None:
    """Everything but a command's result goes to stderr."""
    print(f"ember: {message}", file=sys.stderr)
