"""Convert a safetensors checkpoint to GGUF."""

from ember.cli.arguments import Parser, note, output_file
from ember.convert.cache import projector_beside
from ember.convert.inputs import inputs_in
from ember.convert.sources import TYPES
from ember.errors import EmberError
from ember.formats.output import check_apart, check_writable


def main(argv: list[str]) -> None:
    parser = Parser("ember convert", __doc__)
    add, gguf = parser.add_argument, output_file(".gguf")
    add("source", help="a folder with config.json and safetensors, or a hub id")
    about = "how matrices are stored (default: auto, as they were published)"
    add("--type", choices=TYPES, default="auto", help=about)
    add("-o", "--output", type=gguf, required=True, metavar="FILE", help="the GGUF to write")
    about = "where a vision model's projector goes (default: mmproj-FILE, beside the output)"
    add("--mmproj", type=gguf, metavar="FILE", help=about)
    about = "leave out an adapter, custom code, and tensors that config.json has no place for"
    add("--ignore-extras", action="store_true", help=about)
    args = parser.parse_args(argv)
    check_writable(args.output, is_model=True)

    from ember.convert.checkpoint import find_checkpoint
    from ember.convert.projector import convert_projector, has_projector
    from ember.convert.writer import convert, refuse_extras

    checkpoint, outputs = find_checkpoint(args.source), [args.output]
    if has_projector(checkpoint):
        outputs.append(args.mmproj or projector_beside(args.output))
    elif args.mmproj:
        raise EmberError(f"{args.source} has no projector that ember converts: leave out --mmproj")
    check_apart(outputs, inputs_in(checkpoint.folder))
    if not args.ignore_extras:
        refuse_extras(checkpoint)
    for projector in outputs[1:]:
        convert_projector(checkpoint, projector, args.type)
    convert(checkpoint, args.output, args.type)
    for path in outputs:
        note(f"wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")
