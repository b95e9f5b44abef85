"""--held-out: the rows of a file that only test what a command has found with the others."""

import argparse
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ember.cli.arguments import at_least
from ember.errors import EmberError

_LEAST = 8  # Fewer rows give no sound interval.
_MOST = 32  # The default holds out no more, since a held-out pair is run in 105 circuits.


def add_held_out(group: argparse._ArgumentGroup, about: str) -> None:
    about += f" (default: a quarter, from {_LEAST} to {_MOST}, of {2 * _LEAST} or more)"
    group.add_argument("--held-out", help=about, type=at_least(0), metavar="N")


def held_out(args: argparse.Namespace, keys: Sequence[Hashable], too_many: str) -> list[int]:
    """The numbers of some rows, drawn by --seed. Rows with equal `keys` stay together."""
    alike = defaultdict[Hashable, list[int]](list)
    for number, key in enumerate(keys):
        alike[key].append(number)
    if (wanted := args.held_out) is None:
        wanted = min(max(_LEAST, len(keys) // 4), _MOST)
        wanted = wanted if len(keys) >= 2 * _LEAST and len(alike) > 1 else 0
    groups, held = list(alike.values()), list[int]()
    for index in np.random.RandomState(np.random.MT19937(args.seed)).permutation(len(groups))[1:]:
        held += groups[index] if len(held) < wanted else []
    if args.held_out and len(held) < wanted:
        raise EmberError(f"holding out {wanted} {too_many}")
    return sorted(held)
