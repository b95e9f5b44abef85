"""What the results about one prompt's tokens show."""

import numpy as np

from ember.display.presenter import Presenter
from ember.display.views import Axis, Bars, Cells, Maps, View
from ember.research.attention import Patterns
from ember.research.lens import Lens
from ember.research.token_scores import Saliency

_GUESSES = 5


class LensPresenter(Presenter[Lens]):
    def views(self) -> list[View]:
        lens, labels = self.result, self.result._tokenizer.labels
        guesses = [
            [[(labels([token])[0], probability) for token, probability in cell] for cell in row]
            for row in lens.top(_GUESSES)
        ]
        best = np.array([[cell[0][1] for cell in row] for row in guesses])
        rows = Axis("layer", ["embedding", *(str(site.layer) for site in lens.sites[1:])])
        columns = Axis("token", labels(lens.tokens[at] for at in lens.positions), lens.positions)
        title = "Logit lens: the likeliest next token"
        return [Maps(title, "probability", {"": best}, rows, columns, shares=True, guesses=guesses)]


class PatternsPresenter(Presenter[Patterns]):
    def views(self) -> list[View]:
        named: dict[str, Cells] = {
            f"{layer}.{head}": cells for (layer, head), cells in self.result.patterns.items()
        }
        queries, keys = (Axis.of_prompt(self.result.labels, name) for name in ("query", "key"))
        return [Maps("Attention", "weight", named, queries, keys, shares=True, causal=True)]


class SaliencyPresenter(Presenter[Saliency]):
    def views(self) -> list[View]:
        found = self.result
        title = found.method.replace("_x_", " times ").replace("_", " ").capitalize()
        return [Bars(title, found.metric, Axis.of_prompt(found.labels), found.scores)]
