"""Fits a Jacobian lens: for each layer, the mean linear map from its output to the last layer's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Self

import numpy as np

from ember import EmberError, Site
from ember.api.access import parts_of, reader_of, require_one_stream
from ember.api.jacobians import Jacobians
from ember.backends.capacity import claim_memory
from ember.display import Axis, Labelled, Table, View, counted
from ember.errors import as_path, brief, indices_in, naming, warn
from ember.formats.lenses.files import write_jacobian
from ember.formats.lenses.lens import Fitting, LoadedLens, Marks, Translator
from ember.formats.torch_file import TorchTensor
from ember.plan.values import Floats
from ember.records.fields import Axes, Count, DamagedResult, Labels, Stored
from ember.records.origin import Origin
from ember.records.result import Result, origin_of
from ember.research.lenses.matching import marks_of
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.items import Item, Work
from ember.research.runner.runner import Ids, Runner, Stage

#: The rows of each matrix that are one item, and so a batch. It has a forward pass of its own,
#: which costs about as much as one row.
_ITEM_ROWS = 64
_ROWS_AT_ONCE = 16  # These rows' seeds are held together, and the progress bar moves after them.
_MOST_COMPARED = 256  # So many rows and columns of each matrix are compared.


@dataclass(frozen=True, eq=False)
class FittedLens(Result):
    """A Jacobian lens, for `logit_lens`. Its table shows how far each matrix is from the identity.

    Attributes:
        layers: The layers whose outputs it reads.
        matrices: Read-only float32, [layers, out, in].
        n_prompts: The prompts that were long enough to count.
    """

    layers: Annotated[list[int], Labels("layer")]
    matrices: Annotated[Floats, Axes("layer", "row", "column")]
    n_prompts: Count
    _n_layers: Count
    _marks: Marks

    def __post_init__(self) -> None:
        self.matrices.flags.writeable = False  # The matrices' hash is computed only once.

    def _completed(self, origin: Origin) -> Self:
        info = origin.model.info
        if self.matrices.shape[1:] != (info.hidden_size,) * 2 or self._n_layers != info.n_layers:
            raise DamagedResult("matrices", "they are not of the model's width and depth")
        if self.layers != origin.settings["layers"]:
            raise DamagedResult("layers", "they are not those of settings.layers")
        return self

    def _loaded(self, path: Path | None = None) -> LoadedLens:
        fitting = Fitting(self.matrices.shape[1], self._n_layers, None, self._marks, self.n_prompts)
        each = zip(self.layers, self.matrices, strict=True)
        translators = {layer + 1: Translator(TorchTensor("F32", x)) for layer, x in each}
        return LoadedLens("jacobian", path, fitting, translators)

    @cached_property
    def sha256(self) -> str:
        """The hash of the matrices, as a result of `logit_lens` records it."""
        return self._loaded().sha256

    @property
    def sites(self) -> list[str]:
        """The sites that it has a matrix for, such as "8:after_layer"."""
        return self._loaded().sites

    def arrays(self, site: str) -> tuple[Floats, Floats | None]:
        """The matrix for one of `sites`, and None for the bias, as a `LoadedLens` gives them."""
        return self._loaded().arrays(site)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the matrices as jacobian-lens and TransformerLens read them. So does `load_lens`.

        Args:
            path: A `.pt` file. It has the float32 values, but not the prompts.
        """
        write_jacobian(as_path(path), self._loaded())

    def _effect(self) -> Labelled:
        identity = np.eye(width := self.matrices.shape[1])
        distances = [np.sqrt(np.square(each - identity).sum() / width) for each in self.matrices]
        legend = "distance from the identity, as the RMS length of a row"
        return self._on(distances, "layer").named("distance", legend, signed=False)

    def _views(self) -> list[View]:
        return [*super()._views(), Table.joined(self._tables(mean=True)).titled("By layer")]

    def _compared(self, saved: Self) -> Labelled:
        step = -(-(width := self.matrices.shape[1]) // _MOST_COMPARED)
        axes = [Axis.numbered(name, range(0, width, step)) for name in ("row", "column")]
        entries = Labelled(self.matrices[:, ::step, ::step], [self._axis("layer", 0), *axes])
        return entries.named("entry", "entry of the Jacobian")


def as_loaded(lens: object) -> LoadedLens:
    """Either kind of lens, in the form that `logit_lens` reads."""
    if isinstance(lens, LoadedLens):
        return lens
    if not isinstance(lens, FittedLens):
        raise EmberError(f"lens must come from load_lens(path) or fit_lens, not {brief(lens)}")
    origin = origin_of(lens)
    loaded = lens._loaded(origin.saved_file if origin else None)
    vars(loaded)["sha256"] = lens.sha256  # Otherwise each prompt would hash the matrices again.
    return loaded


def _rows(sites: list[Site], skip_first: int, work: Work) -> list[Floats]:
    [item], backend, parts = work.items, parts_of(work.model).without_saes().backend, []
    with naming(f"usable prompt {item.number}"):
        # The last position does not count, and no other depends on it.
        jacobians = Jacobians(backend, item.tokens[:-1], skip_first, sites)
        for first in range(0, item.steps, _ROWS_AT_ONCE):
            parts.append(jacobians.rows(own := item.data[first : first + _ROWS_AT_ONCE]))
            work.advance(len(own))
    return [np.concatenate(parts, axis=1)]


def _items(prompts: Ids, n_sites: int, width: int) -> Iterator[Item]:
    for number, ids in enumerate(prompts):
        for first in range(0, width, _ITEM_ROWS):
            rows = range(first, min(first + _ITEM_ROWS, width))
            yield Item(number, ids, 4 * n_sites * len(rows) * width, rows, steps=len(rows))


def _usable(run: Runner, given: Prompts, max_tokens: int, skip_first: int) -> Ids:
    """The prompts as they are read, which is also how they are recorded."""
    needed, limit = skip_first + 2, min(max_tokens, run.model.info.context_length)
    why = f"{needed} tokens, since the first {skip_first} (skip_first) and the last do not count"
    if limit < needed:
        raise EmberError(f"prompts are cut to {limit} tokens (max_tokens), but a lens needs {why}")
    read = reader_of(run.model).one_or_many(given, any_length=True)
    prompts = [each.ids[:limit] for each in read if len(each.ids) >= needed]
    if not prompts:
        longest = max(len(each.ids) for each in read)
        raise EmberError(f"the longest prompt has {longest} token(s), but a lens needs {why}")
    if len(prompts) < len(read):
        short = counted(len(read) - len(prompts), "short prompt")
        warn(f"the lens leaves out {short} of {len(read):,}. It needs {why}")
    return run.prompts(prompts)


@job()
def fit_lens(
    run: Runner,
    prompts: Prompts,
    layers: Annotated[int | Iterable[int] | None, Stored(list[int])] = None,
    max_tokens: Count = 128,
    skip_first: int = 16,
) -> FittedLens:
    """Fit a Jacobian lens, as jacobian-lens and TransformerLens do.

    A prompt takes one backward pass for each coordinate of the stream. Prompts count equally, and
    those with no position that counts are left out.

    Args:
        model: A loaded model.
        prompts: Texts, lists of token ids or conversations, of any length.
        layers: Those whose outputs get a matrix. By default all but the last, which needs none.
            The passes stop at the lowest, so later layers alone are quicker.
        max_tokens: Each prompt is cut to so many tokens.
        skip_first: So many of each prompt's first positions do not count, and nor does its last.

    Returns:
        A `FittedLens`, whose `matrices` are [layers, width, width].
    """
    require_one_stream(run.model, "a fitted lens", "use the plain logit_lens")
    last, width = run.model.info.n_layers - 1, run.model.info.hidden_size
    chosen = list(range(last)) if layers is None else sorted(indices_in("layer", layers, last + 1))
    if not chosen or last in chosen:
        raise EmberError(
            f"layer {last} is the last, whose matrix is the identity: fit earlier ones"
        )
    run.used(layers=chosen)
    run.begin(usable := _usable(run, prompts, max_tokens, skip_first))
    claim_memory(4 * len(chosen) * width**2, "the lens's matrices")
    state = {"sums": np.zeros((len(chosen), width, width), np.float32)}
    sites = [Site(f"{layer}:after_layer") for layer in chosen]
    stage = Stage(partial(_rows, sites, skip_first), "fitting", "row", rows=1, sharing=False)
    items = _items(usable, len(sites), width)
    for item, rows in run.each(stage, items, state, len(usable) * width):
        state["sums"][:, item.data.start : item.data.stop] += rows
    state["sums"] /= np.float32(len(usable))
    return FittedLens(chosen, state["sums"], len(usable), last + 1, marks_of(run.model))
