"""Reads the files of one coder or of a set, into the fields of an `SAE`."""

import os
from pathlib import Path

from ember.formats.sae.coder import Coder, Training
from ember.formats.sae.finding import find_weights, format_at
from ember.formats.sae.options import LoadOptions, checked_options, checked_stage
from ember.formats.sae.releases import known_center, known_scaling_factor
from ember.formats.sae.sets import Listing, in_set, require_one_set
from ember.formats.sae.stored import StoredArrays

Opened = tuple[StoredArrays, Coder, Training, LoadOptions]


def _read(path: Path) -> tuple[StoredArrays, Coder, Training]:
    return (arrays := StoredArrays(path)), *format_at(path).read(arrays)


def read_one(source: str | os.PathLike[str], given: LoadOptions) -> Opened:
    options = checked_options(*given)
    arrays, coder, training = _read(find_weights(source))
    # A release's facts become options, so that a record has them wherever the folder is copied.
    if options.center is None and training.center is None:
        options = options._replace(center=known_center(arrays.path))
    if options.scaling_factor is None and training.needs_scaling:
        options = options._replace(scaling_factor=known_scaling_factor(arrays.path))
    return arrays, coder, training, options


def read_set(listing: Listing, given: LoadOptions) -> list[Opened]:
    stages = checked_stage("site", given.site), checked_stage("output_site", given.output_site)
    members = []
    for layer, path in enumerate(listing.members):
        arrays, coder, training = _read(path)
        site, output_site = (stage and f"{layer}:{stage}" for stage in stages)
        options = checked_options(site, output_site, *given[2:])
        training = in_set(listing, layer, coder, training, (site, output_site))
        members.append((arrays, coder, training, options))
    require_one_set(listing, [training for _, _, training, _ in members])
    return members
