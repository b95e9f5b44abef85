"""Gemma Scope: params.npz, described by its path. Gemma Scope 2: safetensors and config.json."""

import re
from dataclasses import replace

from ember.formats.sae.coder import Coder, Matrix, Training
from ember.formats.sae.settings import Settings
from ember.formats.sae.stored import StoredArrays

_AS_PUBLISHED = Training(prepend_bos=True, context_size=1024)
#: By the word that ends the name of a repository of the first release.
_KINDS = {"res": "after_layer", "mlp": "after_mlp", "att": "heads", "transcoders": "mlp_normalized"}
_HOOKS = {
    "output": "after_layer",
    "self_attn.o_proj.input": "heads",
    "pre_feedforward_layernorm.output": "mlp_input",
    "post_feedforward_layernorm.output": "after_mlp",
}


def _coder(arrays: StoredArrays, is_transcoder: bool) -> Coder:
    letter = "W" if "W_enc" in arrays else "w"
    encoder = arrays.take(f"{letter}_enc", None, None)
    width, n_features = encoder.shape
    decoder = arrays.take(f"{letter}_dec", n_features, None if is_transcoder else width)
    skip = None
    if is_transcoder and "affine_skip_connection" in arrays:
        stored = arrays.take("affine_skip_connection", width, decoder.shape[1])
        skip = Matrix(stored, transposed=True)
    coder = Coder(
        activation="jumprelu",
        encoder=Matrix(encoder, transposed=True),
        encoder_bias=arrays.vector("b_enc", n_features),
        decoder=decoder,
        decoder_bias=arrays.vector("b_dec", decoder.shape[1]),
        is_transcoder=is_transcoder,
        thresholds=arrays.vector("threshold", n_features),
        skip=skip,
    )
    arrays.require_all_taken("Gemma Scope's JumpReLU")
    return coder


def read_first(arrays: StoredArrays) -> tuple[Coder, Training]:
    path = arrays.path.as_posix()
    kinds = re.findall(rf"gemma-scope-\w+-\w+-({'|'.join(_KINDS)})\b", path)
    place = re.search(r"/layer_(\d+)/[^/]+/(?:average_l0_(\d+)|[^/]+)/[^/]+$", path)
    is_transcoder, training = kinds[-1:] == ["transcoders"], _AS_PUBLISHED
    if place and place[2]:
        training = replace(training, l0=int(place[2]))
    if place and kinds:
        output_site = f"{place[1]}:after_mlp" if is_transcoder else None
        site = f"{place[1]}:{_KINDS[kinds[-1]]}"
        training = replace(training, site=site, output_site=output_site)
    return _coder(arrays, is_transcoder), training


def _site(hook: str | None) -> str | None:
    found = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", hook or "")
    return f"{found[1]}:{_HOOKS[found[2]]}" if found and found[2] in _HOOKS else None


def read_second(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = Settings.read(arrays.path.with_name("config.json"))
    if (architecture := settings.get(str, "architecture")) != "jump_relu":
        raise settings.error(f"the architecture {architecture!r} is unknown: ember reads jump_relu")
    if (kind := settings.get(str, "type")) not in (None, "sae", "transcoder"):
        raise settings.error(f"the type {kind!r} is unknown: ember reads sae and transcoder")
    hook = settings.get(str, "hf_hook_point_in")
    output_hook = settings.get(str, "hf_hook_point_out") or hook
    coder = _coder(arrays, is_transcoder=output_hook != hook)
    settings.require_size("width", len(coder.encoder_bias))
    if settings.get(bool, "affine_connection") and coder.skip is None:
        raise arrays.error("tensor 'affine_skip_connection' is missing")
    l0 = settings.values.get("l0")
    return coder, replace(
        _AS_PUBLISHED,
        hook=hook,
        site=_site(hook),
        output_site=_site(output_hook) if coder.is_transcoder else None,
        l0=l0 if isinstance(l0, int | float) else None,
    )
