"""What each research result shows. The modules here are imported when one is first shown."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ember.display.showing import Shown

if TYPE_CHECKING:
    from ember.display.presenter import Presenter


class ShownFinding(Shown):
    """Gives a research result its figures, pages and tables."""

    def _presenter(self) -> Presenter[Any]:
        from ember.research.views.kinds import presenter_of

        return presenter_of(self)
