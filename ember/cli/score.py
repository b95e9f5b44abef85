"""`ember score`."""

from ember.api.model import reader_of
from ember.cli import experiment_flags, model_flags, prompt_flags, reports
from ember.cli.arguments import Parser, at_least
from ember.formats.json_files import json_line
from ember.formats.prompt_fields import parse_ids


def main(argv: list[str]) -> None:
    parser = Parser(
        "ember score", "Print each token's log-probability and rank, and the perplexity."
    )
    add = parser.add_argument
    prompt_flags.add_any_prompt(parser)
    add("--continuation", metavar="TEXT", help="score only this, after the prompt")
    prompt_flags.add_exact_answers(parser)
    add("--window", type=at_least(1), metavar="N", help="tokens read at once, for long texts")
    add("--stride", type=at_least(1), metavar="N", help="how far it moves (default: the window)")
    add("--summary", action="store_true", help="leave out the table of tokens")
    add("--json", action="store_true", help="print JSON in place of the table")
    reports.add_save_and_html(parser)
    parser.set_defaults(plot=None)
    model_flags.add_model_group(parser)
    experiment_flags.add_group(parser)
    args = parser.parse_args(argv)
    prompt, continuation = prompt_flags.require_prompt(parser, args), args.continuation
    if args.ids and continuation is not None:
        continuation = parse_ids(continuation)

    model = reports.load(parser, args, args.prompt_file, args.messages)
    if args.exact_answers and continuation is not None:
        read = reader_of(model).one(prompt, continuation, exact=True, any_length=True)
        prompt, continuation = read.ids[: read.prompt_length], read.ids[read.prompt_length :]
    experiment = experiment_flags.experiment_of(args, model)
    score = model.score(
        prompt, experiment, continuation=continuation, window=args.window, stride=args.stride
    )
    experiment_flags.report(experiment)
    if args.save:
        score.save(args.save)
    reports.draw(args, score)
    logprobs, ranks = score.logprobs.tolist(), score.ranks.tolist()
    if args.json:
        report = {"schema_version": 1, "total": score.total, "perplexity": score.perplexity}
        each = {"tokens": score.tokens, "start": score.start, "logprobs": logprobs, "ranks": ranks}
        print(json_line(report | {"scored": score.n_scored} | ({} if args.summary else each)))
        return
    if not args.summary:
        print(f"{'index':>7}{'id':>8}{'logprob':>11}{'rank':>8}  token")
        for i, (logprob, rank) in enumerate(zip(logprobs, ranks, strict=True), score.start):
            [token] = model.tokenizer.labels([score.tokens[i]])
            print(f"{i:7}{score.tokens[i]:8}{logprob:11.4f}{rank:8}  {token!r}")
    print(
        f"{score.n_scored} tokens: log-probability {score.total:.4f}, "
        f"perplexity {score.perplexity:.4f}"
    )
