"""What a finding on two models shows."""

import shlex
from dataclasses import replace

import numpy as np

from ember.display.captions import about_of
from ember.display.labels import counted
from ember.display.presenter import Presenter
from ember.display.tables import Table, largest
from ember.display.views import About, Scatter, View
from ember.research.findings.comparison import ResultComparison
from ember.research.origins import Origin

_MOST_NAMED = 12


class ComparisonPresenter(Presenter[ResultComparison]):
    def _origins(self) -> tuple[Origin, Origin]:
        return self.result.saved_result.origin, self.result.other_result.origin

    def about(self) -> About:
        saved, other = self._origins()

        def facts() -> dict[str, str]:
            found, theirs = saved.facts(), other.facts()
            command, mark, remark = found.pop("Replay").partition("  # ")
            if command.startswith("ember "):
                command += " --compare"
                if theirs["SHA-256"] != found["SHA-256"]:
                    command += f" {shlex.join(other.model.flags())}"
                if other.model.precision != saved.model.precision:
                    command += f" --precision {other.model.precision}"
            else:  # It needs a user's code, and so Python.
                command += ", then research.compare_results"
            found |= {"Other model": theirs["Model"], "Its SHA-256": theirs["SHA-256"]}
            return found | {"Replay": command + mark + remark}

        about = about_of(saved)
        return replace(about, caption=f"{other.model.name} against {about.caption}", facts=facts)

    def _model_names(self) -> list[str]:
        models = [origin.model for origin in self._origins()]
        if models[0].precision == models[1].precision:
            return [model.name for model in models]
        return [f"{model.name}, precision {model.precision}" for model in models]

    def views(self) -> list[View]:
        found = self.result
        note = (
            f"Over {counted(len(found.names), 'component')}, the correlation is "
            f"{found.correlation:.4f}. Of the top {len(found.saved_top)}, the other model shares "
            f"{len(found.shared_top)}."
        )
        x_name, y_name = self._model_names()
        title = found.quantity[:1].upper() + found.quantity[1:]
        named = found.saved_top[:_MOST_NAMED]
        label = found.names.__getitem__
        views: list[View] = [
            Scatter(title, x_name, y_name, found.saved, found.other, label, named, note),
            self._rows(found.saved_top).titled("The largest"),
        ]
        if changed := found.changed_indices[: found.n_top]:
            views.append(self._rows(changed).titled("The largest that changed their sign"))
        return views

    def _rows(self, indices: list[int]) -> Table:
        saved, other = self.result.saved[indices], self.result.other[indices]
        return Table.of(
            component=[self.result.names[index] for index in indices],
            saved=saved,
            other=other,
            changed_sign=np.sign(saved) * np.sign(other) < 0,
        )

    def table(self) -> Table:
        return self._rows(list(range(len(self.result.names))))

    def top(self, k: int) -> Table:
        return self._rows(largest(self.result.saved, k).tolist())
