"""The HTML that says what made a result: a heading, and a foot with all its prompts and facts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from ember.display.fitting import TooLarge, fitted
from ember.display.labels import Axis
from ember.display.markup import Cell, macros
from ember.display.running import stretches
from ember.display.views import About, Maps, Texts, View

_MOST_HEADING_TOKENS = 1000
_LEAST_TOKEN_BYTES = 3


def _prompt(axis: Axis, most_tokens: int, by_token: bool) -> tuple[list[Cell], int]:
    """A prompt's cells, and how many tokens they leave out. A corrupted token needs its own."""
    cells = [
        Cell(text, kind="corrupted" if any(map(axis.is_corrupted, tokens)) else "")
        for tokens, text in stretches(axis.spelled()[:most_tokens])
    ]
    if not by_token:
        alike = groupby(cells, lambda cell: cell.kind)
        cells = [Cell("".join(cell.text for cell in own), kind=kind) for kind, own in alike]
    return cells, max(0, len(axis) - most_tokens)


def heading(title: str, about: About, is_page: bool) -> str:
    prompts = {name: _prompt(x, _MOST_HEADING_TOKENS, True) for name, x in about.prompts.items()}
    is_marked = any(axis.corrupted for axis in about.prompts.values())
    return str(macros(is_page).heading(title, about.caption, prompts, is_marked))


def _listed_cases(about: About, room: int, is_page: bool) -> str:
    def rows(n_tokens: int) -> Iterator[tuple[str, dict[str, tuple[list[Cell], int]], str]]:
        for name, texts, answers in about.cases():
            if n_tokens <= 0:
                break
            yield name, {side: _prompt(x, n_tokens, False) for side, x in texts.items()}, answers
            n_tokens -= max(1, sum(map(len, texts.values())))

    def render(n_tokens: int) -> str:
        return str(macros(is_page).cases(list(rows(n_tokens)), about.n_cases))

    try:
        return fitted(render, room // _LEAST_TOKEN_BYTES, room)[0]
    except TooLarge:
        return render(0)


def foot(about: About, room: int, is_page: bool) -> str:
    """`room` is in bytes, for the prompts. A notebook leaves out the facts that take time."""
    facts = (about.facts() if is_page else {}) | about.choices()
    cases = _listed_cases(about, room, is_page) if about.n_cases else ""
    return str(macros(is_page).foot(cases, facts)) if cases or facts else ""


def with_bytes(view: View, about: About) -> View:
    """A result may keep its tokens only as labels. Their bytes are those of its first prompt."""
    if not isinstance(view, Texts | Maps):
        return view
    known = next((list(case.texts.values()) for case in about.cases()), [])
    if isinstance(view, Maps):
        rows, columns = view.rows.spelled_as(known), view.columns.spelled_as(known)
        return replace(view, rows=rows, columns=columns)
    lines = [line._replace(tokens=line.tokens.spelled_as(known)) for line in view.lines]
    return replace(view, lines=lines)
