"""Draws heat maps on matplotlib's axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Rectangle

from ember.display import colours
from ember.display.canvas import PLAIN, drawable
from ember.display.labels import visible
from ember.display.ticks import inches_for, label_axis, points_along, wrapped
from ember.display.views import CellValues, Limits, Maps, note_on_intervals

_MOST_WORD_COLUMNS = 24  # A lens with more positions has no room for a token in each cell.
_LONGEST_WORD = 11
_WORD_SIZE = 7.0
# A dot takes this share of a cell's shorter side, up to this many points.
_DOT_SHARE, _LARGEST_DOT = 0.3, 2.6
_HATCHING: Any = {"hatch": "////", "facecolor": "white", "edgecolor": "0.85", "linewidth": 0}
#: The colour bar's arrows, by whether some values are below the limits and some above.
_ARROWS = {
    (False, False): "neither",
    (True, False): "min",
    (False, True): "max",
    (True, True): "both",
}
_MOST_ACROSS = 4
_MOST_CELLS = 256  # With more cells along a side, a single one would be too thin to see.
_FULL_WIDTH = 6.0  # Inches for the cells, of a page's text width of about 7.


def _has_words(view: Maps) -> bool:
    return view.guesses is not None and len(view.columns) <= _MOST_WORD_COLUMNS


def grid_of(view: Maps) -> tuple[int, int]:
    """How many Axes the view needs, down and across."""
    count = len(view.panels)
    across = count if count <= _MOST_ACROSS else math.ceil(math.sqrt(count))
    return math.ceil(count / across), across


def size_of(view: Maps) -> tuple[float, float]:
    """The figure's size in inches. More cells get smaller, so that 30 layers fit half a page."""
    (down, across), n_rows, n_columns = grid_of(view), len(view.rows), len(view.columns)
    if _has_words(view):
        width, height = max(0.66 * n_columns, 1.8), max(0.16 * n_rows, 1.6)
    elif view.causal:
        width = height = min(max(0.15 * n_columns, 1.8), 4.6, max(1.3, 8 / across))
    else:
        width = min(max(0.22 * n_columns, 2.6), _FULL_WIDTH / across)
        height = min(max(0.2 * n_rows, 1.2), 3.2)
    below = 0.1 if view.columns.positions is None else inches_for(view.columns)
    beside = inches_for(view.rows) + 1.25
    return across * (width + 0.12) + beside, down * (height + 0.28) + below + 0.6


def _block_of(view: Maps) -> tuple[int, int]:
    """How many rows and columns are drawn as one."""
    most = _MOST_CELLS * 2 // max(2, grid_of(view)[1])
    return math.ceil(len(view.rows) / most), math.ceil(len(view.columns) / most)


def notes_on(view: Maps) -> list[str]:
    """What the figure leaves out or marks."""
    notes = []
    if view.columns.corrupted_indices():
        notes.append("* and a frame mark where the corrupt prompt differs from the clean one.")
    if view.guesses and not _has_words(view):
        notes.append(f"Tokens are written in only for {_MOST_WORD_COLUMNS} positions or fewer.")
    if (block := math.prod(_block_of(view))) > 1:
        notes.append(f"Each block of {block} cells has the colour of its largest.")
    else:
        notes.append(note_on_intervals(view))
    if any(np.isnan(cells).any() for cells in view.panels.values()):
        notes.append("A grey cell has no value.")
    return notes


