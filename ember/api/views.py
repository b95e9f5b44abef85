"""What a model's results show."""

from typing import Any

from ember.api.results import Capturing, Score
from ember.display.presenter import Presenter
from ember.display.views import Axis, Bars, Table, View


class _ScorePresenter(Presenter[Score]):
    def views(self) -> list[View]:
        score = self.result
        positions = range(score.start, len(score.tokens))
        axis = Axis("token", [f"#{score.tokens[at]}" for at in positions], positions)
        return [Bars("Score", "log-probability", axis, score.logprobs)]


class _CapturesPresenter(Presenter[Capturing]):
    def views(self) -> list[View]:
        rows = [[site, str(values.shape)] for site, values in self.result.captures.items()]
        return [Table(type(self.result).__name__, ["site", "shape"], rows)]


def presenter_of(result: Any) -> Presenter[Any]:
    return _ScorePresenter(result) if isinstance(result, Score) else _CapturesPresenter(result)
