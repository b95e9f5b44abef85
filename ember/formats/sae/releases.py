"""What published SAEs need that their own files do not say.

SAELens keeps these facts in its list of releases, pretrained_saes.yaml. A release is known here by
its repository's name, which is a part of the path in the hub's cache and in a clone.
"""

import re
from pathlib import Path

from ember.readings import is_first_reading

_MLP_OUTPUTS = r"gpt2-small-mlp-out-saes/|sae_group_gpt2_blocks\.\d+\.hook_mlp_out_24576:v\d/"
_CENTER = {
    "GPT2-Small-SAEs-Reformatted/": True,
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8/": True,
    _MLP_OUTPUTS: True,
    "pythia-70m-deduped__(att|mlp|res)-sm_processed/": False,
}
_RESCALED = r"Mistral-7B-Residual-Stream-SAEs/|/mistral_7b_layer_(8|16|24)/[^/]+$"
#: By layer.
_MLP_OUTPUT_FACTORS = {
    0: 1.049317316132615,
    1: 2.3693984005104283,
    2: 1.6411934982190302,
    3: 1.8958522157897557,
    4: 1.81673478700627,
    5: 1.550234472245924,
    6: 1.3237742807210804,
    7: 1.1042905114723296,
    8: 0.9123762783479742,
    9: 0.6955335635232373,
    10: 0.3619728926727644,
    11: 0.2851548652550073,
}


def _is_in(release: str, path: Path) -> bool:
    return not is_first_reading() and bool(re.search(release, path.as_posix(), re.IGNORECASE))


def known_center(path: Path) -> bool | None:
    return next((center for release, center in _CENTER.items() if _is_in(release, path)), None)


def known_normalization(path: Path) -> str | None:
    return "constant_norm_rescale" if _is_in(_RESCALED, path) else None


def known_scaling_factor(path: Path) -> float | None:
    layer = re.search(r"blocks\.(\d+)\.hook_mlp_out", path.parent.name)
    return _MLP_OUTPUT_FACTORS.get(int(layer[1])) if layer and _is_in(_MLP_OUTPUTS, path) else None


def known_k(path: Path) -> int | None:
    """circuit-tracer has this one in its code."""
    return 128 if _is_in("crv-8b-instruct-transcoders/", path) else None
