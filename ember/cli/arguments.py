"""The parser that every subcommand uses, and the types of its values."""

import argparse
import re
import sys
import textwrap
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

from ember.errors import EmberError, whole_number
from ember.formats.suffixes import check_suffix
from ember.text.roles import Region

T = TypeVar("T")

HELP_WIDTH = 78
# A later one of these flags overrides an earlier one, which may come from an alias or a script.
_OVERRIDABLE = {"model", "threads", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"}
# In an error message, these names are options of --edit or --sae, and not the flags of that name.
_OPTIONS = ("heads", "positions", "seed", "site")
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\\\": "\\"}


def typed_text(text: str, escape: bool | None) -> str:
    r"""The text that a flag's value stands for. `escape` is None if the user has not said.

    In `a\nb` a line end may be meant, and in `print("\n")` or `\theta` the backslash itself. The
    meaning is plain only in a text of nothing but escapes, or in one that has real line ends.
    """
    if escape is None:
        escape = bool(re.fullmatch(r"(\\[nrt])+", text))
        if not escape and "\n" not in text and (found := re.search(r"\\[nt]", text)):
            meaning = "a line end" if found[0] == "\\n" else "a tab"
            raise ValueError(
                f"add --escape if {found[0]} is {meaning}, or --no-escape if it is a backslash "
                "and a letter"
            )
    if not escape:
        return text
    try:
        return re.sub(r"(?s)\\.?", lambda found: _ESCAPES[found[0]], text)
    except KeyError as error:
        raise ValueError(
            f"--escape knows {', '.join(_ESCAPES)}, and not {error.args[0]}: double the backslash"
        ) from None


def joined(earlier: list[T], later: list[T]) -> list[T]:
    """The items of a list that was given twice."""
    return earlier + [item for item in later if item not in earlier]


def _choice(choices: list[str], text: str) -> str:
    """The choice that `text` spells. Any other text is left for argparse to refuse."""
    spellings = {choice.replace("-", "_"): choice for choice in choices}
    return spellings.get(text.lower().replace("-", "_"), text)


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        parser.store(self, args, value)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, args: argparse.Namespace, _: Any, flag: Any = None) -> None:
        parser.store(self, args, not flag.startswith("--no-"))


class Parser(argparse.ArgumentParser):
    """Usage errors are one line. Flags cannot be abbreviated, so new ones break no script.

    Two metavars have a meaning. A flag that takes a LIST may be repeated, and all its items count.
    Every TEXT is read by `typed_text`, and a command that has one gets `--escape`. A flag's
    `choices` may be typed in either case, and with hyphens or underscores.
    """

    #: The flags of the command that is running, for `naming_flags`.
    running_flags: ClassVar[Collection[str]] = ()

    def __init__(self, prog: str, about: str | None, usage: str | None = None) -> None:
        """`about` is the command's docstring, whose paragraphs head its help."""
        paragraphs = (textwrap.fill(each, HELP_WIDTH) for each in (about or "").split("\n\n"))
        formatter, about = argparse.RawDescriptionHelpFormatter, "\n\n".join(paragraphs)
        super().__init__(prog, usage, about, allow_abbrev=False, formatter_class=formatter)
        self._given: dict[str, Any] = {}
        self.register("action", None, _StoreOnce)
        self.register("action", argparse.BooleanOptionalAction, _Switch)
        # argparse takes a lone negative number for a value, but -1,0 or -1:heads for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def store(self, action: argparse.Action, args: argparse.Namespace, value: Any) -> None:
        """Keep a flag's value, unless an earlier one would be lost."""
        if value == "" and action.metavar != "TEXT":  # An unset shell variable gives this.
            raise argparse.ArgumentError(action, "it is empty")
        earlier = self._given.get(action.dest, value)
        are_lists = isinstance(earlier, list) and isinstance(value, list)
        if earlier is not value and are_lists and action.metavar == "LIST":
            value = joined(earlier, value)
        elif earlier is not value and earlier != value and action.dest not in _OVERRIDABLE:
            raise argparse.ArgumentError(action, "it is given twice, and can have only one value")
        self._given[action.dest] = value
        setattr(args, action.dest, value)

    def parse_args(self, argv: list[str]) -> argparse.Namespace:  # type: ignore[override]
        texts = [action for action in self._actions if action.metavar == "TEXT"]
        if texts:
            about = r"whether \n in a TEXT is a line end (needed where that is in doubt)"
            self.add_argument("--escape", action=argparse.BooleanOptionalAction, help=about)
        for action in self._actions:
            if action.choices:
                action.type = partial(_choice, list(action.choices))
        for word in argv:  # argparse would read -packed as -p acked.
            name = word.partition("=")[0]
            if len(name) > 2 and f"-{name}" in self._option_string_actions:
                self.error(f"write -{name}, with two hyphens")
        Parser.running_flags = self._option_string_actions.keys()
        args = super().parse_args(argv)
        for action in texts:
            self._read_text(action, args)
        return args

    def _read_text(self, action: argparse.Action, args: argparse.Namespace) -> None:
        def read(text: Any) -> str:
            # Before Python 3.13, argparse gives [] for --stop=--.
            return typed_text("--" if text == [] else text, args.escape)

        try:
            if (value := getattr(args, action.dest)) is not action.default:
                is_one = isinstance(action, _StoreOnce)
                setattr(args, action.dest, read(value) if is_one else list(map(read, value)))
        except ValueError as error:
            self.error(str(argparse.ArgumentError(action, str(error))))

    def forbid(self, args: argparse.Namespace, flags: str, reason: str) -> None:
        """Refuse flags that would be ignored. `flags` has their names, with spaces between.

        A flag that only repeats its default asks for nothing, and is accepted.
        """
        for flag in flags.split():
            action = self._option_string_actions[flag]
            if getattr(args, action.dest) != action.default:
                self.error(f"{flag} {reason}")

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


