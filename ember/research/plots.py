"""Draws the jobs' pictures with matplotlib, without touching pyplot's state."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, as_path
from ember.extras import require
from ember.formats.output import check_writable, whole_file

Figure = Any  # matplotlib's, which is an extra.
Target = str | os.PathLike[str] | None
Cells = NDArray[np.floating[Any]]

_FORMATS = ("png", "svg", "pdf")
# A token such as $x$ is text, whatever the user's own settings.
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "svg.fonttype": "none"}
_MOST_LABELS = 48  # on an axis
_LONGEST_LABEL = 16
_MOST_BARS = 20


def check_target(path: Path) -> None:
    """Fail before the work, and not after it."""
    require("matplotlib", "plot", "a plot")
    if path.suffix[1:].lower() not in _FORMATS:
        raise EmberError(f"cannot draw {path}: its name must end in .{', .'.join(_FORMATS)}")
    check_writable(path)


@contextmanager
def _figure(width: float, height: float, target: Target) -> Iterator[Figure]:
    path = None if target is None else as_path(target)
    if path is not None:
        check_target(path)
    with require("matplotlib", "plot", "a plot").rc_context(_STYLE):
        module = require("matplotlib.figure", "plot", "a plot")
        figure = module.Figure((width, height), dpi=130, layout="constrained")
        yield figure
        if path is not None:
            with whole_file(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower())


def visible(token: str) -> str:
    """With its spaces and line ends shown."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in token).replace(" ", "·")
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def numbered(tokens: Sequence[str], positions: Sequence[int] | None = None) -> list[str]:
    pairs = zip(positions or range(len(tokens)), tokens, strict=True)
    return [f"{visible(token)} {position}" for position, token in pairs]


def _label(axis: Any, labels: Sequence[str], most: int = _MOST_LABELS) -> None:
    step = math.ceil(len(labels) / most)
    turned = axis.axis_name == "x" and max(map(len, labels)) > 3
    axis.set_ticks(
        range(0, len(labels), step), labels[::step], rotation=90 * turned, parse_math=False
    )


