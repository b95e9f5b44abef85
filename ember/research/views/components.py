"""What the results about heads, edges, features and directions show."""

import numpy as np

from ember.display.batches import BatchPresenter
from ember.display.captions import about_of
from ember.display.labels import Axis, counted
from ember.display.presenter import Presenter
from ember.display.tables import Table, column_of, largest
from ember.display.views import About, Bars, Cells, Histogram, Maps, View
from ember.research.attention import HeadScores
from ember.research.attribution import Attribution
from ember.research.circuits.circuit import Circuit
from ember.research.circuits.picture import network_of
from ember.research.origins import origin_of
from ember.research.steering import ControlVector, StrengthSweep
from ember.research.survey import FeatureSurvey

_HEADS_LISTED = 3  # of each kind
_FEATURES_LISTED, _EXAMPLES_LISTED = 10, 3


class AttributionPresenter(Presenter[Attribution]):
    def about(self) -> About:
        return about_of(origin_of(self.result), averaged=True)

    def views(self) -> list[View]:
        found = self.result
        cells = np.column_stack([found.heads.mean(axis=0), found.mlps.mean(axis=0)])
        layers = Axis.numbered("layer", range(len(cells)))
        columns = Axis("head", [*map(str, range(found.heads.shape[2])), "MLP"])
        rest = (found.embedding + found.other + found.edits).mean()
        note = f"The total is {found.total.mean():.3g}, of which {rest:.3g} is from no head or MLP."
        legend = "added to the logit difference"
        first = Maps("Direct attribution", legend, {"": cells}, layers, columns, note=note)
        return [first, self.largest_listed()]

    def _by_part(self) -> tuple[dict[str, list[object]], Cells]:
        """The columns that name each part, and their values, [prompts, parts]."""
        found = self.result
        parts: list[tuple[object, ...]] = [("embedding", None, None)]
        exists = ~np.isnan(found.heads[0])
        parts += [("head", layer, head) for layer, head in np.argwhere(exists).tolist()]
        parts += [("mlp", layer, None) for layer in range(len(exists))]
        parts += [("other", None, None), ("edits", None, None)]
        names = dict(
            zip(("part", "layer", "head"), map(list, zip(*parts, strict=True)), strict=True)
        )
        columns = [found.embedding, found.heads[:, exists], found.mlps, found.other, found.edits]
        return names, np.column_stack(columns)

    def table(self) -> Table:
        names, values = self._by_part()
        return Table.of_grid([{"prompt": range(len(values))}, names], value=values)

    def means(self) -> Table:
        names, values = self._by_part()
        return Table.of_grid([names], value=values.mean(axis=0))

    def top(self, k: int) -> Table:
        return self.means().largest("value", k)


class HeadScoresPresenter(Presenter[HeadScores]):
    def about(self) -> About:
        if (origin := origin_of(self.result)) is None:
            return about_of(None)
        prompts, length = counted(origin.settings["samples"], "prompt"), origin.settings["length"]
        return about_of(
            origin, f"{prompts} of {length} random tokens, repeated", with_prompts=False
        )

    def _kinds(self) -> dict[str, Cells]:
        found = self.result
        return {
            "induction": found.induction,
            "previous_token": found.previous_token,
            "duplicate_token": found.duplicate_token,
        }

    def views(self) -> list[View]:
        named = {kind.replace("_", " ").capitalize(): each for kind, each in self._kinds().items()}
        n_layers, n_heads = self.result.induction.shape
        axes = Axis.numbered("layer", range(n_layers)), Axis.numbered("head", range(n_heads))
        maps = Maps("Kinds of head", "mean attention", named, *axes, shares=True)
        return [maps, self.top(_HEADS_LISTED).titled("The clearest of each kind")]

    def _tables(self) -> dict[str, Table]:
        n_layers, n_heads = self.result.induction.shape
        axes = [{"layer": range(n_layers)}, {"head": range(n_heads)}]
        return {kind: Table.of_grid(axes, score=each) for kind, each in self._kinds().items()}

    def table(self) -> Table:
        return Table.stacked("kind", self._tables())

    def top(self, k: int) -> Table:
        tables = self._tables().items()
        return Table.stacked("kind", {kind: table.largest("score", k) for kind, table in tables})


