"""Writes views as HTML: a whole page that needs no other file, or a notebook cell's output."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ember.display import colours, views
from ember.display.views import About, Axis, Bars, Histogram, Limits, Maps, Network, Table, View
from ember.errors import EmberError, warn

MOST_PAGE_BYTES = 5_000_000
_MOST_NOTEBOOK_BYTES = 500_000
_MARGIN = 100_000  # Of a page, for its styles, script and heading.
_LEAST_CELL_BYTES = 50
_MOST_ATTENTION_TOKENS = 4096  # A browser holds a pixel for each pair of them.


class _Cell(NamedTuple):
    text: str
    style: str
    tip: str


@cache
def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


@cache
def _macros() -> Any:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = views.printable
    return environment.from_string(_source("page.html")).module


def _size(html: str) -> int:
    return len(html.encode(errors="backslashreplace"))


def _exact(value: float) -> str:
    """The shortest digits that give back the same number."""
    return "no value" if np.isnan(value) else repr(float(value))


def _scale(legend: str, limits: Limits, shares: bool) -> str:
    return str(_macros().scale(legend, *limits, colours.ramp(limits, shares, 13)))


def _labels(axis: Axis) -> list[str]:
    return [axis.label(index) for index in range(len(axis))]


def _map_rows(view: Maps, name: str, limits: Limits, is_page: bool) -> Iterator[list[_Cell]]:
    """A page's script puts a cell's row and column before its tip. A notebook has no script."""
    hidden, columns = view.hidden(), _labels(view.columns)
    for row, values in enumerate(view.panels[name]):
        cells, row_name = [], f"{view.rows.name} {view.rows.label(row)}"
        for column, style in enumerate(colours.styles(values, limits, view.shares)):
            text, tip = "", _exact(values[column])
            if view.guesses:
                guesses = view.guesses[row][column]
                text = views.visible(guesses[0][0], 12)
                tip = "\n".join(f"“{views.visible(word)}” {_exact(p)}" for word, p in guesses)
            if not is_page:
                tip = f"{row_name}, {view.columns.name} {columns[column]}\n{tip}"
            cells.append(_Cell("", "", "") if hidden[row, column] else _Cell(text, style, tip))
        yield cells


def _tables(view: Maps, limits: Limits, is_page: bool) -> str:
    panels = {name: _map_rows(view, name, limits, is_page) for name in view.panels}
    return str(_macros().maps(view, panels, _labels(view.rows), _labels(view.columns), is_page))


def _maps(view: Maps, limits: Limits, room: int, is_page: bool) -> tuple[str, str]:
    """The HTML, and what was left out: the columns with the smallest values, if room is short."""
    stacked = np.abs(np.stack(list(view.panels.values())))
    largest_first = np.argsort(-np.nan_to_num(stacked).max(axis=(0, 1)), kind="stable")
    n_kept = min(len(view.columns), room // (stacked[..., 0].size * _LEAST_CELL_BYTES))
    while n_kept > 0:
        kept = sorted(largest_first[:n_kept].tolist())
        html = _tables(view.only(range(len(view.rows)), kept), limits, is_page)
        if (size := _size(html)) > room:
            n_kept = min(n_kept - 1, int(0.95 * n_kept * room / size))
        elif n_kept == len(view.columns):
            return html, ""
        else:
            return (
                html,
                f"only the {n_kept:,} of {len(view.columns):,} columns with the largest values",
            )
    raise _too_large()


def _packed(array: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()


def _attention(view: Maps, limits: Limits, room: int) -> tuple[str, str]:
    """The page's script draws these, since 500 tokens make 125,000 cells for each head."""
    if (n_tokens := len(view.rows)) > _MOST_ATTENTION_TOKENS:
        raise EmberError(
            f"a page shows the attention of {_MOST_ATTENTION_TOKENS} tokens at most, not {n_tokens}"
        )
    data: dict[str, Any] = {"labels": _labels(view.rows), "limits": limits, "kept": 0}
    data |= {"ramp": colours.ramp(limits, True, 256), "heads": []}
    tokens = [_Cell(token, "", "") for token in view.rows.labels]
    room -= _size(_macros().attention(data, tokens)) + 100 * len(view.panels)
    # Base64 takes 4 letters for 3 bytes. A weight has 4 bytes, and its key's index 2 more.
    bytes_for_each, left_out = room * 3 // 4 // len(view.panels), ""
    if 4 * n_tokens * (n_tokens + 1) // 2 > bytes_for_each:
        data["kept"] = bytes_for_each // (6 * n_tokens)
        left_out = f"only each query's {data['kept']} largest weights"
        if data["kept"] < 1:
            raise _too_large()
    for name, cells in view.panels.items():
        if data["kept"]:
            keys = np.argsort(-cells, axis=1, kind="stable")[:, : data["kept"]]
            weights = np.take_along_axis(cells, keys, axis=1)
        else:
            keys, weights = np.zeros(0, int), cells[np.tril_indices(n_tokens)]
        data["heads"].append([name, _packed(weights, "<f4"), _packed(keys, "<u2")])
    return str(_macros().attention(data, tokens)), left_out


