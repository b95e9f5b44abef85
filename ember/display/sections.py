"""The HTML of each kind of view, thinned until it fits the bytes that are left for it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ember.display import chart_sections, colours
from ember.display.fitting import LEAST_ITEM_BYTES, Section, TooLarge, size_of, thinned
from ember.display.labels import quoted, visible
from ember.display.markup import Cell, colour_scale, exact, exact_interval, isolated, macros, packed
from ember.display.network import Network
from ember.display.node_graph import NodeGraph
from ember.display.node_graph_section import node_graph
from ember.display.running import Stretch, stretches
from ember.display.tables import LINK, Table, cell_text
from ember.display.views import (
    Bars,
    Curves,
    Histogram,
    Limits,
    Line,
    Maps,
    Scatter,
    Texts,
    View,
    limits_of,
)

_LONGEST_WORD = 12
_MOST_ATTENTION_TOKENS = 4096  # A browser holds a pixel for each pair of them.
_MOST_NOTEBOOK_ROWS = 50
_PROSE_COLUMNS = ("text", "prompt_text", "example")
_SPECIAL_TOKEN = re.compile(r"<.+>")


def _map_rows(view: Maps, name: str, limits: Limits, is_page: bool) -> Iterator[list[Cell]]:
    """A page's script puts a cell's row and column before its tip. A notebook has no script."""
    hidden, columns, marked = view.hidden(), view.columns.all_labels(), view.marked(name)
    for row, values in enumerate(view.panels[name]):
        cells, row_name = [], f"{view.rows.name} {view.rows.label(row)}"
        for column, style in enumerate(colours.styles(values, limits)):
            text, tip = "•" if marked[row, column] else "", exact(values[column])
            if view.guesses:
                guesses = view.guesses[row][column]
                text = visible(guesses[0][0], _LONGEST_WORD)
                tip = "\n".join(f"{quoted(word)} {exact(share)}" for word, share in guesses)
            if (ends := view.bounds.get(name)) and not np.isnan(values[column]):
                tip += f"\n{exact_interval(ends.low[row, column], ends.high[row, column])}"
            if not is_page:
                tip = f"{row_name}, {view.columns.name} {columns[column]}\n{tip}"
            cells.append(Cell("") if hidden[row, column] else Cell(text, style, tip))
        yield cells


def _map_tables(view: Maps, limits: Limits, is_page: bool) -> str:
    panels = {name: _map_rows(view, name, limits, is_page) for name in view.panels}
    return colour_scale(view.legend, limits) + str(macros(is_page).maps(view, panels))


def _maps(view: Maps, limits: Limits, room: int, is_page: bool) -> Section:
    """Where room is short, a lens keeps its last columns, and another map its strongest."""
    sizes, n_columns = np.abs(np.stack(list(view.panels.values()))), len(view.columns)
    best_first = np.argsort(-np.nan_to_num(sizes).max(axis=(0, 1)), kind="stable")
    kept = "the {:,} of {:,} columns with the largest values"
    if view.guesses:
        best_first, kept = np.arange(n_columns)[::-1], "the last {:,} of {:,} positions"

    def render(count: int) -> str:
        shown = view.only(range(len(view.rows)), sorted(best_first[:count].tolist()))
        return _map_tables(shown, limits, is_page)

    most = max(1, room // (sizes[..., 0].size * LEAST_ITEM_BYTES))
    return thinned(render, n_columns, most, room, kept)


def _page_attention(view: Maps, limits: Limits, room: int) -> Section:
    """The page's script draws these, since 500 tokens make 125,000 cells for each head."""
    if (n_tokens := len(view.rows)) > _MOST_ATTENTION_TOKENS:
        raise TooLarge
    text = stretches(view.rows.spelled())
    data: dict[str, Any] = {"limits": limits, "kept": 0, "heads": []}
    data["labels"] = list(map(isolated, view.rows.all_labels()))
    data["ramps"] = [colours.ramp(limits, 256, on_dark) for on_dark in (False, True)]
    data["stops"] = [stretch.tokens.stop for stretch in text]

    def render() -> str:
        tokens = [Cell(stretch.text, kind=_kind(stretch)) for stretch in text]
        return colour_scale(view.legend, limits) + str(macros(is_page=True).attention(data, tokens))

    room -= size_of(render()) + LEAST_ITEM_BYTES * len(view.panels)
    # Base64 takes 4 letters for 3 bytes. A weight has 4 bytes, and its key's index 2 more.
    bytes_for_each = room * 3 // 4 // len(view.panels)
    if 4 * n_tokens * (n_tokens + 1) // 2 > bytes_for_each:
        data["kept"] = bytes_for_each // (6 * n_tokens)
        if data["kept"] < 1:
            raise TooLarge
    for name, cells in view.panels.items():
        if data["kept"]:
            keys = np.argsort(-cells, axis=1, kind="stable")[:, : data["kept"]]
            weights = np.take_along_axis(cells, keys, axis=1)
        else:
            keys, weights = np.zeros(0, int), cells[np.tril_indices(n_tokens)]
        data["heads"].append([name, packed(weights, "<f4"), packed(keys, "<u2")])
    kept = f"each query's largest weights ({data['kept']} at most)" if data["kept"] else ""
    return Section(render(), kept)


