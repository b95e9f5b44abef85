"""Writes views as HTML: a whole page that needs no other file, or a notebook cell's output."""

import base64
import hashlib
from collections.abc import Sequence

from ember.display.markup import macros, size_of, source
from ember.display.sections import TooLarge, section_of
from ember.display.views import About, Limits, View
from ember.errors import EmberError, warn

_MOST_PAGE_BYTES = 5_000_000
_MOST_NOTEBOOK_BYTES = 400_000
_MARGIN = 50_000  # Of a page, for its styles, script, titles and facts.
_MOST_PROMPT_TOKENS = 1000  # in a heading


def _heading(title: str, about: About, is_page: bool) -> str:
    return str(macros(is_page).heading(title, about, _MOST_PROMPT_TOKENS))


def _body(
    views: Sequence[View], about: About, limits: Limits | None, room: int, is_page: bool
) -> tuple[str, list[str]]:
    """The HTML, and what is kept of each view that was thinned."""
    heading, thinned = _heading(views[0].title, about, is_page), []
    room -= size_of(heading)
    sections: list[str] = []
    # The first view may take all the room there is, so the small ones after it come first.
    for view in reversed(views):
        is_first = view is views[0]
        own_room = room if is_first else room // 4
        html, kept = section_of(view, limits if is_first else None, own_room, is_page)
        room -= size_of(html)
        sections.append(
            macros(is_page).section("" if is_first else view.title, view.note, kept, html)
        )
        if kept:
            thinned.append(kept)
    return heading + str(macros(is_page).sections(reversed(sections))), thinned


def whole_page(views: Sequence[View], about: About, limits: Limits | None) -> str:
    """Its content policy lets no browser load anything, or run any script but ember's."""
    limit = f"{_MOST_PAGE_BYTES // 10**6} MB"
    try:
        body, thinned = _body(views, about, limits, _MOST_PAGE_BYTES - _MARGIN, is_page=True)
    except TooLarge:
        raise EmberError(
            f"this is too large for a page, which has at most {limit}: show fewer tokens, heads "
            "or layers"
        ) from None
    for kept in thinned:
        warn(f"the page is thinned to stay quick and under {limit}: it shows only {kept}")
    script, style = source("page.js"), source("output.css") + source("page.css")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return str(
        macros(is_page=True).page(views[0].title, body, about.facts(), style, script, digest)
    )


def notebook_output(views: Sequence[View], about: About) -> str:
    """It has no script, which a notebook would not run once reopened, and no ids to clash."""
    try:
        body, _ = _body(views, about, None, _MOST_NOTEBOOK_BYTES, is_page=False)
    except TooLarge:
        note = "This is too large for a notebook. Use plot() or to_html(path)."
        body = _heading(views[0].title, About(about.caption), is_page=False)
        body += str(macros(is_page=False).section("", note, "", ""))
    return str(macros(is_page=False).output(body, source("output.css")))
