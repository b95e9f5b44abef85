"""Shows several results of one kind together, such as a batch's."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ember.display.presenter import Presenter, Result
from ember.display.showing import Shown, presenter_of
from ember.display.tables import Table
from ember.display.views import About, Texts, View
from ember.errors import EmberError


class ItemPresenter(Presenter[Result]):
    """Of a result that may be one of many."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Its row in the table of them all."""

    def text(self) -> Texts | None:
        """Its coloured text, if it has one."""
        return None


class BatchPresenter(Presenter[Mapping[Any, Any]]):
    """`result` has the items. `key` says what their keys are, such as "prompt"."""

    def __init__(self, items: Mapping[Any, Any], key: str, title: str, about: About) -> None:
        super().__init__(items)
        self._key, self._title, self._about = key, title, about

    def about(self) -> About:
        return self._about

    def _presenters(self) -> dict[Any, Any]:
        """An ItemPresenter for each. The user may have added anything to the list."""
        kinds = {type(item) for item in self.result.values()}
        if len(kinds) > 1 or not all(issubclass(kind, Shown) for kind in kinds):
            names = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise EmberError(f"a batch must hold results of one kind, and this holds {names}")
        return {key: presenter_of(item) for key, item in self.result.items()}

    def views(self) -> list[View]:
        summaries = {key: item.summary() for key, item in self._presenters().items()}
        names = list(next(iter(summaries.values()), ()))
        rows = ([key, *summary.values()] for key, summary in summaries.items())
        table = Table.of_rows([self._key, *names], rows)
        texts = {key: item.text() for key, item in self._presenters().items()}
        if not texts or None in texts.values():
            return [table.titled(self._title)]
        lines = [text.lines[0]._replace(name=f"{self._key} {key}") for key, text in texts.items()]
        return [replace(next(iter(texts.values())), title=self._title, lines=lines), table]

    def table(self) -> Table:
        return Table.stacked(
            self._key, {key: item.table() for key, item in self._presenters().items()}
        )

    def top(self, k: int) -> Table:
        return Table.stacked(
            self._key, {key: item.top(k) for key, item in self._presenters().items()}
        )