def _notebook_attention(view: Maps, limits: Limits, room: int) -> Section:
    """Where the maps do not fit, each head's last row is shown as coloured text."""
    n_cells = len(view.panels) * len(view.rows) ** 2
    if n_cells * LEAST_ITEM_BYTES < room:
        html = _map_tables(view, limits, is_page=False)
        if size_of(html) <= room:
            return Section(html)
    lines = [Line(name, view.columns, cells[-1]) for name, cells in view.panels.items()]
    html, kept = _texts(Texts(view.title, view.legend, lines), limits, room, is_page=False)
    return Section(html, ", in ".join(filter(None, ["what the last token attends to", kept])))


def _kind(stretch: Stretch) -> str:
    """A token such as <s> must not decide the direction of the text that follows it."""
    if len(stretch.tokens) > 1:
        return "joined"
    return "special" if _SPECIAL_TOKEN.fullmatch(stretch.text) else ""


def _tokens(line: Line, limits: Limits) -> list[Cell]:
    """Tokens that share a character share a cell, which has the colour of their largest value."""
    styles, cells = colours.styles(line.values, limits), []
    sizes = np.nan_to_num(np.abs(line.values), nan=-1).tolist()
    for stretch in stretches(line.tokens.spelled()):
        tip = "\n".join(f"{line.tokens.label(i)}\n{exact(line.values[i])}" for i in stretch.tokens)
        strongest = max(stretch.tokens, key=sizes.__getitem__)
        style = "" if np.isnan(line.values[strongest]) else styles[strongest]
        cells.append(Cell(stretch.text, style, tip, _kind(stretch)))
    return cells


def _texts(view: Texts, limits: Limits, room: int, is_page: bool) -> Section:
    def render(count: int) -> str:
        lines = []
        for line in view.lines:
            if count > 0:
                first = line.only(range(min(count, len(line.tokens))))
                lines.append((line.name, _tokens(first, limits)))
            count -= len(line.tokens)
        return colour_scale(view.legend, limits) + str(macros(is_page).texts(lines))

    n_tokens = sum(len(line.tokens) for line in view.lines)
    return thinned(
        render, n_tokens, room // LEAST_ITEM_BYTES, room, "the first {:,} of {:,} tokens"
    )


def _table_cell(name: str, value: object) -> Cell:
    if isinstance(value, str) and name in _PROSE_COLUMNS:
        return Cell(value, kind="prose")
    if name == LINK and str(value).startswith("https://"):
        return Cell(str(value), kind="link")
    tip = exact(value) if isinstance(value, float) else ""
    return Cell(cell_text(name, value), "", tip, "words" if isinstance(value, str) else "number")


def _table(view: Table, room: int, is_page: bool) -> Section:
    def render(count: int) -> str:
        rows = [list(map(_table_cell, view.columns, row)) for row in view.only(slice(count)).rows()]
        return str(macros(is_page).table(view.columns, rows)) if rows else ""

    most = room // LEAST_ITEM_BYTES if is_page else _MOST_NOTEBOOK_ROWS
    return thinned(render, len(view), most, room, "the first {:,} of {:,} rows")


def section_of(view: View, limits: Limits | None, room: int, is_page: bool) -> Section:
    """`room` is in bytes. Raises TooLarge."""
    if isinstance(view, Table):
        return _table(view, room, is_page)
    if isinstance(view, Network):
        return chart_sections.network(view, room, is_page)
    if isinstance(view, NodeGraph):
        return node_graph(view, room, is_page)
    if isinstance(view, Scatter):
        return chart_sections.scatter(view, room, is_page)
    if isinstance(view, Curves):
        return chart_sections.curves(view, limits or view.span(), room, is_page)
    if isinstance(view, Histogram):
        view = chart_sections.as_bars(view)
    if isinstance(view, Bars):
        return chart_sections.bars(view, limits or view.span(), is_page)
    limits = limits or limits_of(view)
    if isinstance(view, Texts):
        return _texts(view, limits, room, is_page)
    if not view.causal:
        return _maps(view, limits, room, is_page)
    return (_page_attention if is_page else _notebook_attention)(view, limits, room)
