"""Print each token's log-probability, and the perplexity."""

from ember.api.access import reader_of
from ember.cli import reports
from ember.cli.arguments import Parser, at_least
from ember.cli.flags import experiments, models, prompts
from ember.formats.given_prompts import parse_ids
from ember.formats.json_files import json_line


def main(argv: list[str]) -> None:
    parser = Parser("ember score", __doc__)
    add = parser.add_argument
    prompts.add_any_prompt(parser)
    add("--continuation", metavar="TEXT", help="score only this, after the prompt")
    prompts.add_exact_answers(parser)
    add("--window", type=at_least(1), metavar="N", help="tokens read at once, for long texts")
    add("--stride", type=at_least(1), metavar="N", help="how far it moves (default: the window)")
    add("--summary", action="store_true", help="leave out the table of tokens")
    add("--json", action="store_true", help="print JSON in place of the table")
    reports.add_save_and_html(parser)
    models.add_model_group(parser)
    experiments.add_group(parser)
    args = parser.parse_args(argv)
    prompt, continuation = prompts.require_prompt(parser, args), args.continuation
    if args.ids and continuation is not None:
        continuation = parse_ids(continuation)

    model = reports.load(args)
    if args.exact_answers and continuation is not None:
        read = reader_of(model).one(prompt, continuation, exact=True, any_length=True)
        prompt, continuation = read.prompt_ids, read.ids[read.prompt_length :]
    args.experiment = experiment = experiments.experiment_of(args, model)
    score = model.score(
        prompt, experiment, continuation=continuation, window=args.window, stride=args.stride
    )
    reports.write(args, model, score)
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
    figures = f"log-probability {score.total:.4f}, perplexity {score.perplexity:.4f}"
    print(f"{score.n_scored} tokens: {figures}")
