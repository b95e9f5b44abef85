"""Writes views as HTML: a whole page that needs no other file, or a notebook cell's output."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from ember.display.fitting import TooLarge, size_of
from ember.display.markup import macros, source
from ember.display.options import checked_limits
from ember.display.provenance import foot, heading, with_bytes
from ember.display.sections import section_of
from ember.display.views import About, Limits, View, note_on_intervals
from ember.errors import EmberError, warn
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

_MOST_PAGE_BYTES = 5_000_000
_MOST_NOTEBOOK_BYTES = 400_000
_MARGIN = 50_000  # A page keeps this many bytes for its styles, script and titles.
_SCRIPTS = "tips.js", "attention.js", "circuit.js", "node_graph.js", "keys.js"
# How JupyterLab, VS Code and Colab tell their theme, which outranks the system's.
_LIGHT_HOSTS = "[data-jp-theme-light=true], .vscode-light, [theme=light]"
_DARK_HOSTS = "[data-jp-theme-light=false], .vscode-dark, [theme=dark]"


def _style() -> str:
    dark = f"{{ {source('dark.css')} }}"
    system = f"@media (prefers-color-scheme: dark) {{ .ember:not(:is({_LIGHT_HOSTS}) *) {dark} }}"
    return f"{source('output.css')}:is({_DARK_HOSTS}) .ember {dark}\n{system}\n"


def _body(
    views: Sequence[View], about: About, limits: Limits | None, room: int, is_page: bool
) -> tuple[str, list[str]]:
    """The HTML, and what is kept of each view that was thinned."""
    top, bottom = heading(views[0].title, about, is_page), foot(about, room // 5, is_page)
    room -= size_of(top + bottom)
    sections, thinned = [], []
    # The first view may take all the room there is, so the small ones after it come first.
    for view in reversed(views):
        is_first = view is views[0]
        own_limits, own_room = (limits, room) if is_first else (None, room // 4)
        html, kept = section_of(with_bytes(view, about), own_limits, own_room, is_page)
        room -= size_of(html)
        note = f"{view.note} {note_on_intervals(view)}".strip()
        sections.append(macros(is_page).section("" if is_first else view.title, note, kept, html))
        if kept:
            thinned.append(kept)
    return top + str(macros(is_page).sections(reversed(sections))) + bottom, thinned


def _whole_page(views: Sequence[View], about: About, limits: Limits | None) -> str:
    """The page's content policy lets no browser load anything, or run any script but ember's."""
    limit = f"{_MOST_PAGE_BYTES // 10**6} MB"
    try:
        body, thinned = _body(views, about, limits, _MOST_PAGE_BYTES - _MARGIN, is_page=True)
    except TooLarge:
        raise EmberError(
            f"this is too large for a page, which has at most {limit}: show fewer tokens, heads, "
            "layers or edges"
        ) from None
    for kept in thinned:
        warn(f"the page is thinned to stay quick and under {limit}: it shows only {kept}")
    script, style = "".join(map(source, _SCRIPTS)), _style() + source("page.css")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return str(macros(is_page=True).page(views[0].title, body, style, script, digest))


def write_page(views: Sequence[View], about: About, path: Path, limits: object) -> None:
    with whole_file(check_suffix(path, ".html")) as draft:
        page = _whole_page(views, about, checked_limits(views[0], limits))
        draft.write_bytes(page.encode(errors="backslashreplace"))


def notebook_output(views: Sequence[View], about: About) -> str:
    """The HTML has no script, which a reopened notebook would not run, and no ids to clash."""
    try:
        body, _ = _body(views, about, None, _MOST_NOTEBOOK_BYTES, is_page=False)
    except TooLarge:
        note = "This is too large for a notebook. Use plot() or to_html(path)."
        body = heading(views[0].title, About(about.caption), is_page=False)
        body += str(macros(is_page=False).section("", note, "", ""))
    return str(macros(is_page=False).output(body, _style()))
