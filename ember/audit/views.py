"""What a comparison of two models shows."""

import numpy as np

from ember.audit.comparison import Comparison
from ember.display.presenter import Presenter
from ember.display.views import Axis, Bars, View


class ComparisonPresenter(Presenter[Comparison]):
    def views(self) -> list[View]:
        axis = Axis.of_prompt([f"#{token}" for token in self.result.tokens])
        return [Bars("Two models compared", "KL divergence", axis, np.array(self.result.kl))]
