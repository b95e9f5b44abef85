"""dictionary_learning, which trained SAEBench's SAEs: a state dict in ae.pt, and config.json.

Its trainer folds any `norm_factor` into the weights before it saves them.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ember.formats.recorded_paths import folder_of
from ember.formats.sae.coder import Activation, Coder, Training, exp
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays


class _Class(NamedTuple):
    activation: Activation
    encoder_bias: str
    decoder_bias: str
    subtracts_bias: bool = True


_CLASSES = {
    "AutoEncoder": _Class("relu", "encoder.bias", "bias"),
    "AutoEncoderNew": _Class("relu", "encoder.bias", "decoder.bias", subtracts_bias=False),
    "AutoEncoderTopK": _Class("topk", "encoder.bias", "b_dec"),
    "BatchTopKSAE": _Class("jumprelu", "encoder.bias", "b_dec"),
    "MatryoshkaBatchTopKSAE": _Class("jumprelu", "b_enc", "b_dec"),
    "GatedAutoEncoder": _Class("gated", "mag_bias", "decoder_bias"),
    "JumpReluAutoEncoder": _Class("jumprelu", "b_enc", "b_dec", subtracts_bias=False),
}
_STREAM = r"resid_post_layer_([0-9]{1,9})"


def read(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = StoredSettings.read(folder_of(arrays.path) / "config.json")
    trainer, buffer = settings.section("trainer"), settings.section("buffer")
    name = trainer.one_of("dict_class", _CLASSES)
    coder = _coder(arrays, _CLASSES[name])
    n_features = coder.n_features
    trainer.require_size("activation_dim", coder.input_width)
    trainer.require_size("dict_size", n_features)
    stored_k = arrays.integer("k")
    if (k := trainer.get(int, "k") or stored_k) != (stored_k or k):
        raise trainer.error(f"k is {k}, but {arrays.path} has {stored_k}")
    if coder.activation == "topk":
        trainer.values["k"] = k
        coder = replace(coder, k=trainer.k(n_features))
        if "threshold" in arrays:  # The library uses it only on request.
            arrays.take("threshold")
    elif coder.activation == "gated":
        gains = exp(arrays.vector("r_mag", n_features))
        coder = replace(coder, thresholds=-arrays.vector("gate_bias", n_features), gains=gains)
    elif name == "JumpReluAutoEncoder":
        coder = replace(coder, thresholds=arrays.vector("threshold", n_features))
    elif coder.activation == "jumprelu":  # After training, one threshold stands for a batch's top.
        coder = replace(coder, thresholds=np.repeat(arrays.vector("threshold"), n_features))
        arrays.integer("group_sizes")  # The groups matter only in training.
    arrays.require_all_taken(f"dictionary_learning's {name}")
    return coder, replace(_training(arrays.path, trainer, buffer), l0=k)


def _coder(arrays: StoredArrays, kind: _Class) -> Coder:
    is_linear = kind.encoder_bias != "b_enc"
    encoder = arrays.matrix("encoder.weight" if is_linear else "W_enc", None, None)
    encoder = encoder if is_linear else encoder.T
    n_features, width = encoder.n_outputs, encoder.n_inputs
    if is_linear:
        decoder = arrays.matrix("decoder.weight", width, n_features)
    else:
        decoder = arrays.matrix("W_dec", n_features, width).T
    return Coder(
        activation=kind.activation,
        encoder=encoder,
        encoder_bias=arrays.vector(kind.encoder_bias, n_features),
        decoder=decoder,
        decoder_bias=arrays.vector(kind.decoder_bias, width),
        subtracts_bias=kind.subtracts_bias,
    )


def _training(weights: Path, trainer: StoredSettings, buffer: StoredSettings) -> Training:
    """The module's name is free text, so only SAEBench's is taken to mean a site.

    Early trainers did not save it. Their runs have it as the name of a folder.
    """
    side = buffer.one_of("io", ["in", "out"], "out")
    stated, run = trainer.get(str, "submodule_name"), folder_of(weights).parent.name
    found = re.fullmatch(_STREAM, stated or run.removesuffix("_checkpoints"))
    is_certain = found and side == "out" and trainer.get(int, "layer") in (None, int(found[1]))
    return Training(
        hook=stated and f"{side}put of {stated}",
        site=f"{int(found[1])}:after_layer" if found and is_certain else None,
        context_size=buffer.get(int, "ctx_len"),
        is_listed=not stated,
    )
