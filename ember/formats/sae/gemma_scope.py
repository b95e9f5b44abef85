"""Gemma Scope: params.npz, described by its path. Gemma Scope 2: safetensors and config.json."""

import re
from dataclasses import replace
from pathlib import Path

from ember.formats.json_files import Json
from ember.formats.sae.coder import Coder, Matrix, Training, layer_in, slices_from
from ember.formats.sae.settings import StoredSettings
from ember.formats.sae.stored import StoredArrays

_AS_PUBLISHED = Training(prepend_bos=True, context_size=1024)
#: The stage that a coder of the first release reads, by the last word of its repository's name.
_KINDS = {"res": "after_layer", "mlp": "after_mlp", "att": "heads", "transcoders": "mlp_normalized"}
_HOOKS = {
    "output": "after_layer",
    "self_attn.o_proj.input": "heads",
    "pre_feedforward_layernorm.output": "mlp_input",
    "post_feedforward_layernorm.output": "after_mlp",
}
#: Where the coders in a folder of the second release read, and where they write if elsewhere.
_FOLDERS = {
    "resid_post": ["output"],
    "attn_out": ["self_attn.o_proj.input"],
    "mlp_out": ["post_feedforward_layernorm.output"],
    "transcoder": ["pre_feedforward_layernorm.output", "post_feedforward_layernorm.output"],
}
_PLACE = re.compile(rf"/({'|'.join(_FOLDERS)})(?:_all)?/layer_([0-9]{{1,9}})(?:_[^/]*)?$")


def _coder(arrays: StoredArrays, is_transcoder: bool, layer: int | None = None) -> Coder:
    """`layer` is given for a member of a cross-layer set."""
    letter = "W" if "W_enc" in arrays else "w"
    encoder = arrays.take(f"{letter}_enc", None, None)
    width, n_features = encoder.shape
    if layer is None:
        decoders = [arrays.matrix(f"{letter}_dec", n_features, None if is_transcoder else width).T]
    else:
        decoders = slices_from(arrays.take(f"{letter}_dec", n_features, None, width), layer)
    if not decoders:
        raise arrays.error(f"its decoder has no slice for layer {layer}")
    decoder, *later = decoders
    skip = None
    if is_transcoder and "affine_skip_connection" in arrays:
        skip = arrays.matrix("affine_skip_connection", width, decoder.n_outputs).T
    coder = Coder(
        activation="jumprelu",
        encoder=Matrix(encoder, transposed=True),
        encoder_bias=arrays.vector("b_enc", n_features),
        decoder=decoder,
        decoder_bias=arrays.vector("b_dec", decoder.n_outputs),
        is_transcoder=is_transcoder,
        thresholds=arrays.vector("threshold", n_features),
        skip=skip,
        later_decoders=tuple(later),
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


def _hooks(settings: StoredSettings) -> tuple[str | None, str | None]:
    hook = settings.get(str, "hf_hook_point_in")
    return hook, settings.get(str, "hf_hook_point_out") or hook


def _require_kind(settings: StoredSettings, *kinds: str) -> None:
    settings.one_of("architecture", ["jump_relu"])
    settings.if_stated("type", kinds)


def _require_skip(settings: StoredSettings, arrays: StoredArrays, coder: Coder) -> None:
    if settings.get(bool, "affine_connection") and coder.skip is None:
        raise arrays.error("tensor 'affine_skip_connection' is missing")


def _settings_of(weights: Path) -> StoredSettings:
    """Some published folders have no config.json. Their paths say the same."""
    if (path := weights.with_name("config.json")).exists():
        return StoredSettings.read(path)
    values: Json = {"architecture": "jump_relu"}
    if found := _PLACE.search(weights.parent.as_posix()):
        kind, layer = found.groups()
        hooks = (f"model.layers.{layer}.{hook}" for hook in _FOLDERS[kind])
        values |= zip(("hf_hook_point_in", "hf_hook_point_out"), hooks, strict=False)
        values["affine_connection"] = kind == "transcoder" and "affine" in weights.parent.name
    return StoredSettings(weights.parent, values)


def is_transcoder_at(weights: Path) -> bool:
    hook, output_hook = _hooks(_settings_of(weights))
    return hook != output_hook


def read_second(arrays: StoredArrays) -> tuple[Coder, Training]:
    settings = _settings_of(arrays.path)
    _require_kind(settings, "sae", "transcoder")
    hook, output_hook = _hooks(settings)
    coder = _coder(arrays, output_hook != hook if hook else "affine_skip_connection" in arrays)
    settings.require_size("width", coder.n_features)
    _require_skip(settings, arrays, coder)
    l0 = settings.values.get("l0")
    return coder, replace(
        _AS_PUBLISHED,
        hook=hook,
        site=_site(hook),
        output_site=_site(output_hook) if coder.is_transcoder else None,
        l0=l0 if isinstance(l0, int | float) else None,
        is_listed=not arrays.path.with_name("config.json").exists(),
    )


def read_cross_layer(arrays: StoredArrays) -> tuple[Coder, Training]:
    """The width and the L0 in config.json are those of all layers together."""
    settings = StoredSettings.read_if_there(arrays.path.with_name("config.json"))
    if settings.values:
        _require_kind(settings, "clt")
    coder = _coder(arrays, is_transcoder=True, layer=(layer := layer_in(arrays.path.name)))
    _require_skip(settings, arrays, coder)
    hook, output_hook = (x and x.replace("{all}", str(layer)) for x in _hooks(settings))
    return coder, replace(
        _AS_PUBLISHED,
        hook=hook,
        site=_site(hook),
        output_site=_site(output_hook),
        set_layers=layer + 1 + len(coder.later_decoders),
    )
