"""What the subcommands' parsers share."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import ember
from ember.errors import EmberError, whole_number
from ember.formats.output import check_writable
from ember.formats.records import FORMATS, Record, read_records
from ember.models import FAMILIES
from ember.runtime.backend import PRECISIONS
from ember.runtime.numa import MODES

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "a GGUF path, owner/repo:file.gguf, or a hub safetensors id, which is converted once"
# Each has its function, which is imported only to be run, and a line for --help.
SUBCOMMANDS = {
    "score": ("score:main", "each token's log-probability, and the perplexity"),
    "patch": ("sweeps:patch", "activation patching, over heads or positions"),
    "ablate": ("sweeps:ablate", "zero or mean ablation, over heads or positions"),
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


def add_threads(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--threads", type=at_least(1), metavar="N", help="default: the physical cores available"
    )


def add_numa(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--numa", choices=MODES, help="how to place threads on memory nodes")


def add_model_group(parser: Parser, default: str = DEFAULT_MODEL) -> argparse._ArgumentGroup:
    """What `load_model` reads."""
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", help=f"{MODEL_HELP} (default: {default})")
    about = "a tokenizer.json to use in place of the file's own"
    group.add_argument("--tokenizer", metavar="FILE", help=about)
    add_precision(group)
    add_threads(group)
    add_numa(group)
    about = "copy Q8_0 weights into memory: short prompts and sweeps run a tenth faster"
    group.add_argument("--packed", action="store_true", help=about)
    return group


def add_precision(flags: argparse._ActionsContainer) -> None:
    about = "fast has 8-bit activations, which drown small effects (default: high)"
    flags.add_argument("--precision", type=str.lower, choices=PRECISIONS, help=about)


def add_scheduler(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--scheduler", metavar="ADDRESS", help="share the work on a Dask cluster")


def add_input_format(flags: argparse._ActionsContainer) -> None:
    about = "default: by the file's name, or else its first line"
    flags.add_argument("--input-format", type=str.lower, choices=FORMATS, help=about)


def load_model(args: argparse.Namespace, **options: Any) -> ember.Model:
    if args.model is None:
        note(f"no --model given, so using {DEFAULT_MODEL}")
    source = DEFAULT_MODEL if args.model is None else args.model
    options.update(precision=args.precision or "high", tokenizer=args.tokenizer, numa=args.numa)
    return ember.load(source, args.threads, packed=args.packed, **options)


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


def require_prompt(parser: Parser, args: argparse.Namespace) -> str:
    if (text := read_prompt(args)) is None:
        parser.error("give the text with -p or --prompt-file, or pipe it in")
    return text


def ids_in(record: Record, field: str, model: ember.Model) -> list[int]:
    text = record.text(field)
    try:
        return model._ids(text)
    except EmberError as error:
        raise record.error(error) from error


def prompts_in(path: Path, model: ember.Model) -> list[list[int]]:
    return [ids_in(record, "prompt", model) for record in read_records(path, ["prompt"])]


def add_arch(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--arch", type=str.lower, choices=FAMILIES, help="fail unless the file is of this family"
    )


def check_arch(arch: str | None, model: ember.Model) -> None:
    if arch not in (None, model.info.architecture):
        raise EmberError(f"--arch is {arch}, but {model.path} is {model.info.architecture}")


def check_outputs(outputs: Sequence[Path | None], inputs: Iterable[Path | str | None] = ()) -> None:
    for path in filter(None, outputs):
        check_writable(path)
    check_apart(outputs, inputs)


def check_apart(outputs: Sequence[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """No output is an input or another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise EmberError(f"writing {path} would overwrite an input or another output")
        taken.add(os.path.realpath(path))


def note(message: str) -> None:
    """Everything but a command's result goes to stderr."""
    print(f"ember: {message}", file=sys.stderr)
