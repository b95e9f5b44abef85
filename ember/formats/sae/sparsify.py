"""EleutherAI's sparsify: cfg.json beside sae.safetensors, in a folder named after a module."""

import re
from typing import cast

from ember.formats.json_files import read_json
from ember.formats.sae.coder import Activation, Coder, Matrix, Training
from ember.formats.sae.settings import Settings
from ember.formats.sae.stored import StoredArrays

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
    path = arrays.path.with_name("cfg.json")
    settings = Settings(path, read_json(path))
    activation = settings.get(str, "activation") or "topk"
    if activation not in ("topk", "groupmax"):
        raise settings.error(
            f"the activation {activation!r} is unknown: ember reads topk, groupmax"
        )
    if settings.get(bool, "signed"):
        raise settings.error("signed features are unknown to ember")
    encoder = arrays.take("encoder.weight", None, None)
    n_features, width = encoder.shape
    settings.require_size("d_in", width)
    settings.require_size("num_latents", n_features)
    k, is_transcoder = settings.k(n_features), bool(settings.get(bool, "transcode"))
    if activation == "groupmax" and n_features % k:
        raise settings.error(f"{n_features} features do not make {k} equal groups")
    has_skip = settings.get(bool, "skip_connection")
    if has_skip and "transcode" not in settings.values:
        raise settings.error(
            "it has a skip connection, but is too old to say whether it is a transcoder: "
            'add "transcode": true or false'
        )
    coder = Coder(
        activation=cast(Activation, activation),
        encoder=Matrix(encoder, transposed=False),
        encoder_bias=arrays.vector("encoder.bias", n_features),
        decoder=arrays.take("W_dec", n_features, width),
        decoder_bias=arrays.vector("b_dec", width),
        is_transcoder=is_transcoder,
        subtracts_bias=not is_transcoder,
        k=k,
        skip=Matrix(arrays.take("W_skip", width, width), transposed=False) if has_skip else None,
    )
    arrays.require_all_taken("a sparsify coder")
    return coder, _training(arrays.path.parent.name, is_transcoder)


def _training(module: str, is_transcoder: bool) -> Training:
    found = re.fullmatch(r"(?:\w+\.)*?(?:layers|h)\.(\d+)(\.\w+)?", module)
    if not found or (part := found[2] or "") not in _MODULES:
        return Training(module)
    reads, writes = (f"{found[1]}:{stage}" for stage in _MODULES[part])
    if is_transcoder:
        return Training(module, reads, writes, is_module_output=True)
    return Training(module, writes, is_module_output=True)
