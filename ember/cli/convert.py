"""`ember convert`."""

from pathlib import Path

from ember.cli.arguments import Parser, note
from ember.convert.sources import TYPES, projector_beside
from ember.errors import EmberError
from ember.formats.output import check_apart, check_writable


def main(argv: list[str]) -> None:
    parser = Parser("ember convert", "Convert a safetensors checkpoint to GGUF.")
    parser.add_argument("source", help="a folder with config.json and safetensors, or a hub id")
    parser.add_argument(
        "--type",
        type=str.lower,
        choices=TYPES,
        default="auto",
        help="how matrices are stored (default: auto, as they were published)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF to write"
    )
    about = "where a vision model's projector goes (default: mmproj-FILE, beside the output)"
    parser.add_argument("--mmproj", type=Path, metavar="FILE", help=about)
    args = parser.parse_args(argv)
    check_writable(args.output, is_model=True)

    from ember.convert.checkpoint import find_checkpoint
    from ember.convert.projector import convert_projector, has_projector
    from ember.convert.writer import convert

    checkpoint, outputs = find_checkpoint(args.source), [args.output]
    if has_projector(checkpoint):
        outputs.append(args.mmproj or projector_beside(args.output))
        check_apart(outputs, ())
        convert_projector(checkpoint, outputs[1], args.type)
    elif args.mmproj:
        raise EmberError(f"{args.source} has no projector that ember converts: leave out --mmproj")
    convert(checkpoint, args.output, args.type)
    for path in outputs:
        note(f"wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")
