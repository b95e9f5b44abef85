"""The presenter of each kind of research result."""

from collections.abc import Callable
from typing import Any

from ember.display.presenter import Presenter
from ember.research.attention import HeadScores, Patterns
from ember.research.attribution import Attribution
from ember.research.circuits.circuit import Circuit
from ember.research.findings.comparison import ResultComparison
from ember.research.grids import AblationSweep, PatchSweep
from ember.research.lens import Lens
from ember.research.path_patching import PathPatch
from ember.research.steering import ControlVector, StrengthSweep
from ember.research.survey import FeatureSurvey
from ember.research.sweeps import Sweep
from ember.research.token_scores import Saliency
from ember.research.views import comparisons, components, sweeps, tokens
from ember.research.views.own_values import TokenValues

_PRESENTERS: dict[type, Callable[[Any], Presenter[Any]]] = {
    Sweep: sweeps.SweepPresenter,
    PatchSweep: sweeps.PatchPresenter,
    AblationSweep: sweeps.AblationPresenter,
    PathPatch: sweeps.PathPresenter,
    Attribution: components.AttributionPresenter,
    HeadScores: components.HeadScoresPresenter,
    Circuit: components.CircuitPresenter,
    FeatureSurvey: components.SurveyPresenter,
    ControlVector: components.VectorPresenter,
    StrengthSweep: components.strengths_presenter,
    TokenValues: tokens.OwnValuesPresenter,
    ResultComparison: comparisons.ComparisonPresenter,
    Lens: tokens.LensPresenter,
    Patterns: tokens.PatternsPresenter,
    Saliency: tokens.SaliencyPresenter,
}


def presenter_of(result: object) -> Presenter[Any]:
    kind = next(kind for kind in _PRESENTERS if isinstance(result, kind))
    return _PRESENTERS[kind](result)
