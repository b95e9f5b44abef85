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
    "patch": ("patch:exact", "activation patching, over heads, neurons or positions"),
    "ablate": ("ablate:main", "zero, mean or resample ablation, over the same"),
    "path-patch": ("path_patch:main", "each head's effect along its paths to chosen receivers"),
    "attribution-patch": ("patch:estimated", "estimate a patching sweep from gradients"),
    "circuit": ("circuit:main", "score every edge, and run and draw the circuit"),
    "saliency": ("saliency:main", "each token's part in a metric, by gradients"),
    "lens": ("lens:main", "the logit lens"),
    "attribute": ("attribute:main", "direct attribution by head and MLP"),
    "attention": ("attention:patterns", "a prompt's attention patterns"),
    "head-scores": ("attention:scores", "induction, previous-token and duplicate-token scores"),
    "features": ("features:main", "a sparse autoencoder's fit, and its features' top examples"),
    "steer": ("steer:main", "steering vectors, at several strengths side by side"),
    "extract": ("extract:main", "many prompts' activations, to a run directory"),
    "validate-run": ("extract:validate", "check such a directory"),
    "replay": ("replay:main", "compute a saved result or run again, or on another model"),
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
    *("layers", "heads", "positions", "strengths", "messages", "mean_of", "resample_from"),
    "baseline",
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
        # argparse takes a lone negative number for a value, but -1,0 or -1:heads for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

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


def _numbers(text: str, number: str, expected: str) -> list[int]:
    closed_up = re.sub(r"(?<=\d)\s*-\s*", "-", text)
    items = re.split(r"[,;\s]+", closed_up.strip(",; "))
    matches = [re.fullmatch(f"({number})(?:-({number}))?", item) for item in items]
    spans = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in matches]
    if not all(span and (span[0] < 0) == (span[-1] < 0) for span in spans):
        raise ValueError(f"expected {expected}, not {text!r}")
    return [number for span in spans for number in span]


def number_list(text: str) -> list[int]:
    """Such as 0,4-7."""
    return _numbers(text, r"\d{1,6}", "numbers from 0, such as 0,4-7")


def index_list(text: str) -> list[int]:
    """As `number_list`, but negative numbers count from the end: 0,-1 or -3--1."""
    expected = "numbers such as 0,4-7, or from the end -1 or -3--1 (a range has one sign)"
    numbers = _numbers(text, r"-?\d{1,6}", expected)
    if re.search(r"\d\s+-\d", text):
        warn(f"{text!r} is read as a range. Write a comma before a number from the end")
    return numbers


def site_list(text: str) -> list[str]:
    """A comma after a number is within one name, as in 0,-1:heads."""
    return re.split(r"(?<![\d\s])\s*,", text)


def add_scheduler(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--scheduler", metavar="ADDRESS", help="share the work on a Dask cluster")


def note(message: str) -> None:
    """Everything but a command's result goes to stderr."""
    print(f"ember: {message}", file=sys.stderr)
