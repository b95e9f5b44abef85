"""The flags of plain `ember`, and the rules for combining them."""

import argparse
from pathlib import Path

import ember
from ember.cli.arguments import MODEL_HELP, Parser, add_arch, add_threads, at_least, checked
from ember.experiments import ZeroLayerOutput

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_OUTPUTS = {
    "--write-run-manifest": "record the run, for `ember replay`",
    "--dump-logits": "write the prompt's last logits as NPY, and generate nothing",
    "--dump-layers": "write each layer's last output as raw f32, and generate nothing",
    "--dump-gguf-metadata": "write the model's keys as JSON",
    "--trace-out": "write every op as JSON",
    "--trace-chrome": "write every op for Perfetto",
}
_USAGE = """\
ember [-m MODEL] [-p PROMPT] [options]
       ember convert SOURCE --type TYPE --output FILE
       ember info [MODEL]
       ember replay MANIFEST
       ember compare MODEL [MODEL]
       ember check MODEL
       ember bench-decode -m MODEL"""


def _parser() -> Parser:
    about = "Continue a prompt. The generated text goes to stdout, and all else to stderr."
    parser = Parser("ember", about, _USAGE)
    parser.add_argument("-V", "--version", action="version", version=f"ember {ember.__version__}")

    group = parser.add_argument_group("model")
    add = group.add_argument
    add("-m", "--model", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    add_arch(group)
    add("--tokenizer", metavar="FILE", help="a tokenizer.json to use in place of the file's own")
    add("--max-seq-len", type=at_least(1), metavar="N", help="cap the model's context")
    add_threads(group)
    add("--backend", choices=("native", "reference"), default="native", help="default: native")

    add = parser.add_argument_group("generation").add_argument
    add("-p", "--prompt", default="The", metavar="TEXT", help="raw text (default: The)")
    add("-n", "--max-tokens", type=at_least(0), default=20, metavar="N", help="default: 20")
    add(
        "-t", "--temperature", type=float, default=0.8, metavar="T", help="0: greedy (default: 0.8)"
    )
    add("--top-k", type=at_least(1), metavar="K", help="then keep the K best tokens")
    add("--top-p", type=float, metavar="P", help="then keep the best that reach probability P")
    add("--seed", type=at_least(0), metavar="N", help="default: drawn, and printed")
    add("--delay-ms", type=at_least(0), default=0, metavar="MS", help="pause after each token")
    add("--benchmark", action="store_true", help="print timings")

    add = parser.add_argument_group("experiments, one a run").add_argument
    add("--activation-stats", type=Path, metavar="FILE", help="write norms and hashes as JSON")
    add(
        "--zero-layer-output",
        type=checked(ZeroLayerOutput),
        action="append",
        default=[],
        metavar="LAYER:STAGE",
        help="zero the attention, mlp or layer output of a layer, counted from 0",
    )

    _add_audit_flags(parser)

    add = parser.add_argument_group("other modes").add_mutually_exclusive_group().add_argument
    add("-i", "--interactive", action="store_true", help="continue each line that is typed")
    add("--demo", action="store_true", help="continue a few built-in prompts greedily")
    return parser


def _add_audit_flags(parser: Parser) -> None:
    add = parser.add_argument_group("audit").add_argument
    for flag, about in _OUTPUTS.items():
        add(flag, type=Path, metavar="FILE", help=about)
    add("--trace", type=str.lower, choices=("ops",), help="print the time of each op")
    add(
        "--trace-values",
        type=str.lower,
        choices=("none", "summary"),
        default="none",
        help="add each op's norm and fingerprint",
    )
    add("--trace-run-metadata", action="store_true", help="print details of this machine")
    add("--record-model-sha256", action="store_true", help="print the model's hash")


def parse(argv: list[str]) -> argparse.Namespace:
    """The flags, plus `outputs`, the files to write, and `sampler`, which is None when greedy."""
    parser = _parser()
    args = parser.parse_args(argv)
    if len(args.zero_layer_output) + bool(args.activation_stats) > 1:
        parser.error("one experiment a run: give --activation-stats or one --zero-layer-output")
    outputs = {
        flag: vars(args)[flag[2:].replace("-", "_")] for flag in (*_OUTPUTS, "--activation-stats")
    }
    args.outputs = [path for path in outputs.values() if path]
    for flag, path in outputs.items():
        if path and (args.interactive or args.demo) and flag != "--dump-gguf-metadata":
            parser.error(f"{flag} records one prompt, so it is not allowed with -i or --demo")
    args.trace = bool(
        args.trace or args.trace_out or args.trace_chrome or args.trace_values != "none"
    )
    try:
        chain = ember.SamplerChain(args.seed).temperature(args.temperature)
        chain = chain if args.top_k is None else chain.top_k(args.top_k)
        chain = chain if args.top_p is None else chain.top_p(args.top_p)
    except ember.EmberError as error:
        parser.error(str(error))
    args.sampler = None if args.temperature == 0 or args.demo else chain
    return args
