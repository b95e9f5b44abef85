"""The figure that ember makes. This module imports matplotlib, so it is imported only to draw."""

import sys
from contextlib import AbstractContextManager
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

#: A token such as $x$ is text, whatever the user's own settings.
PLAIN: Any = {"parse_math": False, "usetex": False}

_PLAIN_SETTINGS: Any = {"text.parse_math": False, "text.usetex": False}
_SIZES: Any = {"font.size": 9, "axes.titlesize": 10, "xtick.labelsize": 8, "ytick.labelsize": 8}
# Embedded TrueType, since publishers refuse the default, Type 3. An SVG keeps its text as text.
_FONTS: Any = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"}


def own_settings() -> AbstractContextManager[None]:
    """The settings for drawing ember's own figure. A user's figure keeps the user's settings."""
    return matplotlib.rc_context(_PLAIN_SETTINGS | _SIZES)


def embedded_fonts() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_FONTS)


class PaperFigure(Figure):
    """Embeds its fonts whenever it is saved, and shows itself in a notebook.

    It is not one of pyplot's figures, which stay in memory until they are closed.
    """

    _was_drawn = False

    def draw(self, renderer: Any) -> None:
        self._was_drawn = True
        super().draw(renderer)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with embedded_fonts():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(picture := BytesIO(), format="png", dpi="figure")
        return picture.getvalue()

    def show_after_cell(self) -> None:
        """Show the figure when a notebook's cell ends, unless it was shown or saved by then."""
        ipython: Any = sys.modules.get("IPython")
        shell = ipython.get_ipython() if ipython else None
        if shell is None or not hasattr(shell, "kernel"):
            return

        def show() -> None:
            shell.events.unregister("post_execute", show)
            if not self._was_drawn:
                ipython.display.display(self)

        shell.events.register("post_execute", show)


def drawable(text: str) -> str:
    """Escapes the characters that the chosen fonts lack, which would all be the same empty box."""
    if text.isascii():
        return text
    families = (font_manager.FontProperties(family=[f]) for f in matplotlib.rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]

    def is_known(letter: str) -> bool:
        return letter == "\n" or any(font.get_char_index(ord(letter)) for font in fonts)

    return "".join(letter if is_known(letter) else ascii(letter)[1:-1] for letter in text)
