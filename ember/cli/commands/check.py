"""Test ember's promises on one model file and this CPU."""

import ember
from ember.audit.selfcheck import run_checks
from ember.audit.speed import measure_scaling, measure_speeds
from ember.backends.capacity import cpu_name
from ember.backends.cpu.kernels import choose_threads
from ember.cli.arguments import Parser
from ember.cli.flags import models
from ember.errors import EmberError
from ember.levels import choose_level


def main(argv: list[str]) -> None:
    parser = Parser("ember check", __doc__)
    parser.add_argument("model", help=models.MODEL_HELP)
    models.add_type(parser)
    models.add_bos(parser)
    models.add_precision(parser)
    models.add_hardware(parser)
    about = "time the model against this CPU's limits and on fewer threads, in place of the checks"
    parser.add_argument("--speed", action="store_true", help=about)
    args = parser.parse_args(argv)
    if args.speed and args.gpu_layers:
        parser.error("--speed measures the CPU, and takes no --gpu-layers")
    if args.speed:
        parser.forbid(args, "--bos", "is for text, and --speed reads none")
    model = models.open_model(args.model, args)
    print(f"ember {ember.__version__} at level {choose_level()} on {model.path}")
    if args.speed:
        print(f"{cpu_name()}; {choose_threads(args.threads)} thread(s)")
        _print_speeds(model)
        if choose_threads(args.threads) > 1:
            _print_scaling(model)
    else:
        _print_checks(model)


def _print_speeds(model: ember.Model) -> None:
    for speed in measure_speeds(model):
        limit = f"{speed.limit_name} ({speed.limit / 1e9:.1f} G {speed.unit}/s)"
        rate = f"{speed.tokens_a_second:9.1f} tokens/s"
        print(f"{speed.job:12}{rate}{speed.share:6.0%} of {limit}", flush=True)


def _print_scaling(model: ember.Model) -> None:
    for threads, ratios in measure_scaling(model).items():
        if threads > 1:
            each = ", ".join(f"{job} {ratio:.2f}" for job, ratio in ratios.items())
            print(f"{threads:3} threads against one: {each}")


def _print_checks(model: ember.Model) -> None:
    failures = 0
    for name, passed, detail in run_checks(model):
        print(f"{'pass' if passed else 'FAIL'}  {name:32}{detail}", flush=True)
        failures += not passed
    if failures:
        raise EmberError(f"{failures} check(s) failed")
