"""Shows several results of one kind together, such as a batch's."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ember.display.presenter import Presenter, Result
from ember.display.tables import Table
from ember.display.views import About, Texts, View


class ItemPresenter(Presenter[Result]):
    """Of a result that may be one of many."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Its row in the table of them all."""

    def text(self) -> Texts | None:
        """Its coloured text, if it has one."""
        return None


class BatchPresenter(Presenter[Mapping[Any, Any]]):
    """`result` has each item's ItemPresenter. `key` says what its keys are, such as "prompt"."""

    def __init__(self, items: Mapping[Any, Any], key: str, title: str, about: About) -> None:
        super().__init__(items)
        self._key, self._title, self._about = key, title, about

    def about(self) -> About:
        return self._about

    def views(self) -> list[View]:
        summaries = {key: item.summary() for key, item in self.result.items()}
        names = list(next(iter(summaries.values()), ()))
        rows = ([key, *summary.values()] for key, summary in summaries.items())
        table = Table.of_rows([self._key, *names], rows)
        texts = {key: item.text() for key, item in self.result.items()}
        if not texts or None in texts.values():
            return [table.titled(self._title)]
        lines = [text.lines[0]._replace(name=f"{self._key} {key}") for key, text in texts.items()]
        return [replace(next(iter(texts.values())), title=self._title, lines=lines), table]

    def table(self) -> Table:
        return Table.stacked(self._key, {key: item.table() for key, item in self.result.items()})

    def top(self, k: int) -> Table:
        return Table.stacked(self._key, {key: item.top(k) for key, item in self.result.items()})
