"""The built-in intervention: silence one part of one layer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, one_of, whole_number
from ember.experiments.protocol import Event, Experiment
from ember.plan.plan import ModelInfo

_STAGES = {"attention": "after_attention", "mlp": "after_mlp", "layer": "after_layer"}


class ZeroLayerOutput(Experiment):
    """Zeroes what a layer's attention or MLP adds to the residual stream, or the layer's output.

    Args:
        layer: The layer, counted from 0. Or both arguments as on the command line: "4:attention".
        stage: "attention", "mlp", or "layer" for the whole residual stream after the layer.

    Attributes:
        interventions: How many passes it has changed in this process, since the last prompt began.
    """

    name = "zero-layer-output"
    observation_only = False
    any_order = True

    def __init__(self, layer: int | str, stage: str | None = None) -> None:
        if isinstance(layer, str) and stage is None:
            number, _, stage = (part.strip() for part in layer.lower().partition(":"))
            if not (number.isdecimal() and len(number) < 10 and stage):
                raise EmberError(
                    f"expected LAYER:attention|mlp|layer, such as 4:mlp, not {layer!r}"
                )
            layer = int(number)
        one_of("the stage to zero", stage, tuple(_STAGES))
        self.layer = whole_number("the layer to zero", layer, 0)
        self.stage = str(stage)
        self.interventions = 0

    def __repr__(self) -> str:
        return f"ZeroLayerOutput({self.layer}, {self.stage!r})"

    def parameters(self) -> dict[str, object]:
        return {"layer": self.layer, "stage": self.stage}

    def sites(self, model: ModelInfo) -> list[str]:
        if self.layer >= model.n_layers:
            raise EmberError(
                f"cannot zero layer {self.layer}: the model has layers 0 to {model.n_layers - 1}"
            )
        return [f"{self.layer}:{_STAGES[self.stage]}"]

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        self.interventions = 0

    def on_site(self, event: Event, values: NDArray[np.float32]) -> None:
        values[...] = 0
        self.interventions += 1
