"""`ember bench-decode`: decode speed alone, with no tokenizer and no sampling."""

import time
from statistics import median

import ember
from ember.cli.arguments import Parser, at_least
from ember.cli.host import describe_host
from ember.cli.model_flags import (
    MODEL_HELP,
    add_arch,
    add_gpu,
    add_numa,
    add_precision,
    add_threads,
    add_type,
    check_arch,
    gpu_options,
)
from ember.errors import EmberError
from ember.formats.json_files import json_text
from ember.formats.recorded_paths import recorded_path


def main(argv: list[str]) -> None:
    parser = Parser("ember bench-decode", "Time decoding one id again and again, and print JSON.")
    add = parser.add_argument
    add("-m", "--model", required=True, help=MODEL_HELP)
    add_arch(parser)
    add("-n", "--tokens", type=at_least(1), default=128, metavar="N", help="default: 128")
    add("--warmups", type=at_least(0), default=2, metavar="N", help="default: 2")
    add("-r", "--repetitions", type=at_least(1), default=5, metavar="N", help="default: 5")
    add("--token-id", type=at_least(0), default=1, metavar="ID", help="default: 1")
    add("--max-seq-len", type=at_least(1), metavar="N", help="cap the model's context")
    add_type(parser)
    add_precision(parser)
    add_threads(parser)
    add_numa(parser)
    add_gpu(parser)
    args = parser.parse_args(argv)
    options = {"type": args.type, "numa": args.numa, **gpu_options(args)}
    model = ember.load(args.model, args.threads, args.precision or "high", **options)
    check_arch(args.arch, model)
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
