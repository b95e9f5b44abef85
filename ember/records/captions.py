"""Says where a result came from: its model, its prompts, and where they were corrupted."""

from dataclasses import replace

import numpy as np

from ember.display.labels import Axis, counted
from ember.display.views import About
from ember.records.origin import Origin
from ember.row_tokens import RowToken, shared_length


def _differ(first: int, second: int) -> bool:
    """The rows of two images have the same placeholder ids, so the rows themselves decide."""
    if shared_length([first], [second]):
        return False
    if first == second and isinstance(first, RowToken) and isinstance(second, RowToken):
        return not np.array_equal(*(each.source.rows()[each.index] for each in (first, second)))
    return True


def corrupted_positions(origin: Origin | None) -> frozenset[int]:
    """Where the first corrupt prompt differs from the first clean one."""
    if origin is None or "corrupt" not in origin.prompts:
        return frozenset()
    pairs = zip(origin.prompts["clean"][0], origin.prompts["corrupt"][0], strict=True)
    return frozenset(position for position, pair in enumerate(pairs) if _differ(*pair))


def _first_prompts(origin: Origin) -> dict[str, Axis]:
    names = {"prompt": "prompt", "prompts": "prompt", "clean": "clean", "corrupt": "corrupt"}
    corrupted, first = corrupted_positions(origin), "first " if origin.n_prompts > 1 else ""
    return {
        first + names[name]: replace(Axis.of_prompt(origin.labels(ids[0])), corrupted=corrupted)
        for name, ids in origin.prompts.items()
        if name in names and ids
    }


def about_of(
    origin: Origin | None, data: str = "", *, averaged: bool = False, with_prompts: bool = True
) -> About:
    """`data` says what the model read, if a count of the origin's prompts would not."""
    if origin is None:
        return About(facts=lambda: {"Model": "unknown: this result has no record of its origin"})
    if not data:
        data = counted(origin.n_prompts, "prompt pair" if "clean" in origin.prompts else "prompt")
        data = f"mean of {data}" if averaged and origin.n_prompts > 1 else data
    edited = ", under an experiment's edits" if origin.is_edited else ""
    prompts = _first_prompts(origin) if with_prompts else {}
    fast = " at precision fast" if origin.model.precision == "fast" else ""
    return About(f"{origin.model.name}{fast}, {data}{edited}.", prompts, origin.facts)
