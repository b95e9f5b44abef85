"""Says where a result came from: its model, its prompts and answers, and its settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ember.display.labels import Axis, counted, quoted
from ember.display.views import About, Case
from ember.formats.json_files import Json
from ember.records.choices import choices_of
from ember.records.origin import Origin
from ember.row_tokens import RowToken, shared_length

_HELD_OUT = "held_out_"
_ALONE = ("prompt", "prompts")  # These need no name beside their text.
_PAIRED = ("clean", "positive")
_ANSWERS = ("right", "wrong", "answer")
_MOST_ANSWER_TOKENS = 100


def _differ(first: int, second: int) -> bool:
    """The rows of two images have the same placeholder ids, so the rows themselves decide."""
    if shared_length([first], [second]):
        return False
    if first == second and isinstance(first, RowToken) and isinstance(second, RowToken):
        return not np.array_equal(*(each.source.rows()[each.index] for each in (first, second)))
    return True


def _differences(clean: Sequence[int], corrupt: Sequence[int]) -> frozenset[int]:
    pairs = zip(clean, corrupt, strict=True)
    return frozenset(position for position, pair in enumerate(pairs) if _differ(*pair))


def corrupted_positions(origin: Origin | None) -> frozenset[int]:
    """Where the first corrupt prompt differs from the first clean one."""
    if origin is None or "corrupt" not in origin.prompts:
        return frozenset()
    return _differences(origin.prompts["clean"][0], origin.prompts["corrupt"][0])


def _groups(origin: Origin) -> dict[str, dict[str, list[list[int]]]]:
    """The lists of prompts that go together, by what their arguments' names begin with."""
    groups: dict[str, dict[str, list[list[int]]]] = {"": {}, _HELD_OUT: {}}
    for name, prompts in origin.prompts.items():
        prefix = _HELD_OUT if name.startswith(_HELD_OUT) else ""
        groups[prefix][name.removeprefix(prefix)] = prompts
    return groups


def _count(group: dict[str, list[list[int]]]) -> int:
    return max(map(len, group.values()), default=0)


def _texts(origin: Origin, group: dict[str, list[list[int]]], number: int) -> dict[str, Axis]:
    own = {name: prompts[number] for name, prompts in group.items() if number < len(prompts)}
    is_pair = {"clean", "corrupt"} <= own.keys()
    corrupted = _differences(own["clean"], own["corrupt"]) if is_pair else frozenset()
    return {
        "" if name in _ALONE else name: replace(
            Axis.of_bytes(origin.token_bytes(ids)), corrupted=corrupted
        )
        for name, ids in own.items()
    }


def _answers(origin: Origin, measure: Json) -> str:
    """A prompt's answers in words, such as "right “·Mary”, wrong “·John”".

    An `answer` is one text, and the others are sets.
    """
    said = [f"{measure['site']}{measure['index']}"] if "index" in measure else []
    for key in filter(measure.get, _ANSWERS):
        pieces = origin.token_bytes(measure[key][:_MOST_ANSWER_TOKENS])
        tokens = Axis.of_bytes([b"".join(pieces)] if key == "answer" else pieces).labels
        n_more = len(measure[key]) - len(pieces)
        more = [f"and {counted(n_more, 'more token')}"] if n_more else []
        said.append(" ".join([key, *map(quoted, tokens), *more]))
    return ", ".join(said)


def _cases(origin: Origin) -> Iterator[Case]:
    for prefix, group in _groups(origin).items():
        noun = "pair" if group.keys() & _PAIRED else "prompt"
        noun, count = f"held-out {noun}" if prefix else noun, _count(group)
        measures = origin.arguments.metrics.get(f"{prefix}metric", {}).get("by_prompt", [])
        for number in range(count):
            answers = _answers(origin, measures[number]) if number < len(measures) else ""
            name = f"{noun} {number}" if count > 1 else noun
            yield Case(name, _texts(origin, group, number), answers)


def about_of(
    origin: Origin | None, data: str = "", *, averaged: bool = False, with_prompts: bool = True
) -> About:
    """`data` says what the model read, if a count of the origin's prompts would not.

    `with_prompts` puts the first prompt or pair at the head of a page. Its foot always has all.
    """
    if origin is None:
        return About(facts=lambda: {"Model": "unknown: this result has no record of its origin"})
    groups = _groups(origin)
    count = origin.n_prompts or _count(groups[""])
    if not data:
        data = counted(count, "prompt pair" if origin.prompts.keys() & _PAIRED else "prompt")
        data = f"mean of {data}" if averaged and count > 1 else data
    edited = ", under an experiment's edits" if origin.is_edited else ""
    fast = " at precision fast" if origin.model.precision == "fast" else ""
    first = "first " if count > 1 else ""
    texts = _texts(origin, groups[""], 0) if with_prompts else {}
    return About(
        caption=f"{origin.model.name}{fast}, {data}{edited}.",
        prompts={first + (name or "prompt"): text for name, text in texts.items()},
        facts=origin.facts,
        choices=partial(choices_of, origin),
        cases=partial(_cases, origin),
        n_cases=sum(map(_count, groups.values())),
    )
