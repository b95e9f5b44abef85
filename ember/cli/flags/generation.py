"""The flags of plain `ember`, and the rules for combining them."""

import argparse
import re
import textwrap
from functools import partial

import ember
from ember.cli import commands
from ember.cli.arguments import HELP_WIDTH, Parser, at_least, output_file
from ember.cli.flags import experiments, models, prompts, sampling

_OUTPUTS = {
    "--write-run-manifest": (".json", "record the run, for `ember replay`"),
    "--dump-logits": (".npy", "write the prompt's last logits as NPY, and generate nothing"),
    "--dump-layers": (".f32", "write each layer's last output as raw f32, and generate nothing"),
    "--dump-gguf-metadata": (".json", "write the model's keys as JSON"),
    "--trace-out": (".json", "write every op as JSON"),
    "--trace-chrome": (".json", "write every op for Perfetto"),
}
_USAGE = "ember [-m MODEL] [-p PROMPT] [options]\n       ember COMMAND [--help] ..."


def _medium(kind: str, path: str) -> tuple[str, str]:
    return kind, path


class _WithCommands(Parser):
    def format_help(self) -> str:
        """Lists the subcommands. That imports them all, so it waits until help is asked for."""
        lines = [f"{self.description}\n\ncommands:"]
        for name in commands.names():
            summary = (commands.module_of(name).__doc__ or "").partition("\n")[0]
            line = f"  {name:18} {summary}"
            lines += textwrap.wrap(line, HELP_WIDTH, subsequent_indent=" " * 21)
        self.description = "\n".join(lines)
        return super().format_help()


def _parser() -> Parser:
    about = "Continue a prompt. The generated text goes to stdout, and all else to stderr."
    parser = _WithCommands("ember", about, _USAGE)
    parser.add_argument("-V", "--version", action="version", version=f"ember {ember.__version__}")

    group = models.add_model_group(parser)
    add = group.add_argument
    models.add_arch(group)
    add("--max-seq-len", type=at_least(1), metavar="N", help="cap the model's context")
    add("--backend", choices=("native", "reference"), default="native", help="default: native")

    group = parser.add_argument_group("generation")
    add = group.add_argument
    prompts.add_any_prompt(group, ", or else The")
    about = "default: 20, or 256 in a chat or with a schema or a pattern"
    add("-n", "--max-tokens", type=at_least(0), metavar="N", help=about)
    about = "end before this text, in the answer and not in a thought; may be repeated"
    add("--stop", action="append", default=[], metavar="TEXT", help=about)
    add("--json", action="store_true", help="print the whole result as JSON, in place of the text")
    add("--logprobs", type=at_least(0), metavar="K", help="with --json: scores and K alternatives")
    add("--delay-ms", type=at_least(0), default=0, metavar="MS", help="pause after each token")
    add("--speculate", action="store_true", help="faster where text repeats, with the same result")
    add("--benchmark", action="store_true", help="print timings")

    add = parser.add_argument_group("images and audio, which come before the prompt").add_argument
    add("--mmproj", metavar="FILE", help="the projector; a converted hub model brings its own")
    for kind in ("image", "audio"):
        read, about = partial(_medium, kind), "both may be repeated, and keep their order"
        add(f"--{kind}", type=read, action="append", dest="media", metavar="FILE", help=about)
    parser.set_defaults(media=[])
    add("--one-tile", action="store_true", help="show the model each image whole, and no tiles")

    sampling.add_to(parser)
    experiments.add_group(parser, statistics=True)
    _add_audit_flags(parser)

    add = parser.add_argument_group("other modes").add_mutually_exclusive_group().add_argument
    add("-i", "--interactive", action="store_true", help="converse, keeping the history")
    add("--demo", action="store_true", help="continue a few built-in prompts greedily")
    return parser


def _add_audit_flags(parser: Parser) -> None:
    add = parser.add_argument_group("audit").add_argument
    for flag, (suffix, about) in _OUTPUTS.items():
        add(flag, type=output_file(suffix), metavar="FILE", help=about)
    add("--trace", choices=("ops",), help="print the time of each op")
    about = "add each op's norm, maximum and fingerprint"
    add("--trace-values", choices=("none", "summary"), default="none", help=about)
    add("--trace-run-metadata", action="store_true", help="print details of this machine")
    add("--record-model-sha256", action="store_true", help="print the model's hash")


def _refuse_what_would_be_ignored(parser: Parser, args: argparse.Namespace) -> None:
    if args.json:
        parser.forbid(args, "--delay-ms", "paces the text, which --json does not stream")
    else:
        parser.forbid(args, "--logprobs", "needs --json")
    if "image" not in dict(args.media):
        parser.forbid(args, "--one-tile", "needs --image")
    if args.dump_logits or args.dump_layers:
        reason = "does not go with a dump, which has the prompt's own values and generates nothing"
        flags = f"--json --stop --delay-ms --speculate --benchmark {sampling.STEPS}"
        parser.forbid(args, flags, reason)
        if args.temperature not in (0, 1):  # Neither of these scales the logits.
            parser.forbid(args, "--temperature", reason)


def parse(argv: list[str]) -> argparse.Namespace:
    """Returns the flags, plus `outputs`, the files to write, and `sampler`: None when greedy."""
    parser = _parser()
    if any(re.match(r"--probe[\w-]*(=|$)", word) for word in argv):
        parser.error("there is no --probe: `ember extract` writes many prompts' activations")
    args = parser.parse_args(argv)
    outputs = [(flag, vars(args)[flag[2:].replace("-", "_")]) for flag in _OUTPUTS]
    outputs += [("--activation-stats", path) for path in experiments.outputs(args)]
    args.outputs = [path for _, path in outputs if path]
    args.whole_prompt = args.ids or args.messages is not None
    if args.whole_prompt and (args.interactive or args.demo or args.media):
        parser.error("--ids and --messages give a whole prompt, so not with -i, --demo or media")
    if args.interactive or args.demo:
        for flag, path in outputs:
            if path and flag != "--dump-gguf-metadata":
                parser.error(f"{flag} records one prompt, so it is not allowed with -i or --demo")
        reason = "is not allowed with -i or --demo, which have their own prompts"
        parser.forbid(args, "-p --prompt-file", reason)
        if args.media:
            parser.error("--image and --audio belong to one prompt, so not with -i or --demo")
    args.trace = any([args.trace, args.trace_out, args.trace_chrome, args.trace_values != "none"])
    if args.delay_ms > 60_000:
        parser.error("--delay-ms must be at most 60000")
    _refuse_what_would_be_ignored(parser, args)
    prompts.form_of(args)  # This call refuses flags that disagree, before any work.
    if args.demo and args.temperature is None:
        args.temperature = 0
    args.constrained = {args.json_schema, args.json_schema_file, args.regex} != {None}
    args.sampler = sampling.chain_of(parser, args)
    return args
