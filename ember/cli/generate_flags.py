"""The flags of plain `ember`, and the rules for combining them."""

import argparse
from pathlib import Path

import ember
from ember.cli.arguments import MODEL_HELP, Parser, at_least, checked
from ember.experiments import ZeroLayerOutput
from ember.models import FAMILIES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_USAGE = """\
ember [-m MODEL] [-p PROMPT] [options]
       ember convert SOURCE --type TYPE --output FILE
       ember info [MODEL]"""


def _parser() -> Parser:
    about = "Continue a prompt. The generated text goes to stdout, and all else to stderr."
    parser = Parser("ember", about, _USAGE)
    parser.add_argument("-V", "--version", action="version", version=f"ember {ember.__version__}")

    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    add("--arch", type=str.lower, choices=FAMILIES, help="fail unless the file is of this family")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json to use in place of the file's own")
    add("--max-seq-len", type=at_least(1), metavar="N", help="cap the model's context")
    add("--threads", type=at_least(1), metavar="N", help="default: the physical cores available")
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

    add = parser.add_argument_group("other modes").add_mutually_exclusive_group().add_argument
    add("--dump-logits", type=Path, metavar="FILE", help="write the prompt's last logits as NPY")
    add("-i", "--interactive", action="store_true", help="continue each line that is typed")
    add("--demo", action="store_true", help="continue a few built-in prompts greedily")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """The flags, plus `sampler`: None when greedy."""
    parser = _parser()
    args = parser.parse_args(argv)
    if len(args.zero_layer_output) + bool(args.activation_stats) > 1:
        parser.error("one experiment a run: give --activation-stats or one --zero-layer-output")
    if args.activation_stats and (args.interactive or args.demo):
        parser.error("--activation-stats records one prompt, so it excludes -i and --demo")
    try:
        chain = ember.SamplerChain(args.seed).temperature(args.temperature)
        chain = chain if args.top_k is None else chain.top_k(args.top_k)
        chain = chain if args.top_p is None else chain.top_p(args.top_p)
    except ember.EmberError as error:
        parser.error(str(error))
    args.sampler = None if args.temperature == 0 or args.demo else chain
    return args
