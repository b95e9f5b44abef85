"""Estimate a patching sweep from gradients.

One backward pass for each pair estimates every cell of `ember patch`. The largest estimates are
then checked by running them.
"""

from ember.cli.arguments import at_least
from ember.cli.commands import patch
from ember.cli.flags.jobs import JobParser
from ember.research import attribution_patching


def main(argv: list[str]) -> None:
    parser = JobParser("ember attribution-patch", __doc__, attribution_patching)
    about = "default: exact over neurons, experts or features, or with --metric-site; else relp"
    parser.add("--rule", about)
    parser.add("--verify", "run the K largest effects exactly", type=at_least(0), metavar="K")
    patch.run(parser, argv)
