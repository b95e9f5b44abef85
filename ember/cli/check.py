"""`ember check`."""

import ember
from ember.audit.selfcheck import run_checks
from ember.audit.speed import measure_speeds
from ember.backends.capacity import cpu_name
from ember.backends.cpu.kernels import choose_threads
from ember.cli.arguments import Parser
from ember.cli.model_flags import (
    MODEL_HELP,
    add_bos,
    add_gpu,
    add_precision,
    add_threads,
    add_type,
    gpu_options,
)
from ember.errors import EmberError
from ember.levels import choose_level


def main(argv: list[str]) -> None:
    parser = Parser("ember check", "Test ember's promises on one model file and this CPU.")
    parser.add_argument("model", help=MODEL_HELP)
    add_type(parser)
    add_bos(parser)
    add_precision(parser)
    add_threads(parser)
    add_gpu(parser)
    about = "time decode and prefill against this CPU's limits, in place of the checks"
    parser.add_argument("--speed", action="store_true", help=about)
    args = parser.parse_args(argv)
    if args.speed and args.gpu_layers:
        parser.error("--speed measures the CPU, and takes no --gpu-layers")
    if args.speed:
        parser.forbid(args, "--bos", "is for text, and --speed reads none")
    options = {"type": args.type, "bos": args.bos, **gpu_options(args)}
    model = ember.load(args.model, args.threads, args.precision or "high", **options)
    print(f"ember {ember.__version__} at level {choose_level()} on {model.path}")
    if args.speed:
        print(f"{cpu_name()}; {choose_threads(args.threads)} thread(s)")
        _print_speeds(model)
    else:
        _print_checks(model)


def _print_speeds(model: ember.Model) -> None:
    for speed in measure_speeds(model):
        limit = f"{speed.limit_name} ({speed.limit / 1e9:.1f} G {speed.unit}/s)"
        rate = f"{speed.tokens_a_second:9.1f} tokens/s"
        print(f"{speed.job:12}{rate}{speed.share:6.0%} of {limit}", flush=True)


def _print_checks(model: ember.Model) -> None:
    failures = 0
    for name, passed, detail in run_checks(model):
        print(f"{'pass' if passed else 'FAIL'}  {name:32}{detail}", flush=True)
        failures += not passed
    if failures:
        raise EmberError(f"{failures} check(s) failed")