def _signed(axes: Any, cells: Cells) -> Any:
    """Blue above zero, red below, and grey where there is no value."""
    limit = float(np.abs(cells[np.isfinite(cells)]).max(initial=0)) or 1
    axes.set_facecolor("0.75")
    return axes.imshow(cells, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")


def _inches(n_cells: int, each: float = 0.3) -> float:
    return min(max(n_cells * each, 2.0), 11)


def layer_map(
    cells: Cells,
    columns: Sequence[str],
    axis: str,
    title: str,
    legend: str,
    target: Target,
    layers: Sequence[int] = (),
) -> Figure:
    """[layers, columns] of signed effects."""
    height = _inches(len(cells)) + (2 if axis == "position" else 1)
    with _figure(max(_inches(len(columns)) + 2, 5), height, target) as figure:
        axes = figure.subplots()
        figure.colorbar(_signed(axes, cells), label=legend)
        _label(axes.xaxis, columns)
        _label(axes.yaxis, list(map(str, layers or range(len(cells)))))
        axes.set(xlabel=axis, ylabel="layer", title=title)
    return figure


def score_maps(scores: dict[str, Cells], target: Target) -> Figure:
    """Several [layers, heads] of values from 0 to 1, side by side."""
    n_layers, n_heads = next(iter(scores.values())).shape
    width = len(scores) * (_inches(n_heads, 0.25) + 0.5) + 1
    with _figure(width, _inches(n_layers, 0.25) + 1, target) as figure:
        row = figure.subplots(1, len(scores), sharey=True)
        for axes, (title, cells) in zip(row, scores.items(), strict=True):
            image = axes.imshow(cells, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            axes.set_facecolor("0.75")  # Where there is no value.
            _label(axes.xaxis, list(map(str, range(n_heads))))
            _label(axes.yaxis, list(map(str, range(n_layers))))
            axes.set(xlabel="head", title=title)
        row[0].set_ylabel("layer")
        figure.colorbar(image, ax=row, label="mean attention")
    return figure


def pattern_maps(patterns: dict[str, Cells], tokens: Sequence[str], target: Target) -> Figure:
    """One [queries, keys] for each head, with the tokens on both axes."""
    across = min(len(patterns), 4)
    down, side = math.ceil(len(patterns) / across), min(_inches(len(tokens), 0.16), 16 / across)
    labels = numbered(tokens)
    with _figure(across * (side + 0.2) + 2.4, down * (side + 0.3) + 1.5, target) as figure:
        grid = figure.subplots(down, across, squeeze=False).ravel()
        for i, (axes, (title, cells)) in enumerate(zip(grid, patterns.items(), strict=False)):
            image = axes.imshow(cells, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            axes.set(title=title, xticks=[], yticks=[])
            if i + across >= len(patterns):
                _label(axes.xaxis, labels, int(side * 7))
            if i % across == 0:
                _label(axes.yaxis, labels, int(side * 7))
        for axes in grid[len(patterns) :]:
            axes.set_visible(False)
        figure.supxlabel("key")
        figure.supylabel("query")
        figure.colorbar(image, ax=grid, label="attention", aspect=20 * down)
    return figure


def word_map(
    cells: Cells,
    words: Sequence[Sequence[str]],
    rows: Sequence[str],
    columns: Sequence[str],
    title: str,
    target: Target,
) -> Figure:
    """Probabilities, each with its token written on it."""
    width = min(len(columns), _MOST_LABELS) * 1.05 + 2.6
    with _figure(max(width, 5), len(rows) * 0.26 + 1.9, target) as figure:
        axes = figure.subplots()
        image = axes.imshow(cells, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(cells) if len(columns) <= _MOST_LABELS else ():
            colour = "white" if value > 0.6 else "black"
            text = visible(words[row][column])
            axes.text(
                column, row, text, ha="center", va="center", color=colour, size=8, clip_on=True
            )
        _label(axes.xaxis, columns)
        _label(axes.yaxis, rows, len(rows))
        axes.set(xlabel="position", title=title)
        figure.colorbar(image, label="probability")
    return figure


def token_bars(
    scores: Cells, tokens: Sequence[str], title: str, legend: str, target: Target
) -> Figure:
    """A signed number for each token of a prompt."""
    with _figure(max(_inches(len(tokens)) + 1, 5), 4, target) as figure:
        axes = figure.subplots()
        axes.bar(range(len(tokens)), scores, color=np.where(scores < 0, "#b2182b", "#2166ac"))
        axes.axhline(0, color="0.3", linewidth=0.8)
        _label(axes.xaxis, numbered(tokens))
        axes.set(xlabel="position", ylabel=legend, title=title)
    return figure


def feature_bars(
    cells: Cells, layers: Sequence[int], title: str, legend: str, target: Target
) -> Figure:
    """The largest of [layers, features] of signed effects, which are too many for a map."""
    largest = np.argsort(-np.abs(cells), axis=None, kind="stable")[:_MOST_BARS]
    rows, features = np.unravel_index(largest, cells.shape)
    effects = cells[rows, features]
    labels = [f"{layers[row]}.{feature}" for row, feature in zip(rows, features, strict=True)]
    with _figure(6, 5, target) as figure:
        axes = figure.subplots()
        axes.barh(labels, effects, color=np.where(effects < 0, "#b2182b", "#2166ac"))
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.invert_yaxis()
        axes.set(xlabel=legend, ylabel="layer.feature", title=title)
    return figure


def frequency_histogram(frequency: Cells, title: str, target: Target) -> Figure:
    """Of the share of the tokens on which each feature is active."""
    alive = frequency[frequency > 0]
    with _figure(6, 4, target) as figure:
        axes = figure.subplots()
        edges = np.geomspace(alive.min(initial=0.1), 1, 41)
        axes.hist(alive, edges, color="#2166ac")
        axes.set(xscale="log", xlabel="share of the tokens on which a feature is active")
        # The default labels are math text, which is switched off.
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.set(ylabel=f"features ({len(frequency) - len(alive)} never active)", title=title)
    return figure
