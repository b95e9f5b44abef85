"""What published SAEs need that their own files do not say.

SAELens keeps these facts in its list of releases, pretrained_saes.yaml. A release is known here by
its repository's name, which is a part of the path in the hub's cache and in a clone.
"""

import re
from pathlib import Path

import numpy as np

from ember.readings import is_first_reading

_MLP_OUTPUTS = r"gpt2-small-mlp-out-saes/|sae_group_gpt2_blocks\.\d+\.hook_mlp_out_24576:v\d/"
_CENTER = {
    "GPT2-Small-SAEs-Reformatted/": True,
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8/": True,
    _MLP_OUTPUTS: True,
    "gpt2-small__res_s[a-z]+-ajt/": True,  # Its trainer, e2e_sae, has TransformerLens's defaults.
    "pythia-70m-deduped__(att|mlp|res)-sm_processed/": False,
}
_RESCALED = r"Mistral-7B-Residual-Stream-SAEs/|/mistral_7b_layer_(8|16|24)/[^/]+$"
_DISTILL = r"/(800M|400M|0)-Slimpajama-\w+-OpenR1-Math-220k/L([12]?[0-9]|3[01])R/"
#: The scaling factors of GPT-2's SAEs of MLP outputs, by layer.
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
#: By the SlimPajama tokens in training, and then by layer: the average norm of an input.
_DISTILL_NORMS = {
    "800M": "1.1955923 1.7262505 2.3879464 3.1591232 3.9128885 4.6468635 5.4225144 6.1861916 "
    "6.7176704 7.3370914 7.8169136 8.331804 9.127899 9.834274 10.533539 11.57464 "
    "12.695245 14.08742 15.473612 16.759727 18.286936 20.54657 22.387974 24.48016 "
    "26.593609 28.847618 31.39365 34.290512 37.836815 41.81943 47.83744 58.378044",
    "400M": "1.1856961 1.7405514 2.382433 3.1259887 3.8808026 4.603479 5.351535 6.1216574 "
    "6.6487637 7.3517222 7.9124694 8.59109 9.4097595 10.107852 11.222474 12.034506 "
    "13.343359 14.768478 16.249083 17.856918 18.75576 21.383093 23.231571 25.31451 "
    "27.504982 30.46069 33.05582 35.98607 38.472984 44.172867 55.315052 61.421642",
    "0": "1.1784464 1.7536778 2.373776 3.118589 3.8375435 4.549492 5.318115 6.097757 6.609519 "
    "7.373501 8.011633 8.842794 9.56016 10.580286 11.649935 12.875034 14.091057 15.566879 "
    "17.149437 18.569984 20.244091 22.377419 24.277763 26.351114 28.563805 31.4549 "
    "34.725887 38.660362 43.32901 47.89866 56.2022 69.084946",
}


def _is_in(release: str, path: Path) -> bool:
    return not is_first_reading() and bool(re.search(release, path.as_posix(), re.IGNORECASE))


def known_center(path: Path) -> bool | None:
    return next((center for release, center in _CENTER.items() if _is_in(release, path)), None)


def known_normalization(path: Path) -> str | None:
    return "constant_norm_rescale" if _is_in(_RESCALED, path) else None


def known_scaling_factor(path: Path) -> float | None:
    if _is_in(r"/gemma_2b_blocks\.12\.hook_resid_post_16384/", path):
        return 0.21381938399317255
    if found := re.search(_DISTILL, path.as_posix()):
        return 64 / float(np.float32(_DISTILL_NORMS[found[1]].split()[int(found[2])]))
    layer = re.search(r"blocks\.(\d+)\.hook_mlp_out", path.parent.name)
    return _MLP_OUTPUT_FACTORS.get(int(layer[1])) if layer and _is_in(_MLP_OUTPUTS, path) else None


def known_hooks(path: Path) -> dict[str, str]:
    """The hooks of Qwen3's published transcoders, since some of the sets have no config.yaml."""
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    is_known = _is_in(r"/(models--mwhanna--)?qwen3-[0-9.]+b-transcoders(-lowl0)?/", path)
    return hooks if is_known else {}


def known_k(path: Path) -> int | None:
    """The k of the one set for which circuit-tracer has it in its code."""
    return 128 if _is_in("crv-8b-instruct-transcoders/", path) else None
