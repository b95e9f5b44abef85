"""The small tensors that come with NVFP4 matrices."""

from dataclasses import replace

import numpy as np

from ember.errors import EmberError
from ember.formats.tensors import Tensor

# These tensors calibrate 4-bit activations and an 8-bit cache, which ember does not use.
_FOR_ACTIVATIONS = ".input_scale", ".k_scale", ".v_scale"


def with_factors(tensors: dict[str, Tensor], path: object) -> dict[str, Tensor]:
    """Each NVFP4 tensor's `.scale` becomes a part of it, so that no reader can leave it out."""
    kept = {name: each for name, each in tensors.items() if not name.endswith(_FOR_ACTIVATIONS)}
    for name, tensor in tensors.items():
        scale_name = name.removesuffix(".weight") + ".scale"
        if tensor.type.name != "NVFP4" or scale_name not in kept:
            continue
        factors, count = np.array(kept.pop(scale_name).vector()), np.prod(tensor.shape[:-2])
        if len(factors) != count or not np.isfinite(factors).all():
            raise EmberError(
                f"{path}: tensor {scale_name!r} must hold one finite number for each of the "
                f"{count:.0f} matrices of {name!r}"
            )
        kept[name] = replace(tensor, scaled_by=(factors, len(tensor.data) // len(factors)))
    return kept
