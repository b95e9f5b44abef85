"""The edit that copies values from another run, where no axis needs to be guessed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self, Unpack, runtime_checkable
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, naming
from ember.experiments.arrays import Use
from ember.experiments.edits import BY_KEY, Edit
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event, of_rows
from ember.experiments.where import Matched, Old, Where
from ember.formats.json_files import Json, array_from_json, array_to_json
from ember.plan.sites import LOGIT_STAGES, Site
from ember.plan.values import Doubles, Floats
from ember.text.regions import Found, Text, find, select
from ember.text.roles import Region, Role


@runtime_checkable
class Captured(Protocol):
    """What `Patch` needs of an `ember.Run`, which this package cannot import."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def captures(self) -> Mapping[Site, Floats]: ...

    @property
    def captured_positions(self) -> Sequence[int] | None: ...


class _Stored(NamedTuple):
    tokens: Sequence[int]
    captures: Mapping[Site, Floats]
    captured_positions: Sequence[int] | None

    def held(self, site: Site) -> Sequence[int]:
        """The position of each row of a capture."""
        n_rows = len(self.captures[site])
        # A site after the last layer may have been computed for the last position alone.
        first = len(self.tokens) - n_rows if site.stage in LOGIT_STAGES else 0
        return self.captured_positions or range(first, first + n_rows)

    def rows_of(self, site: Site, positions: Iterable[int]) -> list[int]:
        return list(map(self.held(site).index, positions))

    def only(self, listed: Iterable[int]) -> "_Stored | None":
        """A copy with only the rows of these positions, or None if a capture lacks one of them."""
        positions = sorted({at + len(self.tokens) if at < 0 else at for at in listed})
        try:
            rows = {at: own[self.rows_of(at, positions)] for at, own in self.captures.items()}
        except (IndexError, ValueError):
            return None
        return _Stored(self.tokens, rows, positions)

    def to_json(self) -> Json:
        captures = {at: array_to_json(values) for at, values in self.captures.items()}
        return self._asdict() | {"tokens": list(self.tokens), "captures": captures}

    @classmethod
    def from_json(cls, run: Json) -> Self:
        captures = {Site(at): array_from_json(values) for at, values in run["captures"].items()}
        return cls(run["tokens"], captures, run.get("captured_positions"))


#: The copies that patches hold, by the id of the array that was copied.
_copies = WeakValueDictionary[int, Floats]()
_describes_whole_runs = ContextVar("describes_whole_runs", default=False)


@lru_cache(maxsize=64)
def _shared_tokens(tokens: tuple[int, ...]) -> tuple[int, ...]:
    """One tuple for equal tokens. Copies for a patch at each position would grow as a square."""
    return tokens


def _shared_copy(values: Floats) -> Floats:
    """A read-only copy. Patches share it for as long as `values` has the same bits."""
    known = _copies.get(id(values))
    is_alike = known is not None and (known.dtype, known.shape) == (values.dtype, values.shape)
    if known is None or not is_alike or known.tobytes() != values.tobytes():
        known = _copies[id(values)] = values.copy()
        known.flags.writeable = False
    return known


@contextmanager
def whole_runs() -> Iterator[None]:
    """Within this, a Patch describes all the rows of its run, and not only those that it uses.

    Checkpoints and extractions that earlier versions stored are identified by that description.
    """
    token = _describes_whole_runs.set(True)
    try:
        yield
    finally:
        _describes_whole_runs.reset(token)


def with_used_rows(described: Any) -> Any:
    """Any JSON, in which each Patch has only the rows that it uses. Earlier versions stored all."""
    if isinstance(described, list):
        return list(map(with_used_rows, described))
    if not isinstance(described, dict):
        return described
    if described.get("kind") != Patch.kind:
        return {key: with_used_rows(value) for key, value in described.items()}
    with suppress(AttributeError, EmberError, KeyError, TypeError):  # It is then compared as it is.
        is_listed = isinstance(positions := described["positions"], list)
        if is_listed and (used := _Stored.from_json(described["run"]).only(positions)):
            return described | {"run": used.to_json()}
    return described


def per_prompt(run: Any) -> Any:
    is_list = isinstance(run, list | tuple) and not isinstance(run, Captured)
    return PerPrompt(run) if is_list else run


