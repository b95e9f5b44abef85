"""SAELens: cfg.json beside sae_weights.safetensors, from before version 6 or after."""

import re
from dataclasses import replace
from typing import cast

import numpy as np

from ember.formats.sae.coder import Activation, Coder, Matrix, Normalization, Training, exp
from ember.formats.sae.releases import known_normalization
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays

_ACTIVATIONS: dict[str, Activation] = {
    "standard": "relu",
    "jumprelu": "jumprelu",
    "gated": "gated",
    "topk": "topk",
    "abstopk": "abstopk",
    "transcoder": "relu",
    "topk_transcoder": "topk",  # Only ember writes this.
    "skip_transcoder": "relu",
    "jumprelu_transcoder": "jumprelu",
    "jumprelu_skip_transcoder": "jumprelu",
}
_STAGES = {
    "hook_resid_pre": "before_layer",
    "ln1.hook_normalized": "attention_normalized",
    "attn.hook_z": "heads",
    "hook_attn_out": "after_attention",
    "hook_resid_mid": "mid_layer",
    "hook_mlp_in": "mid_layer",
    "ln2.hook_normalized": "mlp_normalized",
    "mlp.hook_in": "mlp_input",
    "mlp.hook_pre": "pre_activation",
    "mlp.hook_post": "neurons",
    "hook_mlp_out": "after_mlp",
    "hook_resid_post": "after_layer",
}
_SCALED = "expected_average_only_in"


def read(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = StoredSettings.read(arrays.path.with_name("cfg.json"))
    settings.values |= settings.section("metadata").values  # Older files have these at the top.
    architecture = _architecture(settings)
    normalization = known_normalization(arrays.path) or _normalization(settings)
    coder = _coder(arrays, settings, architecture)
    if normalization != "none" and coder.is_transcoder:
        raise settings.error(f"a transcoder with normalize_activations {normalization} is refused")
    if normalization != _SCALED:
        coder = replace(coder, normalization=cast(Normalization, normalization))
    if "scaling_factor" in arrays:
        factors = arrays.vector("scaling_factor", coder.n_features)
        if not np.allclose(factors, 1):
            raise arrays.error("its scaling_factor is not 1: multiply W_dec's rows by it first")
    arrays.require_all_taken(f"the architecture {architecture}")
    return coder, replace(_training(settings), needs_scaling=normalization == _SCALED)


def _architecture(settings: StoredSettings) -> str:
    architecture = settings.one_of("architecture", _ACTIVATIONS, "standard")
    function = settings.get(str, "activation_fn_str", "activation_fn") or "relu"
    if function == "topk" and architecture in ("standard", "topk"):
        settings.values |= settings.section("activation_fn_kwargs").values
        return "topk"
    if function != "relu":
        raise settings.error(f"the activation function {function!r} is unknown for {architecture}")
    return architecture


def _normalization(settings: StoredSettings) -> str:
    stated = settings.values.get("normalize_activations") or "none"
    name = _SCALED if stated is True else stated
    if name not in ("none", "layer_norm", "constant_norm_rescale", _SCALED):
        raise settings.error(
            f"normalize_activations is {name!r}, which ember lacks: fold it into the weights"
        )
    return str(name)


def _coder(arrays: StoredArrays, settings: StoredSettings, architecture: str) -> Coder:
    activation, is_transcoder = _ACTIVATIONS[architecture], "transcoder" in architecture
    encoder = arrays.take("W_enc", None, None)
    width, n_features = encoder.shape
    settings.require_size("d_in", width)
    settings.require_size("d_sae", n_features)
    decoder = arrays.take("W_dec", n_features, None if is_transcoder else width)
    coder = Coder(
        activation=activation,
        encoder=Matrix(encoder, transposed=True),
        encoder_bias=arrays.vector("b_mag" if activation == "gated" else "b_enc", n_features),
        decoder=Matrix(decoder, transposed=True),
        decoder_bias=arrays.vector("b_dec", decoder.shape[1]),
        is_transcoder=is_transcoder,
        subtracts_bias=(
            not is_transcoder and settings.get(bool, "apply_b_dec_to_input") is not False
        ),
    )
    if "skip" in architecture:
        coder = replace(coder, skip=arrays.matrix("W_skip", decoder.shape[1], width))
    if activation == "jumprelu":
        return replace(coder, thresholds=arrays.vector("threshold", n_features))
    if activation == "gated":
        gains = exp(arrays.vector("r_mag", n_features))
        return replace(coder, thresholds=-arrays.vector("b_gate", n_features), gains=gains)
    if activation in ("topk", "abstopk"):
        by_norm = bool(settings.get(bool, "rescale_acts_by_decoder_norm"))
        return replace(coder, k=settings.k(n_features), by_decoder_norm=by_norm)
    return coder


def site_of(hook: str | None) -> str | None:
    """The site that TransformerLens calls by this hook's name, if ember has it."""
    found = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook or "")
    return f"{found[1]}:{_STAGES[found[2]]}" if found and found[2] in _STAGES else None


def _own_site(settings: StoredSettings, key: str) -> str | None:
    """`SAE.from_arrays` names its sites as ember does, since some have no hook's name."""
    if (site := settings.get(str, key)) and not re.fullmatch(r"[0-9]{1,9}:\w+", site):
        raise settings.error(f"{key} must be a site such as '8:after_layer', not {site!r:.100}")
    return site


def _was_unprocessed(settings: StoredSettings) -> bool:
    """Whether a trainer that lists no change of the model's weights is known to have made none.

    Until late in version 3, SAELens trained on a model that TransformerLens had changed by default.
    """
    version = re.match(r"\d+", str(settings.values.get("sae_lens_training_version")))
    lists_none = settings.values.get("model_from_pretrained_kwargs") == {}
    is_from_transformers = settings.values.get("model_class_name") == "AutoModelForCausalLM"
    return is_from_transformers or bool(lists_none and version and int(version[0]) >= 4)


def _training(settings: StoredSettings) -> Training:
    if settings.get(int, "hook_head_index", "hook_point_head_index") is not None:
        raise settings.error("it was trained on a single head, and ember splices whole sites")
    hook = settings.get(str, "hook_name", "hook_point")
    site = site_of(hook) or _own_site(settings, "ember_site")
    # SAELens calls the input of Gemma Scope 2's transcoders hook_mlp_in, though it is normed.
    if site and "pre_feedforward_layernorm.output" in (settings.get(str, "hf_hook_name") or ""):
        site = f"{site.partition(':')[0]}:mlp_input"
    output_site = site_of(settings.get(str, "hook_name_out"))
    changes = settings.section("model_from_pretrained_kwargs")
    center, folded, fold_ln = (
        changes.get(bool, name)
        for name in ("center_writing_weights", "fold_value_biases", "fold_ln")
    )
    if changes.values:  # SAELens turns off whatever is not listed.
        center, folded, fold_ln = bool(center), bool(folded), bool(fold_ln)
    elif _was_unprocessed(settings):
        center = folded = False
    if site and fold_ln and str(hook).endswith("mlp.hook_in"):  # The norm's gain was in the MLP.
        site = f"{site.partition(':')[0]}:mlp_normalized"
    return Training(
        hook=hook,
        site=site,
        output_site=output_site or _own_site(settings, "ember_output_site"),
        center=center,
        fold_value_biases=folded,
        fold_ln=fold_ln,
        prepend_bos=settings.get(bool, "prepend_bos") is not False,
        context_size=settings.get(int, "context_size"),
    )
