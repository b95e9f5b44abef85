"""Time decoding alone.

It decodes one id again and again from an empty cache, and prints JSON.
"""

import time
from statistics import median

from ember.cli.arguments import Parser, at_least
from ember.cli.flags import models
from ember.cli.host import describe_host
from ember.errors import EmberError
from ember.formats.json_files import json_text
from ember.formats.recorded_paths import recorded_path


def main(argv: list[str]) -> None:
    parser = Parser("ember bench-decode", __doc__)
    add = parser.add_argument
    add("-m", "--model", required=True, help=models.MODEL_HELP)
    models.add_arch(parser)
    add("-n", "--tokens", type=at_least(1), default=128, metavar="N", help="default: 128")
    add("--warmups", type=at_least(0), default=2, metavar="N", help="default: 2")
    add("-r", "--repetitions", type=at_least(1), default=5, metavar="N", help="default: 5")
    add("--token-id", type=at_least(0), default=1, metavar="ID", help="default: 1")
    add("--max-seq-len", type=at_least(1), metavar="N", help="cap the model's context")
    models.add_type(parser)
    models.add_precision(parser)
    models.add_hardware(parser, numa=True)
    args = parser.parse_args(argv)
    model = models.open_model(args.model, args)
    limit = model.context(args.max_seq_len).n_ctx
    if args.tokens > limit:
        raise EmberError(f"{args.tokens} tokens do not fit the context of {limit}")

    def repetition() -> int:
        context, start = model.context(), time.perf_counter_ns()
        for _ in range(args.tokens):
            context.decode([args.token_id])
        return time.perf_counter_ns() - start

    samples = [repetition() for _ in range(args.warmups + args.repetitions)][args.warmups :]
    host = describe_host(model)
    report = {
        "schema_version": 1,
        "model": recorded_path(model.path),
        "architecture": model.info.architecture,
        **{name: vars(args)[name] for name in ("tokens", "warmups", "repetitions", "token_id")},
        "max_seq_len": limit,
        "precision": model.precision,
        "threads": host["threads"],
        "median_ns": int(median(samples)),
        "median_tokens_per_second": args.tokens * 1e9 / median(samples),
        "samples_ns": samples,
        "samples_tokens_per_second": [args.tokens * 1e9 / ns for ns in samples],
        "run_metadata": host,
    }
    print(json_text(report), end="")
