"""A plain function as an experiment."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from ember.errors import EmberError
from ember.experiments.protocol import Event, Experiment
from ember.formats.tensors import as_array
from ember.plan.plan import ModelInfo
from ember.plan.values import Floats

Function = Callable[[Event, Floats], Any]
Parameters = Mapping[str, object] | None


class FunctionHook(Experiment):
    """What `ember.hook` returns."""

    def __init__(
        self,
        sites: str | Iterable[str],
        function: Function,
        observation_only: bool,
        any_order: bool,
        parameters: Parameters,
    ) -> None:
        if not callable(function) or not isinstance(sites, Iterable):
            raise EmberError("write ember.hook(site, function), with a function of (event, values)")
        self._sites = [sites] if isinstance(sites, str) else list(sites)
        self._function, self._parameters = function, parameters
        self.name = getattr(function, "__name__", "hook").replace("<lambda>", "hook")
        self.observation_only, self.any_order = bool(observation_only), bool(any_order)

    def __repr__(self) -> str:
        return f"<ember.hook {self.name} at {', '.join(map(str, self._sites)):.100}>"

    def parameters(self) -> dict[str, object]:
        return dict(self._parameters or {})

    def sites(self, model: ModelInfo) -> list[str]:
        return self._sites

    def on_site(self, event: Event, values: Floats) -> None:
        result = self._function(event, values)
        if result is None or result is values:
            return
        if self.observation_only:
            raise EmberError(f"{self!r} only observes, so the value that it returned would be lost")
        new = as_array(f"what {self!r} returns", result)
        if new.shape != values.shape or new.dtype.kind not in "fiu":
            raise EmberError(
                f"{self!r} must return None or real numbers of the shape {values.shape} at "
                f"{event.site}, not {new.dtype} of the shape {new.shape}"
            )
        values[...] = new


@overload
def hook(
    sites: str | Iterable[str],
    function: Function,
    *,
    observation_only: bool = False,
    any_order: bool = False,
    parameters: Parameters = None,
) -> Experiment: ...
@overload
def hook(
    sites: str | Iterable[str],
    *,
    observation_only: bool = False,
    any_order: bool = False,
    parameters: Parameters = None,
) -> Callable[[Function], Experiment]: ...
def hook(
    sites: str | Iterable[str],
    function: Function | None = None,
    *,
    observation_only: bool = False,
    any_order: bool = False,
    parameters: Parameters = None,
) -> Experiment | Callable[[Function], Experiment]:
    """Make an experiment of a function.

    For example, `ember.hook("4:after_mlp", lambda event, values: values * 0.5)`.

    Args:
        sites: A site or a list of sites. Patterns such as "*:heads" work too.
        function: Called as `function(event, values)`, with an `Event` and float32 [rows, ...]. It
            returns new values of the same shape, or changes `values` in place and returns None.
        observation_only: If true, `values` is read-only, and the run keeps its bits.
        any_order: Set it if the function treats each row by its sequence and position alone,
            whatever the phase, and keeps nothing between calls. Sweeps and scores are then faster.
        parameters: Settings for manifests to record, as values that JSON can hold.

    Returns:
        The experiment, to pass as `experiment=`. Without `function`, a decorator that makes one.
    """

    def make(function: Function) -> Experiment:
        return FunctionHook(sites, function, observation_only, any_order, parameters)

    return make if function is None else make(function)