def _in_blocks(cells: CellValues, block: tuple[int, int]) -> CellValues:
    """The value furthest from zero in each block. A mean would hide one neuron among a dozen."""
    (n_rows, n_columns), (high, wide) = cells.shape, block
    padded = np.pad(cells, [(0, -n_rows % high), (0, -n_columns % wide)], constant_values=np.nan)
    blocks = padded.reshape(len(padded) // high, high, -1, wide)
    lowest: CellValues = np.fmin.reduce(blocks, axis=(1, 3))
    highest: CellValues = np.fmax.reduce(blocks, axis=(1, 3))
    furthest: CellValues = np.where(-lowest > highest, lowest, highest)
    return furthest


def _draw_cells(axes: Any, view: Maps, cells: CellValues, limits: Limits) -> Any:
    (high, wide), hidden = _block_of(view), view.hidden()
    shown = _in_blocks(np.where(hidden, np.nan, cells), (high, wide))
    # Matplotlib would take an infinity for a missing value.
    shown = np.nan_to_num(shown, nan=np.nan, neginf=limits[0], posinf=limits[1])
    palette = ListedColormap(colours.shades(np.linspace(*limits, 255), limits) / 255)
    image = axes.imshow(
        shown,
        cmap=palette.with_extremes(bad="none" if view.causal else colours.MISSING),
        vmin=limits[0],
        vmax=limits[1],
        aspect="auto",
        origin="upper",
        interpolation="none",
        extent=(-0.5, shown.shape[1] * wide - 0.5, shown.shape[0] * high - 0.5, -0.5),
    )
    axes.set(xlim=(-0.5, len(view.columns) - 0.5), ylim=(len(view.rows) - 0.5, -0.5))
    axes.grid(False)
    if view.causal:  # The cells that cannot exist are hatched, and so differ from a weight of 0.
        axes.add_patch(Rectangle((0, 0), 1, 1, transform=axes.transAxes, zorder=-1, **_HATCHING))
    return image


def _frame_corrupted(axes: Any, view: Maps) -> None:
    """Neighbouring positions share a frame."""
    marked = view.columns.corrupted_indices()
    starts = [index for index in marked if index - 1 not in marked]
    ends = [index for index in marked if index + 1 not in marked]
    for start, end in zip(starts, ends, strict=True):
        axes.axvspan(start - 0.5, end + 0.5, fill=False, edgecolor=colours.MARKED, linewidth=1.2)


def _dot_cells(axes: Any, view: Maps, name: str, limits: Limits) -> None:
    rows, columns = np.nonzero(view.marked(name))
    width = points_along(axes, across=True) / len(view.columns)
    height = points_along(axes, across=False) / len(view.rows)
    size = min(_DOT_SHARE * min(width, height), _LARGEST_DOT)
    inks = np.where(colours.are_dark(view.panels[name][rows, columns], limits), "white", "0.2")
    axes.scatter(columns, rows, s=size**2, color=inks.tolist(), linewidths=0)


def _write_words(axes: Any, view: Maps, cells: CellValues, limits: Limits) -> None:
    style = {"size": _WORD_SIZE, "ha": "center", "va": "center", "in_layout": False, **PLAIN}
    for row, guesses in enumerate(view.guesses or ()):
        for column, is_dark in enumerate(colours.are_dark(cells[row], limits)):
            word = drawable(visible(guesses[column][0][0]))
            word = visible(word, _LONGEST_WORD)  # Escapes may have made it longer.
            axes.text(column, row, word, color="white" if is_dark else "black", **style)


def _add_colorbar(grid: Sequence[Any], image: Any, view: Maps, limits: Limits) -> None:
    """An arrow at an end of the bar says that some values lie beyond it."""
    cells = np.stack(list(view.panels.values()))
    is_below, is_above = bool((cells < limits[0]).any()), bool((cells > limits[1]).any())
    ends = _ARROWS[is_below, is_above]
    where = grid[0] if len(grid) == 1 else list(grid)
    shape = {"aspect": 25, "pad": 0.03, "shrink": 1 if len(grid) <= _MOST_ACROSS else 0.5}
    bar = grid[0].figure.colorbar(image, ax=where, extend=ends, **shape)
    size = bar.ax.yaxis.label.get_fontsize()
    bar.set_label(wrapped(view.legend, 0.85 * points_along(bar.ax, across=False), size), **PLAIN)


def draw(grid: Sequence[Any], view: Maps, limits: Limits, colorbar: bool) -> None:
    for axes, (name, cells) in zip(grid, view.panels.items(), strict=True):
        image = _draw_cells(axes, view, cells, limits)
        _frame_corrupted(axes, view)
        if view.marked(name).any() and _block_of(view) == (1, 1):
            _dot_cells(axes, view, name, limits)
        if _has_words(view):
            _write_words(axes, view, cells, limits)
    if colorbar:
        _add_colorbar(grid, image, view, limits)


def label(grid: Sequence[Any], view: Maps, across: int | None) -> None:
    """Of panels in rows of `across`, only those at the left and at the bottom get labels."""
    for index, axes in enumerate(grid):
        label_axis(axes.xaxis, view.columns, across is None or index + across >= len(grid))
        label_axis(axes.yaxis, view.rows, across is None or index % across == 0)
