"""`ember replay`."""

from ember.cli.arguments import Parser, note
from ember.cli.model_flags import add_gpu, add_threads, add_type, gpu_options
from ember.errors import EmberError
from ember.research import replay


def main(argv: list[str]) -> None:
    parser = Parser("ember replay", "Run a manifest again. Exit 0 only if every hash agrees.")
    parser.add_argument("manifest", help="a file from --write-run-manifest")
    parser.add_argument("-m", "--model", help="default: the recorded path, or beside the manifest")
    parser.add_argument("--tokenizer", metavar="FILE", help="likewise, if the run used one")
    parser.add_argument("--mmproj", metavar="FILE", help="likewise")
    about = "likewise; give it once for each image or clip, in order"
    parser.add_argument("--media", action="append", metavar="FILE", help=about)
    about = "likewise, for each adapter; the strengths are the recorded ones"
    parser.add_argument("--lora", action="append", dest="adapters", metavar="SOURCE", help=about)
    add_type(parser)
    add_threads(parser)
    add_gpu(parser)
    args = parser.parse_args(argv)
    files = {
        name: vars(args)[name] for name in ("tokenizer", "mmproj", "media", "type", "adapters")
    }
    result = replay(args.manifest, args.model, threads=args.threads, **files, **gpu_options(args))
    if not result.ok:
        raise EmberError("the replay differs: " + "; ".join(result.causes))
    for each in result.notes:
        note(each)
    print(f"identical: every hash of {result.steps_checked} step(s) agrees")
