"""The presenter of each kind of research result."""

from typing import Any

from ember.display.presenter import Presenter
from ember.research.attention import HeadScores, Patterns
from ember.research.attribution import Attribution
from ember.research.circuits.circuit import Circuit
from ember.research.grids import AblationSweep, PatchSweep
from ember.research.lens import Lens
from ember.research.path_patching import PathPatch
from ember.research.steering import ControlVector
from ember.research.survey import FeatureSurvey
from ember.research.sweeps import Sweep
from ember.research.token_scores import Saliency
from ember.research.views import components, sweeps, tokens

_PRESENTERS: dict[type, type[Presenter[Any]]] = {
    Sweep: sweeps.SweepPresenter,
    PatchSweep: sweeps.PatchPresenter,
    AblationSweep: sweeps.AblationPresenter,
    PathPatch: sweeps.PathPresenter,
    Attribution: components.AttributionPresenter,
    HeadScores: components.HeadScoresPresenter,
    Circuit: components.CircuitPresenter,
    FeatureSurvey: components.SurveyPresenter,
    ControlVector: components.VectorPresenter,
    Lens: tokens.LensPresenter,
    Patterns: tokens.PatternsPresenter,
    Saliency: tokens.SaliencyPresenter,
}


def presenter_of(result: object) -> Presenter[Any]:
    kind = next(kind for kind in _PRESENTERS if isinstance(result, kind))
    return _PRESENTERS[kind](result)