def _bars(view: Bars, limits: Limits, is_page: bool) -> str:
    axis, styles = view.axis, colours.styles(view.values, limits, False)
    tips = [f"{name}\n{_exact(v)}" for name, v in zip(_labels(axis), view.values, strict=True)]
    cells = [_Cell(*each) for each in zip(axis.labels, styles, tips, strict=True)]
    if axis.positions is not None:
        return _scale(view.legend, limits, False) + str(_macros().text(cells, is_page))
    lengths = np.nan_to_num(np.abs(view.values) / max(map(abs, limits))).clip(max=1)
    return str(_macros().bars(view, zip(cells, view.values, lengths, strict=True), is_page))


def _as_bars(view: Histogram) -> Bars:
    counts, edges = view.bins()
    names = [f"{100 * edges[i]:.3g}% to {100 * edges[i + 1]:.3g}%" for i in np.flatnonzero(counts)]
    return Bars(view.title, view.legend, Axis(view.axis_name, names), counts[counts > 0] * 1.0)


def _section(view: View, limits: Limits | None, room: int, is_page: bool) -> tuple[str, str]:
    if isinstance(view, Table):
        return str(_macros().table(view, is_page)), ""
    if isinstance(view, Network):
        return str(_macros().network(view, views.EDGE_KINDS, is_page)), ""
    if isinstance(view, Histogram):
        view = _as_bars(view)
    limits = limits or views.limits_of(view)
    if isinstance(view, Bars):
        return _bars(view, limits, is_page), ""
    if view.causal and is_page:
        html, left_out = _attention(view, limits, room)
    else:
        html, left_out = _maps(view, limits, room, is_page)
    return _scale(view.legend, limits, view.shares) + html, left_out


def _too_large() -> EmberError:
    return EmberError(
        f"this page would be larger than {MOST_PAGE_BYTES // 10**6} MB: show fewer tokens, heads "
        "or layers"
    )


def _body(
    shown: Sequence[View], about: About, limits: Limits | None, most: int, is_page: bool
) -> tuple[str, list[str]]:
    """The HTML, and a note for each view that was thinned."""
    heading = str(_macros().heading(shown[0].title, about, views.CORRUPTED_NOTE))
    room, sections, notes = most - _size(heading), [], []
    for view in shown:
        html, left_out = _section(view, limits if view is shown[0] else None, room, is_page)
        if (room := room - _size(html)) < 0:
            raise _too_large()
        note = left_out and f"To stay under {most / 10**6:.1g} MB, this shows {left_out}."
        sections.append(_macros().section("" if view is shown[0] else view.title, note, html))
        notes += [note] if note else []
    return heading + "".join(sections), notes


def whole_page(shown: Sequence[View], about: About, limits: Limits | None) -> str:
    """Its content policy lets no browser load anything, or run any script but ember's."""
    body, notes = _body(shown, about, limits, MOST_PAGE_BYTES - _MARGIN, is_page=True)
    for note in notes:
        warn(f"the page is thinned. {note}")
    script = _source("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = shown[0].title, body, about.facts(), _source("page.css"), script, digest
    return str(_macros().page(*parts))


def notebook_output(shown: Sequence[View], about: About) -> str:
    """Without a script, which a notebook would remove when it is opened again."""
    try:
        body, _ = _body(shown, about, None, _MOST_NOTEBOOK_BYTES, is_page=False)
    except EmberError:
        note = "This is too large for a notebook. Use plot() or to_html(path)."
        body = str(_macros().heading(shown[0].title, About(about.caption), ""))
        body += str(_macros().section("", note, ""))
    return str(_macros().output(body, _source("page.css")))
