"""circuit-tracer: a file for each layer, or two if it is cross-layer, beside one config.yaml."""

from dataclasses import replace
from pathlib import Path

from ember.formats.sae.coder import Coder, Matrix, Training, layer_in, slices_from
from ember.formats.sae.releases import known_hooks, known_k
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays

CONFIG = "config.yaml"
_STAGES = {
    "hook_resid_mid": "mid_layer",
    "hook_mlp_in": "mid_layer",
    "ln2.hook_normalized": "mlp_normalized",
    "mlp.hook_in": "mlp_input",
    "mlp.hook_out": "after_mlp",
    "hook_mlp_out": "after_mlp",
}
_JUMPS = ("jump_relu", "jumprelu")
_ACTIVATIONS = ("relu", "topk", *_JUMPS)
_THRESHOLD = "activation_function.threshold"


def training_of(settings: StoredSettings, layer: int) -> Training:
    """circuit-tracer leaves the model's weights as they are, and starts each text with a BOS."""
    hooks = [settings.get(str, f"feature_{end}_hook") for end in ("input", "output")]
    site, output_site = (f"{layer}:{_STAGES[x]}" if x in _STAGES else None for x in hooks)
    return Training(
        hook=hooks[0],
        output_hook=hooks[1],
        site=site,
        output_site=output_site,
        is_module_output=hooks[1] == "mlp.hook_out",
        prepend_bos=True,
    )


def decoder_beside(path: Path) -> Path:
    return path.with_name(path.name.replace("W_enc", "W_dec"))


def _with_thresholds(coder: Coder, arrays: StoredArrays, name: str) -> Coder:
    """There is no ReLU, so a feature whose threshold is below 0 can be negative."""
    thresholds = arrays.vector(name, coder.n_features)
    if (thresholds < 0).any():
        return replace(coder, activation="signed_jumprelu", thresholds=thresholds)
    return replace(coder, activation="jumprelu", thresholds=thresholds)


def require_activation(settings: StoredSettings, coder: Coder, path: Path) -> None:
    """A member is opened again from its own folder, so a list elsewhere cannot change it."""
    stated, own = settings.if_stated("activation", _ACTIVATIONS), coder.activation
    is_other = stated and stated.replace("_", "") != own.removeprefix("signed_")
    if is_other or (stated == "topk" and settings.get(int, "k") not in (None, coder.k)):
        raise settings.error(
            f"its activation or k is not that of {path}, which is {own}: state them in a {CONFIG} "
            "beside that file"
        )


def read_per_layer(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = StoredSettings.read_if_there(arrays.path.with_name(CONFIG))
    encoder = arrays.take("W_enc", None, None)
    n_features, width = encoder.shape
    coder = Coder(
        activation="relu",
        encoder=Matrix(encoder, transposed=False),
        encoder_bias=arrays.vector("b_enc", n_features),
        decoder=arrays.matrix("W_dec", n_features, width).T,
        decoder_bias=arrays.vector("b_dec", width),
        is_transcoder=True,
    )
    if "W_skip" in arrays:
        coder = replace(coder, skip=arrays.matrix("W_skip", width, width))
    stated, k = settings.if_stated("activation", _ACTIVATIONS), arrays.integer("k")
    if stated == "topk" or (stated is None and k is not None):
        k = k or known_k(arrays.path)
        if k is not None and settings.values.setdefault("k", k) != k:
            raise settings.error(f"k is {settings.values['k']}, but {arrays.path} has {k}")
        coder = replace(coder, activation="signed_topk", k=settings.k(n_features))
    elif k is not None:
        raise settings.error(f"the activation is {stated}, but {arrays.path} has the k of topk")
    elif stated in _JUMPS or (stated is None and _THRESHOLD in arrays):
        coder = _with_thresholds(coder, arrays, _THRESHOLD)
    elif stated is None and settings.get(int, "k") is not None:
        raise settings.error("it gives k, but not activation: topk. Name the activation")
    arrays.require_all_taken(f"circuit-tracer's {coder.activation} transcoder")
    if not settings.values and (hooks := known_hooks(arrays.path)):
        known = training_of(StoredSettings(arrays.path, hooks), layer_in(arrays.path.name))
        return coder, replace(known, is_listed=True)
    return coder, training_of(settings, layer_in(arrays.path.name))


def read_cross_layer(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = StoredSettings.read_if_there(arrays.path.with_name(CONFIG))
    layer, other = layer_in(arrays.path.name), decoder_beside(arrays.path)
    if not other.exists():
        raise arrays.error(f"the decoder of layer {layer}, {other.name}, is missing")
    arrays.add(other)
    encoder = arrays.take(f"W_enc_{layer}", None, None)
    n_features, width = encoder.shape
    own, *later = slices_from(arrays.take(f"W_dec_{layer}", n_features, None, width), 0)
    coder = Coder(
        activation="relu",
        encoder=Matrix(encoder, transposed=False),
        encoder_bias=arrays.vector(f"b_enc_{layer}", n_features),
        decoder=own,
        later_decoders=tuple(later),
        decoder_bias=arrays.vector(f"b_dec_{layer}", width),
        is_transcoder=True,
    )
    stated, name = settings.if_stated("activation", ("relu", *_JUMPS)), f"threshold_{layer}"
    if stated in _JUMPS or (stated is None and name in arrays):
        coder = _with_thresholds(coder, arrays, name)
    arrays.require_all_taken(f"circuit-tracer's cross-layer {coder.activation} transcoder")
    return coder, replace(training_of(settings, layer), set_layers=layer + 1 + len(later))