class Patch(Edit):
    """Sets the chosen values to what they were in another run, as in activation patching.

    Tokens that are generated past the end of that run are left alone.

    Args:
        site: A site such as "9:heads", or a pattern such as "2-5:after_mlp".
        run: A result of `model.run` that captured the site, or a list with one for each prompt.
        keep: The share of the old values that stays: a number, or a mask as `Scale` takes. With s
            the run's row, a row h becomes keep * h + (1 - keep) * s.
        **where: `heads`, `neurons`, `positions` and `phase`. See `Where`. A negative position
            counts from the end of the prompt, and in `run` from the end of that run's prompt.
            A `Role`'s tokens get those that it has in `run`, which must be as many.
    """

    kind = "patch"
    _keeps_old = "none"
    _by_position = _tells_keys_apart = _hides_tokens = True

    def __new__(cls, site: Any = None, run: Any = None, **where: Any) -> Any:
        return super().__new__(cls, site, per_prompt(run), **where)

    def __init__(
        self,
        site: str,
        run: Captured | Iterable[Captured] | PerPrompt[Captured],
        *,
        keep: ArrayLike | PerPrompt[ArrayLike] | None = None,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, **where)
        self.keep = None if keep is None else self._own_array("keep", keep)
        if keep is not None and self.site.stage == "scores":
            raise EmberError(f"{self!r} cannot blend scores, which may be infinite: use pattern")
        if not isinstance(run, Captured):
            raise EmberError(
                f"{self!r} needs a result of model.run, or a list of one for each prompt"
            )
        captures = {at: np.asarray(own) for at, own in run.captures.items() if self._may_be(at)}
        if not captures:
            raise EmberError(
                f"{self!r} needs a run that was made with capture=[{str(self.site)!r}]"
            )
        tokens, held = _shared_tokens(tuple(map(int, run.tokens))), run.captured_positions
        whole = _Stored(tokens, captures, None if held is None else list(held))
        if isinstance(self.positions, Role):
            whole = self._of_role(self.positions, whole, run)
        used = whole.only(self._listed) if self._listed else None
        #: The run's own arrays, if only some of their rows were copied. Only `whole_runs` reads it.
        self._whole = whole if used else None
        self._run = used or whole._replace(
            captures={at: _shared_copy(values) for at, values in whole.captures.items()}
        )

    def _of_role(self, role: Role, whole: _Stored, run: Captured) -> _Stored:
        """The run's rows of the role. A stored run has no others."""
        if isinstance(run, _Stored):
            return whole
        with naming(f"the run of {self!r}"):
            positions = select(role, run.tokens)
        if (own := whole.only(positions)) is None:
            raise EmberError(f"{self!r} needs a run that captured all the role's positions")
        return own

    def _bound(self, text: Text) -> Edit:
        own = super()._bound(text)
        if isinstance(self.positions, Role):
            listed, later, _ = own._in_region
            n_held = len(self._run.captured_positions or ())
            if n_held < len(listed) or (n_held > len(listed) and not later):
                raise EmberError(f"the role has {len(listed)} token(s), but {n_held} in the run")
        if text.answer and isinstance(self.positions, Region) and self.phase != "prefill":
            self._require_whole_answer(find(self.positions, text), text)
        return own

    def _require_whole_answer(self, found: Found, text: Text) -> None:
        """Raise if the run ends within the answer. A slice's run may lack the whole answer."""
        wanted = found.below(text.end - (text.max_tokens is not None))
        if isinstance(self.positions, Role):
            n_wanted, n_held = len(wanted), len(self._run.captured_positions or ())
        else:
            n_wanted, n_held = int(wanted.max(initial=0)) + 1, len(self._run.tokens)
            if n_held <= len(text.prompt):
                return
        if n_held < n_wanted:
            raise EmberError(
                f"with the answer it needs {n_wanted} token(s), but its run has {n_held}: use "
                "answers of one length, or list the positions"
            )

    def _shown_operands(self) -> list[str]:
        return [f"<run of {len(self._run.tokens)} token(s)>"] if hasattr(self, "_run") else []

    def _may_be(self, site: Site) -> bool:
        """Whether the edit could act at a site. Without a model, layer -1 could be any layer."""
        return site.stage == self.site.stage if "-" in self.site else self._is_at(site, None)

    def _operand(self) -> Json:
        keep = {} if self.keep is None else {"keep": array_to_json(self.keep)}
        return {"run": self._described_run()} | keep

    def _described_run(self) -> Json:
        if self._whole is None or not _describes_whole_runs.get():
            return self._run.to_json()
        captures = {at: values.copy() for at, values in self._whole.captures.items()}
        for at, used in self._run.captures.items():  # The run's arrays may have changed since.
            captures[at][self._whole.rows_of(at, self._run.held(at))] = used
        return self._whole._replace(captures=captures).to_json()

    @classmethod
    def _rebuilt(cls, site: str, run: Json, **others: Any) -> Self:
        return cls(site, run=_Stored.from_json(run), **others)

    def _sources(self, event: Event) -> dict[int, Floats]:
        """For each row of the event that is patched, the run's row."""
        if not len(rows := super()._rows(event)):
            return {}
        if event.site not in self._run.captures:
            raise EmberError(f"{self!r} has no capture of {event.site}")
        values, length = self._run.captures[event.site], len(self._run.tokens)
        held, found = self._run.held(event.site), {}
        row_of, wanted = {at: row for row, at in enumerate(held)}, self._as_listed(event)[rows]
        if isinstance(self.positions, Role):
            ranks = self._in_region.ranks(event.positions[rows])
            wanted = np.append(held, length)[np.minimum(ranks, len(held))]
        for row, listed in zip(rows.tolist(), wanted.tolist(), strict=True):
            if (position := listed + length if listed < 0 else listed) in row_of:
                found[row] = values[row_of[position]]
                if event.site.stage in BY_KEY and position != event.positions[row]:
                    self._refuse(
                        f"would put the row of position {position} at {event.positions[row]}, "
                        "which sees other keys: use prompts of one length"
                    )
            elif event.phase == "prefill" or self._listed is not None:
                has = f"{held[0]} to {held[-1]}" if isinstance(held, range) else held
                raise EmberError(f"{self!r} has values for positions {has}, but not {listed}")
        return found

    def _rows(self, event: Event) -> NDArray[np.intp]:
        return np.array(list(self._sources(event)), np.intp)

    def _chosen_sources(
        self, event: Event, row_shape: tuple[int, ...]
    ) -> tuple[NDArray[np.intp], Floats]:
        """The rows that are patched, and the run's values for their chosen part."""
        sources = self._sources(event)
        patched = np.zeros((len(sources), *row_shape), np.float32)
        for row, source in zip(patched, sources.values(), strict=True):
            if event.site.stage in BY_KEY and len(source) == len(row):
                n_keys = min(source.shape[-1], row.shape[-1])  # Each pass has its own number.
                row[...] = -np.inf if event.site.stage == "scores" else 0
                row[:, :n_keys] = source[:, :n_keys]
            elif source.shape == row.shape:
                row[...] = source
            else:
                raise EmberError(
                    f"{self!r} has rows of shape {source.shape}, but this model's are {row.shape}"
                )
        rows = np.array(list(sources), np.intp)
        if np.isnan(new := patched[self._index(np.arange(len(rows)), row_shape)]).any():
            self._refuse(f"would copy NaN from its run, at {event.site}")
        return rows, new

    def _source_of(self, at: Matched, row_shape: tuple[int, ...]) -> Floats:
        return self._chosen_sources(of_rows(at.event, at.rows, at.event.phase), row_shape)[1]

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        rows, source = self._chosen_sources(event, row_shape := values.shape[1:])
        if len(rows):
            index = self._index(rows, row_shape)
            values[index] = self._merged(values[index], source, row_shape)
        return rows

    def _merged(self, chosen: Floats, source: Floats, row_shape: tuple[int, ...]) -> ArrayLike:
        if self.keep is None:
            return source
        keep = self._over_a_row(self.keep, row_shape)
        return np.asarray(keep * chosen + (1 - keep) * source)

    def _let_through(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        if self.keep is None:
            return super()._let_through(event, values, old)
        index = self._index(self._rows(event), values.shape[1:])
        values[index] *= self._over_a_row(self.keep, values.shape[1:])

    @property
    def _operand_width(self) -> int | None:
        return len(self.keep) if self.keep is not None and self.keep.ndim == 1 else None

    def _uses(self) -> dict[str, Use]:
        return {} if self.keep is None else {"keep": "mask"}

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        source = self._source_of(at, row_shape)
        assert self.keep is not None
        return {"keep": self._mask_slope(self.keep.shape, gradient * (old - source), row_shape)}