def naming_flags(message: str) -> str:
    """The library's message, with the flag for each Python argument that it names."""
    names = dict.fromkeys(re.findall(r"\b[a-z]+(?:_[a-z]+)+\b|\b[a-z]+(?==)", message))
    flags = {name: f"--{name.replace('_', '-')}" for name in names if name not in _OPTIONS}
    said = [
        f"{name} is {flag}"
        for name, flag in flags.items()
        if flag in Parser.running_flags and flag not in message
    ]
    return f"{message} (here, {' and '.join(said)})" if said else message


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
    if re.search(r"\d,0\d\d\b", text):
        raise ValueError(f"a comma separates numbers, so write 1000 and not 1,000: {text!r}")
    closed_up = re.sub(r"(?<=\d)\s*-\s+", "-", text)  # In "0 -1" the hyphen is a sign.
    items = re.split(r"[,;\s]+", closed_up.strip(",; "))
    matches = [re.fullmatch(f"({number})(?:-({number}))?", item) for item in items]
    spans = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in matches]
    if not all(span and (span[0] < 0) == (span[-1] < 0) for span in spans):
        raise ValueError(f"expected {expected}, not {text!r}")
    return [number for span in spans for number in span]


def number_list(text: str) -> list[int]:
    """Parses a list of numbers and ranges, such as 0,4-7."""
    return _numbers(text, r"\d{1,6}", "numbers from 0, such as 0,4-7")


def index_list(text: str) -> list[int]:
    """Parses a `number_list` whose negative numbers count from the end: 0,-1 or -3--1."""
    expected = "numbers such as 0,4-7, or from the end -1 or -3--1 (a range has one sign)"
    return _numbers(text, r"-?\d{1,6}", expected)


def position_list(text: str) -> list[int] | Region:
    """Parses an `index_list`, a slice such as 3: or 1:4, or a role such as user:-1."""
    from ember.text.regions import parsed

    if region := parsed(text):
        return region
    try:
        return index_list(text)
    except ValueError as error:
        raise ValueError(
            f"{error}. Positions may also be a slice such as 3:, or a role such as assistant, "
            "user:-1 or assistant:thought"
        ) from None


def site_list(text: str) -> list[str]:
    """A comma after a number is within one name, as in 0,-1:heads."""
    return re.split(r"(?<![\d\s])\s*,", text)


def output_file(suffix: str) -> Callable[[str], Path]:
    """The type of a flag that names a file to write, in the format that `suffix` stands for."""
    return checked(lambda text: check_suffix(Path(text), suffix))


def note(message: str) -> None:
    """Everything but a command's result goes to stderr."""
    print(f"ember: {message}", file=sys.stderr)
