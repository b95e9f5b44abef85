"""What a comparison of two models shows."""

from dataclasses import astuple, fields
from operator import attrgetter

import numpy as np

from ember.audit.comparison import Comparison, PartError, TwoModels
from ember.display.captions import about_of, labels_of
from ember.display.labels import Axis
from ember.display.presenter import Presenter
from ember.display.tables import Table
from ember.display.views import About, Line, Texts, View
from ember.records.origin import origin_of

_PARTS_LISTED = 10


class ComparisonPresenter(Presenter[Comparison]):
    def about(self) -> About:
        if not isinstance(origin := origin_of(self.result), TwoModels):
            return about_of(None)
        reference, other = origin.model, origin.other

        def facts() -> dict[str, str]:
            return origin.facts() | {
                "Replay": "research.compare(model, other, prompt)",
                "Other model": f"{other.name}, precision {other.precision}",
                "Its SHA-256": other.sha256,
            }

        return About(f"{other.name} against {reference.name}, 1 prompt.", facts=facts)

    def views(self) -> list[View]:
        found = self.result
        tokens = Axis.of_prompt(labels_of(origin_of(found), found.tokens))
        note = (
            f"The mean KL divergence is {found.mean_kl:.3g}, and the likeliest token is the same "
            f"at {found.top1_agreement:.0%} of the positions."
        )
        legend, line = "KL divergence of the next token", Line("", tokens, np.array(found.kl))
        views: list[View] = [Texts("Two models compared", legend, [line], note)]
        if found.sites:
            views.append(self.largest_listed("The sites that differ most"))
        if found.parts:
            names = [field.name for field in fields(PartError)]
            parts = Table.of_rows(names, map(astuple, found.parts[:_PARTS_LISTED]))
            views.append(parts.titled("The parts that make the largest errors"))
        return views

    def table(self) -> Table:
        names = ["site", "relative_error", "cosine", "first_position_error"]
        return Table.of_rows(names, map(attrgetter(*names), self.result.sites))

    def top(self, k: int) -> Table:
        """A site that is not finite comes first, since it is the worst."""
        errors = np.array([each.larger_error for each in self.result.sites])
        return self.table().only(np.argsort(-errors, kind="stable")[:k])
