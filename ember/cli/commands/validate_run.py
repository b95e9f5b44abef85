"""Check an extraction's rows and hashes, and print JSON."""

from pathlib import Path

from ember.cli.arguments import Parser
from ember.formats.json_files import json_text
from ember.research import validate_run


def main(argv: list[str]) -> None:
    parser = Parser("ember validate-run", __doc__)
    parser.add_argument("directory", type=Path, metavar="DIR", help="a run directory")
    parser.add_argument("--require-layers", action="store_true", help="fail if it has no layer")
    args = parser.parse_args(argv)
    print(json_text(validate_run(args.directory, args.require_layers)), end="")
