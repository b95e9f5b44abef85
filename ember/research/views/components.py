"""What the results about heads, edges, features and directions show."""

import numpy as np

from ember.display.presenter import Presenter
from ember.display.views import Axis, Bars, Cells, Histogram, Maps, View
from ember.research.attention import HeadScores
from ember.research.attribution import Attribution
from ember.research.circuits.circuit import Circuit
from ember.research.circuits.picture import network_of
from ember.research.steering import ControlVector
from ember.research.survey import FeatureSurvey


class AttributionPresenter(Presenter[Attribution]):
    def views(self) -> list[View]:
        found = self.result
        cells = np.column_stack([found.heads.mean(axis=0), found.mlps.mean(axis=0)])
        layers = Axis.numbered("layer", range(len(cells)))
        columns = Axis("head", [*map(str, range(found.heads.shape[2])), "MLP"])
        legend = "added to the logit difference"
        return [Maps("Direct attribution", legend, {"": cells}, layers, columns)]


class HeadScoresPresenter(Presenter[HeadScores]):
    def views(self) -> list[View]:
        named: dict[str, Cells] = {
            "Induction": self.result.induction,
            "Previous token": self.result.previous_token,
            "Duplicate token": self.result.duplicate_token,
        }
        n_layers, n_heads = self.result.induction.shape
        axes = Axis.numbered("layer", range(n_layers)), Axis.numbered("head", range(n_heads))
        return [Maps("Kinds of head", "mean attention", named, *axes, shares=True)]


class CircuitPresenter(Presenter[Circuit]):
    def views(self) -> list[View]:
        circuit = self.result
        title = f"{circuit.method.upper()} circuit for the {circuit.metric}"
        gap = float(circuit.clean.mean() - circuit.corrupt.mean())
        return [network_of(circuit._graph, circuit._scores, circuit._kept, gap, title)]


class SurveyPresenter(Presenter[FeatureSurvey]):
    def views(self) -> list[View]:
        found = self.result
        title = (
            f"{found.site}: L0 {found.l0:.1f}, explained variance {found.explained_variance:.3f}"
        )
        alive = found.frequency[found.frequency > 0]
        counted = f"features ({len(found.frequency) - len(alive)} never active)"
        return [
            Histogram(title, counted, "share of the tokens on which a feature is active", alive)
        ]


class VectorPresenter(Presenter[ControlVector]):
    def views(self) -> list[View]:
        directions = self.result.directions
        norms = np.linalg.norm(np.array(list(directions.values()), np.float64), axis=1)
        return [Bars("Control vector", "norm", Axis.numbered("layer", directions), norms)]
