"""Edits whose arrays are learned: which arrays they have, and gathering those arrays' gradients."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ember.errors import EmberError, brief
from ember.experiments.arrays import Use
from ember.experiments.edit_list import Edits, is_built_in, rebuild_edit
from ember.experiments.edits import WITH_HEADS, EachPrompt, Edit
from ember.experiments.job import Job
from ember.experiments.lineup import TokenLists, experiments_in
from ember.experiments.parts import Part, Place
from ember.formats.json_files import Json
from ember.plan.sites import STREAM_STAGES
from ember.plan.values import Doubles, Floats

#: An edit's place in a list, and the name of one of its arrays.
Key = tuple[int, str]
EditList = list[Edit]


class Learnable(NamedTuple):
    use: Use
    values: Floats
    #: The heads or neurons that the edit chooses, if the array's first axis has only those.
    indices: list[int] | None
    #: Whether it is a mask with entries for heads or neurons that its edit does not choose.
    has_unused: bool


def _chosen(edit: Edit, use: Use, ndim: int) -> list[list[int] | None]:
    if edit.site.stage in STREAM_STAGES and ndim > 1 and (edit.streams or use == "mask"):
        return [edit._streams, edit.neurons]
    return [edit.heads, edit.neurons] if edit.site.stage in WITH_HEADS else [edit.neurons]


def _learnable(edit: Edit, use: Use, values: Floats) -> Learnable:
    first, *others = (_chosen(each, use, values.ndim) for each in edit._plain())
    is_a_row = use == "mask" or (use in ("vector", "direction") and values.ndim == len(first))
    is_listed = is_a_row and len(first[0] or ()) == len(values) and others == [first] * len(others)
    sizes = (pair for own in (first, *others) for pair in zip(own, values.shape, strict=False))
    has_unused = use == "mask" and any(own and size > len(own) for own, size in sizes)
    return Learnable(use, values, first[0] if is_listed else None, has_unused)


def built_in_edits(given: object) -> list[Edit]:
    """The edits in anything that `experiment=` takes. It may hold nothing else."""
    edits: list[Edit] = []
    for each in experiments_in(given):
        if type(each) is not Edits or not all(map(is_built_in, each.edits)):
            raise EmberError(f"only ember's own edits can be learned, and not {brief(each)}")
        edits += each.edits
    return edits


def described(edits: Iterable[Edit]) -> list[Json]:
    return [edit._current()._describe() for edit in edits]


def rebuilt_edits(steps: Iterable[Json]) -> EditList:
    return list(map(rebuild_edit, steps))


def sites_of(edit: Edit, n_layers: int) -> list[str]:
    return edit._sites(n_layers)


def arrays_of(edits: Sequence[Edit]) -> dict[Key, Learnable]:
    """The arrays that can be learned. A single number, as in `Scale(site, 0.5)`, is a setting."""
    found = {}
    for number, edit in enumerate(edit._current() for edit in edits):
        for name, use in (plain := edit._plain())[0]._uses().items():
            if not any(np.ndim(getattr(each, name)) for each in plain):
                continue
            if not hasattr(edit, name):
                raise EmberError(f"one {name} is learned for all prompts, unlike {edit!r}'s")
            if not np.isfinite(values := getattr(edit, name)).all():
                raise EmberError(f"{edit!r} has values that are not finite, and cannot be learned")
            found[number, name] = _learnable(edit, use, values)
    return found


def with_arrays(edits: Sequence[Edit], arrays: dict[Key, Floats]) -> list[Edit]:
    """The same edits with other arrays, which are not checked."""
    own = defaultdict[int, Json](dict)
    for (number, name), values in arrays.items():
        own[number][name] = values
    return [
        edit._mapped(partial(_with, own[number])) if number in own else edit
        for number, edit in enumerate(edits)
    ]


def _with(attributes: Json, edit: Edit) -> Edit:
    return edit._with(**attributes)


def join(background: Job, edits: Job, texts: TokenLists) -> None:
    """Let two jobs that have begun with the same texts draw their noise as one experiment would."""
    repeats = background._lineup.repeats(texts, edits._lineup)
    for job in (background, edits):
        job._lineup.set_repeats(repeats)


def twins(
    background: Job, edits: Job, texts: TokenLists, n_first: int
) -> Iterator[tuple[int, int]]:
    """Pairs of one of the first texts and a later one that have the same tokens and edits."""
    identity, seen = background._lineup.identity, defaultdict[tuple[int, ...], list[int]](list)
    for number, text in enumerate(texts):
        if number < n_first:
            seen[tuple(text)].append(number)
        for first in seen.get(tuple(text), ()) if number >= n_first else ():
            ours, theirs = (identity(n, texts[n], edits._lineup) for n in (first, number))
            if ours == theirs:
                yield first, number


def for_a_batch(part: Part, arrays: dict[Key, Floats]) -> Part:
    """A part of a job of edits alone, with other arrays. It has nothing of the other prompts."""
    [whole] = part.experiments
    assert isinstance(whole, Edits)
    edits = [
        edit._with(edits=[edit.edits[number] for number in part.numbers])
        if isinstance(edit, EachPrompt)
        else edit
        for edit in whole._acting
    ]
    places = [Place(number, place.repeat) for number, place in enumerate(part.places)]
    return Part([Edits(with_arrays(edits, arrays))], places)


class Slopes:
    """Gathers the gradients of edits' arrays in backward passes, for each prompt by itself.

    So a prompt's share of a gradient has the same bits in any batch.
    """

    def __init__(self) -> None:
        #: By prompt, and then by the key that `watching` was given and the array's name.
        self.sums = defaultdict[int, dict[tuple[Any, str], Doubles]](dict)

    def _add(self, key: object, prompt: int, slopes: dict[str, Doubles]) -> None:
        own = self.sums[prompt]
        for name, slope in slopes.items():
            own[key, name] = own[key, name] + slope if (key, name) in own else slope

    def watching(self, key: object, edit: Edit) -> Edit:
        sink = {"_sink": partial(self._add, key)}
        return edit._mapped(lambda plain: _with(sink, plain) if plain._uses() else plain)

    def watching_those(self, part: Part, numbers: Container[int]) -> Part:
        """Watch some edits of a part from `for_a_batch`. Their numbers are their keys."""
        [whole] = part.experiments
        assert isinstance(whole, Edits)
        edits = (self.watching(n, x) if n in numbers else x for n, x in enumerate(whole.edits))
        return Part([Edits(edits)], part.places)


class Tracked(NamedTuple):
    """A torch tensor that an edit was given for an array."""

    tensor: Any
    use: Use


def tensors_of(edits: Iterable[Edit]) -> Iterator[Tracked]:
    for plain in (plain for edit in edits for plain in edit._plain()):
        uses = plain._uses()
        for name, tensor in plain._tensors.items():
            yield Tracked(tensor, uses[name])


def with_values(
    edits: Sequence[Edit], values: Iterable[object], slopes: Slopes
) -> tuple[list[Edit], list[tuple[int, str]], list[Edit]]:
    """Edits that have `values` in the place of `tensors_of` them, and that report to `slopes`.

    Also returns the key of each value's gradient there, and the edits that have any tensor.
    """
    left, keys, tracking = iter(values), list[tuple[int, str]](), list[Edit]()

    def changed(plain: Edit) -> Edit:
        if not plain._tensors:
            return plain
        arrays = {name: plain._array_of(name, next(left)) for name in plain._tensors}
        keys.extend((len(tracking), name) for name in arrays)
        tracking.append(slopes.watching(len(tracking), plain._with(**arrays, _tensors={})))
        return tracking[-1]

    return [edit._mapped(changed) for edit in edits], keys, tracking