class CircuitPresenter(Presenter[Circuit]):
    def about(self) -> About:
        return about_of(origin_of(self.result), averaged=True)

    def _task(self) -> tuple[str, float]:
        """The metric that the edges were scored by, and its clean mean less its corrupt one."""
        circuit, origin = self.result, origin_of(self.result)
        if origin and origin.arguments and "held_out_metric" in origin.arguments.metrics:
            # `on` has replaced both. The edges into the logits estimate what corruption changes.
            return origin.arguments.metrics["metric"]["name"], -float(circuit._scores[-1].sum())
        return circuit.metric, float(circuit.clean.mean() - circuit.corrupt.mean())

    def views(self) -> list[View]:
        circuit, (metric, gap) = self.result, self._task()
        title = f"{circuit.method.upper()} circuit for the {metric}"
        edges = self.largest_listed("The largest edges")
        if not circuit._kept.any():
            note = "This circuit has no path from the input to the logits to draw."
            return [Table({}, title, note), edges]
        return [network_of(circuit._graph, circuit._scores, circuit._kept, gap, title), edges]

    def top(self, k: int) -> Table:
        circuit, graph = self.result, self.result._graph
        order = largest(circuit._scores[graph.all_edges], k)
        receivers, senders = np.argwhere(graph.all_edges)[order].T
        return Table.of(
            edge=map(graph.name, receivers.tolist(), senders.tolist()),
            sender=column_of(graph.senders)[senders],
            receiver=column_of(each.name for each in graph.receivers)[receivers],
            score=circuit._scores[receivers, senders],
            in_circuit=circuit._kept[receivers, senders],
        )

    def table(self) -> Table:
        return self.top(self.result._graph.n_edges)


class SurveyPresenter(Presenter[FeatureSurvey]):
    def about(self) -> About:
        found = self.result
        data = f"{counted(found.n_tokens, 'token')} of {counted(found.n_samples, 'prompt')}"
        return about_of(origin_of(found), data, with_prompts=False)

    def _examples(self) -> Table:
        found, kept = self.result, self.result._top.features
        rows = [
            [kept[at], each.activation, each.token, f"{each.before}[[{each.token}]]{each.after}"]
            for at in largest(found.largest[kept], _FEATURES_LISTED).tolist()
            for each in found.examples(kept[at])[:_EXAMPLES_LISTED]
        ]
        table = Table.of_rows(["feature", "activation", "token", "example"], rows)
        return table.titled("Examples of the strongest features")

    def views(self) -> list[View]:
        found = self.result
        figures = f"L0 {found.l0:.1f}, explained variance {found.explained_variance:.3f}"
        alive = found.frequency[found.frequency > 0]
        legend = f"features ({len(found.frequency) - len(alive)} never active)"
        axis = "share of the tokens on which a feature is active"
        doubts = " ".join(f"Warning: {doubt}." for doubt in found.doubts)
        return [
            Histogram(f"{found.site}: {figures}", legend, axis, alive, doubts),
            self._examples(),
        ]

    def table(self) -> Table:
        found = self.result
        features = range(len(found.frequency))
        return Table.of(feature=features, frequency=found.frequency, largest=found.largest)

    def top(self, k: int) -> Table:
        return self.table().largest("largest", k)


class VectorPresenter(Presenter[ControlVector]):
    def about(self) -> About:
        return about_of(origin_of(self.result), averaged=True)

    def _directions(self) -> Cells:
        return np.array(list(self.result.directions.values()))

    def views(self) -> list[View]:
        norms = np.linalg.norm(self._directions().astype(np.float64), axis=1)
        layers = Axis.numbered("layer", self.result.directions)
        return [Bars("Control vector", "norm of the direction", layers, norms)]

    def table(self) -> Table:
        values = self._directions()
        layers, dimensions = list(self.result.directions), range(values.shape[1])
        return Table.of_grid([{"layer": layers}, {"dimension": dimensions}], value=values)

    def top(self, k: int) -> Table:
        return self.table().largest("value", k)


def strengths_presenter(sweep: StrengthSweep) -> BatchPresenter:
    return BatchPresenter(sweep, "strength", "Steering", about_of(origin_of(sweep)))
