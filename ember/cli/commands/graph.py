"""Trace the next token back through neurons or transcoders.

This makes an attribution graph of one prompt. Its strongest nodes are then removed in the real
model, to check it. With --sae and a set of transcoders, their features take the neurons' place.
"""

from ember.cli import reports
from ember.cli.arguments import at_least, output_file
from ember.cli.flags import prompts
from ember.cli.flags.jobs import JobParser
from ember.formats.given_prompts import parse_ids
from ember.formats.json_files import Json
from ember.research import attribution_graph


def _parser() -> JobParser:
    parser = JobParser("ember graph", __doc__, attribution_graph)
    prompts.add_any_prompt(parser)
    about = "a token whose logit to explain; repeat it for more (default: the likeliest)"
    parser.add("--right", about, action="append", metavar="TEXT")
    about = "a token whose logit is taken from those (default: the mean logit)"
    parser.add("--wrong", about, metavar="TEXT")
    count, share = {"type": at_least(1), "metavar": "N"}, {"type": float, "metavar": "SHARE"}
    parser.add("--max-nodes", "to trace (default: 200 neurons, or 7,500 features)", **count)
    about = "the influence that the kept nodes have (default: 1 for neurons, 0.8 for features)"
    parser.add("--node-threshold", about, **share)
    parser.add("--edge-threshold", "the influence that the kept edges have", **share)
    parser.add("--max-edges", "the most edges to keep", **count)
    about = "first positions whose MLPs count as constants (default: a token such as BOS)"
    parser.add("--skip", about, type=at_least(0), metavar="N")
    about = "how many of the strongest nodes to remove in the real model"
    parser.add("--verify", about, type=at_least(0), metavar="N", default=10)
    add = reports.add_flags(parser, listed="nodes shown", edges=True).add_argument
    about = "the graph for Neuronpedia's viewer"
    add("--viewer", type=output_file(".json"), metavar="FILE", help=about)
    add("--scan", metavar="ID", help="in that file, the model's id on Neuronpedia")
    return parser


def main(argv: list[str]) -> None:
    args = (parser := _parser()).parse_args(argv)
    if not args.viewer:
        parser.forbid(args, "--scan", "needs --viewer")
    prompt = prompts.require_prompt(parser, args)
    if args.ids:
        args.right = args.right and [token for text in args.right for token in parse_ids(text)]
        args.wrong = args.wrong and parse_ids(args.wrong)
    model = reports.load(args)
    graph = attribution_graph(model, prompt, **parser.options(args, model))

    def whole_graph() -> Json:
        return {"nodes": [node._asdict() for node in graph.nodes], "edges": graph.edges}

    if args.viewer:
        graph.save_graph(args.viewer, scan=args.scan)
    reports.finish(args, model, graph, whole_graph)
