"""Which values of a site an edit is for: the base of the built-in edits. `Edits` runs them."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, brief, indices_in, naming, one_of, whole_numbers
from ember.experiments.arrays import HasArrays, Shared, over_a_row, summed_back
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event, Phase, each_sequence, sequences_in
from ember.experiments.signatures import ConstructorSignature
from ember.experiments.where import Matched, Old, Positions, Selection, Streams, Where
from ember.formats.json_files import Json, array_to_json
from ember.plan.sites import STREAM_STAGES, Site, names_site, tidy
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.text.roles import Region, Role, refuse_misplaced_regions

if TYPE_CHECKING:
    from ember.text.regions import Found, Text

#: The stages whose rows have an axis of keys, and those whose rows have an axis of heads.
BY_KEY = ("scores", "pattern")
WITH_HEADS = ("query", "key", "value", *BY_KEY, "beta", "decay", "heads")
#: A position past every prompt.
NEVER = 2**31


def checked_positions(name: str, given: object) -> list[int] | Region:
    if isinstance(given, slice):
        from ember.text.regions import checked_slice

        return checked_slice(given)
    refuse_misplaced_regions(given)
    return given if isinstance(given, Role) else whole_numbers(name, given, from_end=True)


class Edit(HasArrays):
    """The base class of the built-in edits. `Where` describes the arguments that they share."""

    kind: ClassVar[str]
    #: What a gradient does on its way back through the edit. With "all", the edit only adds to the
    #: old values, and the gradient is unchanged. With "none", it overwrites them, and the gradient
    #: is zeroed. With "some", it is linear in them, and is applied to the gradient too.
    _keeps_old: ClassVar[Literal["all", "some", "none"]] = "some"
    #: Whether the gradient depends on the old values instead, so that `_let_through` needs them.
    _is_nonlinear = False
    #: Whether the new values depend on which listed position a row is.
    _by_position = False
    #: Whether, at "scores" or "pattern", it has a value for each key.
    _tells_keys_apart = False
    #: Whether, at the embeddings, its usual purpose is to replace or to hide tokens.
    _hides_tokens = False
    #: Whether it acts in a model whose streams are shelved, all but the last.
    _is_among_shelved = False
    __signature__ = ConstructorSignature()  # Otherwise `help` would show that of `__new__`.

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        """With a `PerPrompt` argument, return an `EachPrompt` that has an edit for each prompt."""
        given = (*arguments, *options.values())
        if cls is not EachPrompt and any(isinstance(each, PerPrompt) for each in given):
            seed = options.get("seed", arguments[2] if len(arguments) > 2 else None)
            edits = list(_for_each_prompt(cls, arguments, options))
            return EachPrompt(edits, own_seeds=cls.kind == "noise" and isinstance(seed, PerPrompt))
        return super().__new__(cls)

    def __init__(
        self,
        site: str,
        *,
        heads: Selection = None,
        streams: Streams = None,
        neurons: Selection = None,
        positions: Positions = None,
        phase: Phase | None = None,
    ) -> None:
        if not isinstance(site, str):
            raise EmberError(f"a site is a string such as '4:after_mlp', not {site!r}")
        self.site = tidy(site)
        self.heads = None if heads is None else whole_numbers("heads", heads)
        is_listed = streams is not None and not (isinstance(streams, str) and streams == "all")
        #: The streams, if they are a list.
        self._streams = whole_numbers("streams", streams, from_end=True) if is_listed else None
        self.streams = self._streams or (None if streams is None else "all")
        self.neurons = None if neurons is None else whole_numbers("neurons", neurons)
        self.positions = None if positions is None else checked_positions("positions", positions)
        #: A region's positions, if they need no prompt, or once the edit is bound to one.
        self._found: Found | None = None
        if isinstance(self.positions, slice):
            from ember.text.regions import absolute, is_absolute

            self._found = absolute(self.positions) if is_absolute(self.positions) else None
        self._is_absolute = self._found is not None
        if phase is not None:
            one_of("phase", phase, ("prefill", "decode"))
        self.phase = phase
        if heads is not None and self.site.stage not in WITH_HEADS:
            raise EmberError(f"{site} has no heads: only {', '.join(WITH_HEADS)} do")
        if streams is not None and self.site.stage not in STREAM_STAGES:
            raise EmberError(f"{site} has no streams: only {', '.join(STREAM_STAGES)} can")
        if neurons is not None and self.site.stage in BY_KEY:
            raise EmberError(f"{site} has no neurons")
        self._from_end = [position for position in self._listed or () if position < 0]
        if self._from_end and phase == "decode":
            self._refuse(
                "has a negative position, which is in the prompt and never a generated one. For "
                "each newest token, leave out positions; for the prompt's end, leave out phase"
            )

    @property
    def _listed(self) -> list[int] | None:
        """The positions, if they are a list."""
        return self.positions if isinstance(self.positions, list) else None

    def _refuse(self, problem: str) -> None:
        """Raise for something that ember 0.5.0 let pass, unless one of its files is replayed."""
        if not is_first_reading():
            raise EmberError(f"{self!r} {problem}")

    def _where(self) -> Json:
        where = {name: getattr(self, name) for name in Where.__annotations__}
        return {name: value for name, value in where.items() if value is not None}

    def __repr__(self) -> str:
        where = (f"{name}={brief(value)}" for name, value in self._where().items())
        arguments = repr(str(self.site)), *self._shown_operands(), *where
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _shown_operands(self) -> list[str]:
        """The operands that `repr` shows. Messages call it before `__init__` has set them all."""
        return []

    def _operand(self) -> Json:
        """The arguments besides the site and `Where`, as a manifest records them."""
        return {}

    def _describe(self) -> Json:
        from ember.text.regions import described

        where = {k: described(x) if isinstance(x, Region) else x for k, x in self._where().items()}
        return {"kind": self.kind, "site": str(self.site), **where, **self._operand()}

    def _mark(self) -> Json:
        """All that decides what it does to a row, beside the tokens up to that row."""
        found = self._found if self._by_position else None
        return self._describe() | ({} if found is None else {"rows": found.listed.tolist()})

    def _sites(self, n_layers: int) -> list[str]:
        return [self.site]

    def _is_at(self, site: Site, n_layers: int | None) -> bool:
        return names_site(self.site, site, n_layers)

    def _check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        """Raise if the edit cannot serve these prompts. Called before they are read."""

    def _regions(self) -> list[Region]:
        return [self.positions] if isinstance(self.positions, Region) else []

    @property
    def _reads_prompts(self) -> bool:
        """Whether a call must ask for `_bound`."""
        return isinstance(self.positions, Region) and not self.site.encoder

    def _bound(self, text: Text) -> Edit:
        """The edit for one text, which knows where its region is. Raises if that is empty."""
        if not isinstance(self.positions, Region):
            return self
        from ember.text.regions import find

        found = find(self.positions, text)
        if self.phase == "prefill" and not len(found.listed):
            raise EmberError("none of its positions is in the prompt: leave out phase")
        if self.phase == "decode" and not found.later and text.end > len(text.prompt):
            raise EmberError("its positions are all in the prompt: leave out phase")
        if self._is_absolute and not self._by_position:
            return self
        own = copy.copy(self)
        own._found, own._is_absolute = found, False
        return own

    def _known(self, found: Found | None, name: str) -> Found:
        if found is None:
            raise EmberError(
                f"{self!r} has {name} that depend on the whole prompt, which an encoder or a "
                "context that is fed in pieces cannot know: count from 0"
            )
        return found

    @property
    def _in_region(self) -> Found:
        return self._known(self._found, "positions")

    def _for(self, number: int) -> Edit | None:
        """The edit that prompt `number` gets."""
        return self

    def _plain(self) -> list[Edit]:
        """The edits that any prompt gets."""
        return [self]

    def _first_position(self, number: int, length: int) -> int:
        """The first position that the edit can change in sequence `number`."""
        start = length if self.phase == "decode" else 0
        if isinstance(self.positions, Region):
            return self._in_region.first_from(start)
        return max(min(at + length if at < 0 else at for at in self.positions or [0]), start)

    def _alike_until(self, number: int, length: int) -> int:
        """The edit does the same to any two sequences that agree up to the returned position."""
        if isinstance(self.positions, Region) and not self._is_absolute:
            return min(self._first_position(number, length), length)
        if self._from_end:
            return max(0, length + min(self._from_end))
        return NEVER if self.phase is None else length

    def _rows(self, event: Event) -> NDArray[np.intp]:
        """The indices of the event's rows that the edit applies to."""
        return self._listed_rows(event)

    def _listed_rows(self, event: Event) -> NDArray[np.intp]:
        """The rows with the edit's phase and positions, even past the end of its array or run."""
        chosen = np.full(len(event.positions), self.phase in (None, event.phase))
        if isinstance(self.positions, Region):
            self._in_region.see(event.positions, event.tokens)
            chosen &= self._in_region.ranks(event.positions) >= 0
        elif self.positions is not None and chosen.any():
            chosen = _is_among(self._as_listed(event), self.positions)
        return np.flatnonzero(chosen)

    def _as_listed(self, event: Event) -> NDArray[np.int32]:
        """Each row's position: from the prompt's end if the edit lists it so, else absolute."""
        is_a_tail = isinstance(self.positions, slice) and (self.positions.start or 0) < 0
        if is_a_tail and event.prompt_lengths is not None:
            return event.positions - event.prompt_lengths
        if not self._from_end or event.phase == "decode":
            return event.positions
        if event.prompt_lengths is None:
            raise EmberError(
                f"{self!r} counts from the end of a prompt, which an encoder or a context that is "
                "fed in pieces cannot know: count from 0"
            )
        from_end = event.positions - event.prompt_lengths
        is_listed = _is_among(from_end, self._from_end)
        if self._by_position and np.isin(event.positions[is_listed], self._listed or []).any():
            raise EmberError(f"{self!r} lists one position twice, from both ends of the prompt")
        return np.where(is_listed, from_end, event.positions)

    def _has_streams(self, row_shape: tuple[int, ...]) -> bool:
        return len(row_shape) == 2 and self.site.stage in STREAM_STAGES

    def _axis_names(self, row_shape: tuple[int, ...]) -> list[str]:
        return ["stream" if self._has_streams(row_shape) else "head", "neuron"][-len(row_shape) :]

    @property
    def _operand_width(self) -> int | None:
        """The length of its vector or directions. None if it has none, or an axis of streams."""
        return None

    def _among_shelved(self) -> Edit:
        return self._mapped(lambda plain: plain._with(_is_among_shelved=True))

    def _is_for_current_stream(self, row_shape: tuple[int, ...]) -> bool:
        """Whether the edit has one stream's width, and so means the stream that is not shelved."""
        if self.streams or not (self._is_among_shelved and self._has_streams(row_shape)):
            return False
        return self._operand_width in (row_shape[1], len(self.neurons or ()))

    def _axes(self, row_shape: tuple[int, ...]) -> list[list[int] | None]:
        """The chosen indices on each axis of a row, or None for all."""
        if self.streams and not self._has_streams(row_shape):
            raise EmberError(f"{self!r}: this model has only one stream, so leave out streams")
        axes = [self.heads, self.neurons][-len(row_shape) :]
        if self._streams:
            with naming(repr(self)):
                axes[0] = indices_in("stream", self._streams, row_shape[0])
        elif self._is_for_current_stream(row_shape):
            axes[0] = [row_shape[0] - 1]
        for name, chosen, size in zip(self._axis_names(row_shape), axes, row_shape, strict=True):
            if chosen is not None and max(chosen) >= size:
                raise EmberError(
                    f"{self!r}: there is no {name} {max(chosen)}, only 0 to {size - 1}"
                )
        return axes

    def _index(self, rows: NDArray[np.intp], row_shape: tuple[int, ...]) -> Any:
        """A NumPy index of the chosen heads and neurons in these rows."""
        if not any(axes := self._axes(row_shape)):
            return rows
        pairs = zip(axes, row_shape, strict=True)
        return np.ix_(rows, *(np.array(chosen) if chosen else np.arange(n) for chosen, n in pairs))

    def _matched(self, event: Event, rows: NDArray[np.intp]) -> Matched:
        return Matched(event, rows, event.positions[rows], self._as_listed(event)[rows])

    def _check_values(self, array: Floats) -> None:
        if not np.isfinite(array).all():
            self._refuse("has values that are not finite, which would spoil everything after them")

    def _over_a_row(self, mask: NDArray[Any], row_shape: tuple[int, ...]) -> NDArray[Any]:
        if not mask.ndim:
            return mask
        if self.site.stage in BY_KEY and mask.size > len(mask):
            raise EmberError(f"{self!r} can have a number for each head, but not for each key")
        has_streams = self._has_streams(row_shape)
        try:
            mask = mask[None] if has_streams and mask.ndim == 1 else mask
            return over_a_row(mask, self._axes(row_shape), row_shape)
        except ValueError as error:
            forms = ". Among streams, a mask is [width], [streams, 1] or [streams, width]"
            raise EmberError(f"{self!r} {error}{forms if has_streams else ''}") from None

    def _mask_slope(
        self, shape: tuple[int, ...], terms: Doubles, row_shape: tuple[int, ...]
    ) -> Doubles:
        return summed_back(terms, shape, lambda mask: self._over_a_row(mask, row_shape))

    def _mapped(self, change: Callable[[Edit], Edit]) -> Edit:
        """The edit with this change made to each of `_plain`."""
        return change(self)

    @property
    def _needs_old(self) -> bool:
        return self._is_nonlinear or (self._sink is not None and self._learns_from_old)

    def _pull_back(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        """Give any `_sink` the gradients of the edit's arrays, and then `_let_through`."""
        if self._sink and len(rows := self._rows(event)):
            at, row_shape = self._matched(event, rows), values.shape[1:]
            gradient = values[index := self._index(rows, row_shape)].astype(np.float64)
            before = old.values[index].astype(np.float64) if old else gradient
            for number, own in sequences_in(event.sequences[rows]):
                self._sink(number, self._slopes(at.of(own), gradient[own], before[own], row_shape))
        self._let_through(event, values, old)

    def _let_through(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        """Carry a gradient back through the edit, in place. See `_keeps_old`."""
        if self._keeps_old == "some":
            self._apply(event, values)
        elif self._keeps_old == "none":
            values[self._index(self._rows(event), values.shape[1:])] = 0

    @abstractmethod
    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        """Edit `values` in place, and return the indices of the rows that were edited."""


_SELECTIONS = ("positions", "heads", "streams", "neurons", "queries", "keys")


def _argument_names(kind: type[Edit]) -> tuple[str, ...]:
    """The arguments of an edit that may be given by position. A subclass may have none."""
    code = getattr(kind.__init__, "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def _for_each_prompt(
    kind: type[Edit], arguments: Sequence[Any], options: dict[str, Any]
) -> Iterator[Edit | None]:
    """Each prompt's own edit, or None where its positions, heads or neurons are an empty list.

    The edits hold one copy of an array that is for all prompts.
    """
    varying = (each for each in (*arguments, *options.values()) if isinstance(each, PerPrompt))
    if len(counts := sorted({len(each.values) for each in varying})) > 1:
        raise EmberError(f"an edit's PerPrompt arguments must have one length, not {counts}")
    is_shared = False
    for number in range(counts[0]):
        own = {name: _item(value, number) for name, value in options.items()}
        operands = [_item(value, number) for value in arguments]
        named = dict(zip(_argument_names(kind), operands, strict=False)) | own
        if any(_is_empty(named.get(name)) for name in _SELECTIONS):
            yield None
            continue
        with naming(f"for prompt {number}"):
            edit = kind(*operands, **own)
        if not is_shared and kind.__module__.startswith("ember."):  # A subclass may read them.
            shared, is_shared = edit._to_share(), True
            each = zip_longest(_argument_names(kind)[: len(arguments)], arguments)
            arguments = [_or_shared(shared, *pair) for pair in each]
            options = {name: _or_shared(shared, name, x) for name, x in options.items()}
        yield edit


def _or_shared(shared: dict[str, Shared], name: str, given: object) -> object:
    return given if isinstance(given, PerPrompt) else shared.get(name, given)


def _is_among(positions: NDArray[np.int32], listed: list[int]) -> NDArray[np.bool_]:
    """`np.isin`, but quick for one number: its 30 microseconds would add up in a sweep."""
    return np.equal(positions, listed[0]) if len(listed) == 1 else np.isin(positions, listed)


def _is_empty(value: object) -> bool:
    is_scalar_array = getattr(value, "ndim", None) == 0  # It has `__len__`, which raises.
    return isinstance(value, Sized) and not is_scalar_array and len(value) == 0


def _item(value: object, number: int) -> Any:
    return value.values[number] if isinstance(value, PerPrompt) else value


class EachPrompt(Edit):
    """What an edit with PerPrompt arguments is: an edit, or None, for each prompt.

    With `own_seeds`, the caller chose each prompt's noise, so a repeated prompt draws no other.
    """

    kind = "per-prompt"

    def __init__(self, edits: list[Edit | None], own_seeds: bool = False) -> None:
        sites = {edit.site for edit in edits if edit is not None}
        if len(sites) != 1:
            raise EmberError("an edit with PerPrompt needs one site, and a position in some prompt")
        super().__init__(min(sites))
        self.edits, self._own_seeds = edits, own_seeds and not is_first_reading()

    def __getattr__(self, name: str) -> Any:
        """An array that all the prompts share, such as the `basis` of an `Interchange`."""
        plain = [] if name.startswith("_") or "edits" not in vars(self) else self._plain()
        if not plain or name not in plain[0]._uses():
            raise AttributeError(f"an edit for each prompt has no {name!r}")
        first, *others = (getattr(edit, name) for edit in plain)
        if not all(other is first or np.array_equal(other, first) for other in others):
            raise AttributeError(f"each prompt has its own {name}: see the list `edits`")
        return first

    def __repr__(self) -> str:
        return f"PerPrompt({brief(self.edits):.200})"

    def _operand(self) -> Json:
        seeds = {"own_seeds": True} if self._own_seeds else {}
        first, *others = self._plain()
        # These arrays may be large, so a file has them once.
        names = [name for name in first._uses() if name in ("basis", "weight", "keep")]
        names = [x for x in names if all(getattr(e, x) is getattr(first, x) for e in others)]
        shared = {"shared": {x: array_to_json(getattr(first, x)) for x in names}} if names else {}
        rest = self._mapped(lambda edit: edit._with(**dict.fromkeys(names)))
        return {"edits": [edit and edit._describe() for edit in rest.edits]} | shared | seeds

    def _sites(self, n_layers: int) -> list[str]:
        return [site for edit in self._plain()[:1] for site in edit._sites(n_layers)]

    def _check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        if len(prompts) != len(self.edits):
            raise EmberError(
                f"{self!r} is for {len(self.edits)} prompts, but {len(prompts)} prompt(s) came"
            )

    def _for(self, number: int) -> Edit | None:
        if number >= len(self.edits):
            raise EmberError(f"{self!r} has nothing for sequence {number}")
        return self.edits[number]

    def _plain(self) -> list[Edit]:
        return [edit for edit in self.edits if edit is not None]

    def _first_position(self, number: int, length: int) -> int:
        return edit._first_position(number, length) if (edit := self._for(number)) else NEVER

    _alike_until = _first_position

    def _each(self, event: Event) -> Iterator[tuple[Edit, slice, Event]]:
        if not len(event.sequences):  # No row reaches a logit site with logits="none".
            return
        shown = replace(event, repeats=None) if self._own_seeds else event
        for number, rows, own in each_sequence(shown):
            if edit := self._for(number):
                yield edit, rows, own

    def _rows(self, event: Event) -> NDArray[np.intp]:
        found = [rows.start + edit._rows(own) for edit, rows, own in self._each(event)]
        return np.concatenate([np.zeros(0, np.intp), *found])

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        for edit, rows, own in self._each(event):
            edit._apply(own, values[rows])
        return self._rows(event)

    def _mapped(self, change: Callable[[Edit], Edit]) -> Self:
        return self._with(edits=[edit and change(edit) for edit in self.edits])

    def _current(self) -> Self:
        has_tensors = any(edit._tensors for edit in self._plain())
        return self._mapped(Edit._current) if has_tensors else self

    @property
    def _needs_old(self) -> bool:
        return any(edit._needs_old for edit in self._plain())

    def _pull_back(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        for edit, rows, own in self._each(event):
            edit._pull_back(own, values[rows], old and old.of(rows))
