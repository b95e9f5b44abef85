"""EleutherAI's sparsify: cfg.json beside sae.safetensors, in a folder named after a module."""

import re
from typing import cast

import numpy as np

from ember.formats.sae.coder import Activation, Coder, Matrix, Training
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays, widened
from ember.formats.tensors import Tensor
from ember.readings import is_first_reading

#: The settings of a whole training run, which lie beside its coders' folders.
RUN_SETTINGS = "config.json"
_ATTENTION = "attention_input", "after_attention"
#: The stages of a module's input and of its output.
_MODULES = {
    "": ("before_layer", "after_layer"),
    ".mlp": ("mlp_input", "after_mlp"),
    ".attn": _ATTENTION,
    ".attention": _ATTENTION,
    ".self_attn": _ATTENTION,
}


def read(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = StoredSettings.read(arrays.path.with_name("cfg.json"))
    activation = settings.one_of("activation", ["topk", "groupmax"], "topk")
    if settings.get(bool, "signed"):
        raise settings.error("signed features are unknown to ember")
    encoder = arrays.take("encoder.weight", None, None)
    n_features, width = encoder.shape
    settings.require_size("d_in", width)
    settings.require_size("num_latents", n_features)
    k, decoder = settings.k(n_features), arrays.take("W_dec", n_features, width)
    is_transcoder, subtracts_bias = _kind(arrays, settings, decoder)
    if activation == "groupmax" and n_features % k:
        raise settings.error(f"{n_features} features do not make {k} equal groups")
    has_skip = settings.get(bool, "skip_connection")
    coder = Coder(
        activation=cast(Activation, activation),
        encoder=Matrix(encoder, transposed=False),
        encoder_bias=arrays.vector("encoder.bias", n_features),
        decoder=Matrix(decoder, transposed=True),
        decoder_bias=arrays.vector("b_dec", width),
        is_transcoder=is_transcoder,
        subtracts_bias=subtracts_bias,
        k=k,
        skip=arrays.matrix("W_skip", width, width) if has_skip else None,
    )
    arrays.require_all_taken("a sparsify coder")
    return coder, _training(arrays.path.parent.name, is_transcoder)


def _kind(arrays: StoredArrays, settings: StoredSettings, decoder: Tensor) -> tuple[bool, bool]:
    """Whether the coder is a transcoder, and whether it subtracts the decoder's bias first.

    Until February 2025 every coder subtracted it, and only the run's settings had `transcode`. The
    same day's changes gave cfg.json the key `activation`.
    """
    stated = settings.get(bool, "transcode")
    if is_first_reading():
        return bool(stated), not stated
    if stated is not None:
        is_old = "multi_topk" in settings.values and "activation" not in settings.values
        return stated, is_old or not stated
    path = arrays.path.parent.with_name(RUN_SETTINGS)
    if path.is_file() and "sae" in (run := StoredSettings.read(path)).values:
        return bool(run.get(bool, "transcode")), True
    # Only an autoencoder's decoder was kept at the norm 1, and only under `normalize_decoder`.
    norm = np.median(np.linalg.norm(widened(decoder, slice(256)), axis=1))
    is_loose = "normalize_decoder" in settings.values and abs(norm - 1) > 0.05
    if is_loose or settings.get(bool, "skip_connection"):
        raise settings.error(
            "it may be a transcoder, but is too old to say. Put the training run's "
            f'{RUN_SETTINGS} beside its folder, or add "transcode": true or false'
        )
    return False, True


def _training(module: str, is_transcoder: bool) -> Training:
    found = re.fullmatch(r"(?:\w+\.)*?(?:layers|h)\.(\d+)(\.\w+)?", module)
    if not found or (part := found[2] or "") not in _MODULES:
        return Training(module)
    reads, writes = (f"{found[1]}:{stage}" for stage in _MODULES[part])
    if is_transcoder:
        return Training(module, reads, writes, is_module_output=True)
    return Training(module, writes, is_module_output=True)
