"""Llama Scope, as OpenMOSS's lm-saes saved it: with hyperparams.json, or later with config.json.

Features are on the scale of the stored weights, as in SAELens. lm-saes rescales its own on loading.
"""

import math
from dataclasses import replace

import numpy as np

from ember.formats.recorded_paths import folder_of
from ember.formats.sae.coder import Coder, Training, exp
from ember.formats.sae.saelens import site_of
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays

_NORMS = "dataset_average_activation_norm"
_BY_NORM = "sparsity_include_decoder_norm"


def read_first(arrays: StoredArrays) -> tuple[Coder, Training]:
    """One threshold serves all features. It is for the model's own scale."""
    settings = StoredSettings.read(folder_of(arrays.path) / "hyperparams.json")
    coder, norms = _coder(arrays, settings), settings.section(_NORMS)
    given = norms.number("in"), norms.number("out" if coder.is_transcoder else "in")
    scales = _scales(settings, coder, *given)
    coder = replace(coder, scales=scales)
    if coder.activation == "jumprelu":
        if (threshold := settings.number("jump_relu_threshold")) is None:
            raise settings.error("it lacks jump_relu_threshold")
        by_norm = settings.get(bool, _BY_NORM) is not False
        # The decoder gains the ratio of the scales before its norms are taken.
        thresholds = np.full(coder.n_features, threshold * scales[by_norm], np.float32)
        coder = replace(coder, thresholds=thresholds, tests_by_decoder_norm=by_norm)
    return _whole(arrays, settings, coder)


def read_second(arrays: StoredArrays) -> tuple[Coder, Training]:
    """The thresholds and the average norms are tensors. A file may lack the norms."""
    settings = StoredSettings.read(arrays.path.with_name("config.json"))
    coder, names = _coder(arrays, settings), [f"{_NORMS}.{hook}" for hook in _hooks(settings)]
    norms = {x: float(arrays.vector(x)[0]) for x in dict.fromkeys(names) if x in arrays}
    if coder.activation == "jumprelu":
        thresholds = exp(arrays.vector("log_jumprelu_threshold", coder.n_features))
        by_norm = bool(settings.get(bool, _BY_NORM))
        coder = replace(coder, thresholds=thresholds, tests_by_decoder_norm=by_norm)
    if not (norms or coder.is_transcoder) and _is_scaled(settings):
        coder, training = _whole(arrays, settings, coder)
        return coder, replace(training, needs_scaling=True)
    coder = replace(coder, scales=_scales(settings, coder, *map(norms.get, names)))
    return _whole(arrays, settings, coder)


def _hooks(settings: StoredSettings) -> tuple[str, str]:
    if (hook := settings.get(str, "hook_point_in")) is None:
        raise settings.error(
            "it lacks Llama Scope's hook_point_in, and SAELens's cfg.json is absent"
        )
    return hook, settings.get(str, "hook_point_out") or hook


def _coder(arrays: StoredArrays, settings: StoredSettings) -> Coder:
    hook, output_hook = _hooks(settings)
    settings.one_of("sae_type", ["sae"], "sae")
    activation = settings.one_of("act_fn", ["jumprelu", "relu"], "jumprelu")
    if settings.get(bool, "use_glu_encoder"):
        raise settings.error("use_glu_encoder is unknown to ember")
    encoder = arrays.matrix("encoder.weight", None, None)
    n_features, width = encoder.n_outputs, encoder.n_inputs
    settings.require_size("d_model", width)
    settings.require_size("d_sae", n_features)
    has_bias = settings.get(bool, "use_decoder_bias") is not False
    return Coder(
        activation="relu" if activation == "relu" else "jumprelu",
        encoder=encoder,
        encoder_bias=arrays.vector("encoder.bias", n_features),
        decoder=arrays.matrix("decoder.weight", width, n_features),
        decoder_bias=arrays.vector("decoder.bias", width) if has_bias else np.zeros(width, "f4"),
        is_transcoder=output_hook != hook,
        subtracts_bias=bool(settings.get(bool, "apply_decoder_bias_to_pre_encoder")),
    )


def _is_scaled(settings: StoredSettings) -> bool:
    known = "dataset-wise", "inference", "none"
    return settings.one_of("norm_activation", known, known[0]) == known[0]


def _scales(settings: StoredSettings, coder: Coder, *norms: float | None) -> tuple[float, float]:
    """In training, inputs and targets were scaled to the average norm √width."""
    if not _is_scaled(settings):
        return 1.0, 1.0
    if not all(norm and 1e-20 < norm < 1e20 for norm in norms):
        raise settings.error(f"its inputs were scaled, but {_NORMS} is missing or is not positive")
    first, second = (math.sqrt(coder.input_width) / (norm or 1) for norm in norms)
    return first, second


def _whole(arrays: StoredArrays, settings: StoredSettings, coder: Coder) -> tuple[Coder, Training]:
    arrays.require_all_taken(f"Llama Scope's {coder.activation} SAE")
    hook, output_hook = _hooks(settings)
    return coder, Training(
        hook=hook,
        site=site_of(hook),
        output_hook=output_hook if coder.is_transcoder else None,
        output_site=site_of(output_hook) if coder.is_transcoder else None,
        prepend_bos=True,
        context_size=1024,
    )
