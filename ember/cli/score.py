"""`ember score`."""

from ember.cli import arguments
from ember.cli.arguments import DEFAULT_MODEL, MODEL_HELP, Parser, at_least, note
from ember.formats.json_files import json_line


def main(argv: list[str]) -> None:
    parser = Parser(
        "ember score", "Print each token's log-probability and rank, and the perplexity."
    )
    add = parser.add_argument
    add("-m", "--model", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    arguments.add_prompt(parser, "")
    add("--continuation", metavar="TEXT", help="score only this, after the prompt")
    add("--window", type=at_least(1), metavar="N", help="tokens read at once, for long texts")
    add("--stride", type=at_least(1), metavar="N", help="how far it moves (default: the window)")
    add("--summary", action="store_true", help="leave out the table of tokens")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json to use in place of the file's own")
    arguments.add_zeroing(parser)
    arguments.add_threads(parser)
    arguments.add_numa(parser)
    args = parser.parse_args(argv)
    if len(args.zero_layer_output) > 1:
        parser.error("one experiment a run: give one --zero-layer-output")
    if (text := arguments.read_prompt(args)) is None:
        parser.error("give the text with -p or --prompt-file, or pipe it in")

    model, zeroing = arguments.load_model(args), next(iter(args.zero_layer_output), None)
    options = {name: vars(args)[name] for name in ("continuation", "window", "stride")}
    score = model.score(text, zeroing, **options)
    if zeroing:
        note(f"{zeroing.name} made {zeroing.interventions} intervention(s)")
    logprobs, ranks = score.logprobs.tolist(), score.ranks.tolist()
    if args.json:
        report = {"schema_version": 1, "total": score.total, "perplexity": score.perplexity}
        each = {"tokens": score.tokens, "start": score.start, "logprobs": logprobs, "ranks": ranks}
        print(json_line(report | {"scored": len(ranks)} | ({} if args.summary else each)))
        return
    if not args.summary:
        print(f"{'index':>7}{'id':>8}{'logprob':>11}{'rank':>8}  token")
        for i, (logprob, rank) in enumerate(zip(logprobs, ranks, strict=True), score.start):
            token = model.tokenizer._decoder(after=[-1]).whole([score.tokens[i]])
            print(f"{i:7}{score.tokens[i]:8}{logprob:11.4f}{rank:8}  {token!r}")
    print(
        f"{len(ranks)} tokens: log-probability {score.total:.4f}, perplexity {score.perplexity:.4f}"
    )
