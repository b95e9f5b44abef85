"""`ember check`."""

import ember
from ember.cli.arguments import Parser
from ember.cli.model_flags import MODEL_HELP, add_gpu, add_precision, gpu_options
from ember.errors import EmberError
from ember.levels import choose_level
from ember.research.validation import run_checks


def main(argv: list[str]) -> None:
    parser = Parser("ember check", "Test ember's promises on one model file and this CPU.")
    parser.add_argument("model", help=MODEL_HELP)
    add_precision(parser)
    add_gpu(parser)
    args = parser.parse_args(argv)
    model = ember.load(args.model, precision=args.precision or "high", **gpu_options(args))
    print(f"ember {ember.__version__} at level {choose_level()} on {model.path}")
    failures = 0
    for name, passed, detail in run_checks(model):
        print(f"{'pass' if passed else 'FAIL'}  {name:32}{detail}", flush=True)
        failures += not passed
    if failures:
        raise EmberError(f"{failures} check(s) failed")
