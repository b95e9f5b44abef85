"""`ember convert`."""

from pathlib import Path

from ember.cli.arguments import Parser, note
from ember.formats.output import check_writable


def main(argv: list[str]) -> None:
    parser = Parser("ember convert", "Convert a safetensors checkpoint to GGUF.")
    parser.add_argument("source", help="a folder with config.json and safetensors, or a hub id")
    parser.add_argument(
        "--type",
        type=str.lower,
        choices=("f32", "f16", "bf16", "q8_0"),
        default="q8_0",
        help="how matrices are stored (default: q8_0)",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    args = parser.parse_args(argv)
    check_writable(args.output, is_model=True)

    from ember.formats.convert import convert, find_checkpoint

    convert(find_checkpoint(args.source), args.output, args.type)
    note(f"wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB)")
