"""Qwen-Scope: a top-k SAE in layerL.sae.pt for each layer, beside one config.json."""

import re

from ember.formats.sae.coder import Coder, Training, layer_in
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays


def read(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = StoredSettings.read_if_there(arrays.path.with_name("config.json"))
    settings.one_of("model_type", ["topk_sae"], "topk_sae")
    settings.one_of("hook_point", ["resid_post"], "resid_post")
    if settings.get(int, "k") is None:
        if not (named := re.findall(r"SAE-Res-[^/]+-L0_([0-9]{1,9})/", arrays.path.as_posix())):
            raise arrays.error(
                "it does not say its k. Put its repository's config.json beside it, or write one "
                'such as {"k": 50}, with the number after L0_ in the repository\'s name'
            )
        settings.values["k"] = int(named[-1])
    encoder = arrays.matrix("W_enc", None, None)
    n_features, width = encoder.n_outputs, encoder.n_inputs
    settings.require_size("d_model", width)
    settings.require_size("d_sae", n_features)
    coder = Coder(
        activation="topk",
        encoder=encoder,
        encoder_bias=arrays.vector("b_enc", n_features),
        decoder=arrays.matrix("W_dec", width, n_features),
        decoder_bias=arrays.vector("b_dec", width),
        k=settings.k(n_features),
    )
    arrays.require_all_taken("Qwen-Scope's top-k SAE")
    return coder, Training(site=f"{layer_in(arrays.path.name)}:after_layer")
