"""The parser that every subcommand uses, and the types of its values."""

import argparse
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from ember.errors import EmberError, warn, whole_number

T = TypeVar("T")

_HELP_WIDTH = 78
# Each has its function, which is imported only to be run, and a line for --help.
SUBCOMMANDS = {
    "score": ("score:main", "each token's log-probability, and the perplexity"),
    "patch": ("sweeps:patch", "activation patching, over heads or positions"),
    "ablate": ("sweeps:ablate", "zero or mean ablation, over heads or positions"),
    "path-patch": ("path_patch:main", "each head's effect along its paths to chosen receivers"),
    "lens": ("lens:main", "the logit lens"),
    "attribute": ("attribute:main", "direct attribution by head and MLP"),
    "attention": ("attention:patterns", "a prompt's attention patterns"),
    "head-scores": ("attention:scores", "induction, previous-token and duplicate-token scores"),
    "steer": ("steer:main", "steering vectors, at several strengths side by side"),
    "extract": ("extract:main", "many prompts' activations, to a run directory"),
    "validate-run": ("extract:validate", "check such a directory"),
    "replay": ("replay:main", "run a manifest again"),
    "compare": ("compare:main", "two files, backends or precisions on the same tokens"),
    "check": ("check:main", "test ember's promises on one file"),
    "convert": ("convert:main", "safetensors to GGUF"),
    "info": ("info:main", "this build, this CPU and a model"),
    "bench-decode": ("bench_decode:main", "decode speed"),
}


# Flags that someone may repeat to mean "this too". Repeating another overrides it, as scripts do.
_SAID_ONCE = {
    *("prompt", "prompt_file", "system", "continuation", "input", "samples", "config", "vector"),
    *("clean", "corrupt", "right", "wrong", "positive", "negative"),
    *("layers", "heads", "positions", "strengths"),
}


class _Store(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self.dest in _SAID_ONCE and parser.given.setdefault(self.dest, value) != value:
            warn(f"{flag} is given more than once, and only the last counts: give it once")
        setattr(args, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Usage errors are one line. Flags cannot be abbreviated, so new ones break no script."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(
            prog,
            usage,
            "\n".join(textwrap.fill(line, _HELP_WIDTH) for line in description.splitlines()),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.given: dict[str, object] = {}
        self.register("action", None, _Store)

    def format_help(self) -> str:
        """The usage line has what is needed. The other flags are in their groups below."""
        if self.usage is None:
            needed = [each for each in self._actions if each.required or not each.option_strings]
            formatter = self._get_formatter()
            formatter.add_usage(None, needed, [], prefix="")
            self.usage = f"{formatter.format_help().strip()} [options]"
        return super().format_help()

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


def number_list(text: str) -> list[int]:
    """Such as 0,4-7."""
    items = re.split(r"[,;\s]+", re.sub(r"\s*-\s*", "-", text).strip(",; "))
    matches = [re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", item) for item in items]
    spans = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in matches]
    if not all(spans):
        raise ValueError(f"expected numbers from 0, such as 0,4-7, not {text!r}")
    return [number for span in spans for number in span]


def joined(argv: list[str], flag: str) -> list[str]:
    """With `flag=VALUE` for `flag VALUE`: argparse would take a value such as -1,0 for a flag."""
    if flag not in argv[:-1]:
        return argv
    at = argv.index(flag)
    return [*argv[:at], f"{flag}={argv[at + 1]}", *argv[at + 2 :]]


def add_scheduler(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--scheduler", metavar="ADDRESS", help="share the work on a Dask cluster")


def note(message: str) -> None:
    """Everything but a command's result goes to stderr."""
    print(f"ember: {message}", file=sys.stderr)
