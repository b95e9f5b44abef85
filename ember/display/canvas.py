"""The figure that ember makes. This module imports matplotlib, so it is imported only to draw."""

from contextlib import AbstractContextManager
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

_SETTINGS: Any = {
    # A token such as $x$ is text, whatever the user's own settings.
    "text.parse_math": False,
    "text.usetex": False,
    # Embedded TrueType. Publishers refuse the default, which is Type 3.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.fonttype": "none",
}
_SIZES: Any = {"font.size": 9, "axes.titlesize": 10}


def settings(own_figure: bool = True) -> AbstractContextManager[None]:
    """In a figure of the user's, the sizes of text are the user's too."""
    return matplotlib.rc_context(_SETTINGS | _SIZES if own_figure else _SETTINGS)


class PaperFigure(Figure):
    """Keeps ember's settings when it is saved later, and shows itself in a notebook."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with settings():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        # A kernel shows matplotlib's own figures only once pyplot has chosen a backend.
        self.savefig(picture := BytesIO(), format="png")
        return picture.getvalue()


def drawable(text: str) -> str:
    """Escapes the characters that the chosen fonts lack, which would all be the same empty box."""
    if text.isascii():
        return text
    families = matplotlib.rcParams["font.family"]
    paths = [font_manager.findfont(font_manager.FontProperties(family=[each])) for each in families]
    fonts = [font_manager.get_font(path) for path in paths]
    return "".join(
        c if any(font.get_char_index(ord(c)) for font in fonts) else ascii(c)[1:-1] for c in text
    )
