"""Random sets of transcoders in each layout, and their formulas. Imports no ember or torch."""

import json
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import yaml

HOOKS = "mlp.hook_in", "hook_mlp_out"


class Layer(NamedTuple):
    """One layer's weights in float64, with the values that its files hold."""

    W_enc: np.ndarray  # [features, width]
    b_enc: np.ndarray
    W_dec: np.ndarray  # [features, the layers that it writes to, width]
    b_dec: np.ndarray
    threshold: np.ndarray | None = None
    W_skip: np.ndarray | None = None  # [out, in]
    k: int | None = None

    def features(self, x):
        before = np.asarray(x, np.float64) @ self.W_enc.T + self.b_enc
        if self.k:
            return np.where(before >= np.sort(before)[:, -self.k, None], before, 0)
        return np.where(before > (0 if self.threshold is None else self.threshold), before, 0)


def reconstruction(layers, features, layer, x):
    """Of `layer`'s output, from each layer's features and its own input."""
    own = layers[layer]
    total = own.b_dec + (0 if own.W_skip is None else x @ own.W_skip.T)
    for source, each in enumerate(layers[: layer + 1]):
        if layer - source < each.W_dec.shape[1]:
            total = total + features[source] @ each.W_dec[:, layer - source]
    return total


def _stored(array, dtype):
    array = np.ascontiguousarray(array, np.float16 if dtype == "F16" else np.float32)
    return (array.view(np.uint32) >> 16).astype(np.uint16) if dtype == "BF16" else array


def _rounded(array, dtype):
    stored = _stored(array, dtype)
    if dtype == "BF16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64)


def _save(path, tensors, dtype):
    """By hand, since the library's writer for NumPy lacks bfloat16."""
    header, data = {}, bytearray()
    for name, array in tensors.items():
        if array is not None:
            start = len(data)
            data += _stored(array, dtype).tobytes()
            header[name] = {
                "dtype": dtype,
                "shape": array.shape,
                "data_offsets": [start, len(data)],
            }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def random_layers(
    n_layers,
    width,
    n_features,
    cross_layer=False,
    *,
    n_active=None,
    activation="jumprelu",
    skip=False,
    input_size=1.0,
    output_size=0.25,
    dtype="F32",
    seed=0,
):
    """About `n_active` features are active for an input whose root mean square is `input_size`.

    That is one number, or one for each layer. `output_size` is that of a decoder's values.
    """
    n_active, layers = n_active or max(1, n_features // 4), []
    cut = NormalDist().inv_cdf(1 - min(n_active / n_features, 0.999))
    normal = np.random.default_rng(seed).standard_normal
    for layer, size in enumerate(np.broadcast_to(input_size, n_layers)):
        threshold = 0.1 + np.abs(normal(n_features)) / 8 if activation == "jumprelu" else None
        n_written = n_layers - layer if cross_layer else 1
        arrays = (
            normal((n_features, width)) / np.sqrt(width) / size,
            normal(n_features) / 8 - cut + (0 if threshold is None else threshold),
            normal((n_features, n_written, width), np.float32) * output_size,
            normal(width) * output_size,
            threshold,
            normal((width, width)) * output_size / np.sqrt(width) / size if skip else None,
        )
        rounded = (None if each is None else _rounded(each, dtype) for each in arrays)
        layers.append(Layer(*rounded, n_active if activation == "topk" else None))
    return layers


def _write_circuit_tracer(folder, layers, cross_layer, dtype, hooks):
    for n, each in enumerate(layers):
        tensors = {"W_enc": each.W_enc, "b_enc": each.b_enc, "b_dec": each.b_dec}
        if cross_layer:
            assert each.W_skip is None, "only Gemma Scope 2's cross-layer files have a skip"
            tensors["threshold"] = each.threshold
            named = {f"{name}_{n}": array for name, array in tensors.items()}
            _save(folder / f"W_enc_{n}.safetensors", named, dtype)
            _save(folder / f"W_dec_{n}.safetensors", {f"W_dec_{n}": each.W_dec}, dtype)
        else:
            tensors |= {"W_dec": each.W_dec[:, 0], "W_skip": each.W_skip}
            tensors["activation_function.threshold"] = each.threshold
            _save(folder / f"layer_{n}.safetensors", tensors, dtype)
    if hooks:
        config = {"model_kind": "cross_layer_transcoder" if cross_layer else "transcoder_set"}
        config |= {"feature_input_hook": hooks[0], "feature_output_hook": hooks[1]}
        config |= {"activation": "topk", "k": layers[0].k} if layers[0].k else {}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))


def _write_gemma_scope(folder, layers, cross_layer, dtype):
    for n, each in enumerate(layers):
        # The slices for earlier layers are not 0 here, so that a reader that uses them is wrong.
        decoder = np.pad(each.W_dec, ((0, 0), (n, 0), (0, 0)), constant_values=7)
        tensors = {"w_enc": each.W_enc.T, "w_dec": decoder if cross_layer else each.W_dec[:, 0]}
        tensors |= {"b_enc": each.b_enc, "b_dec": each.b_dec, "threshold": each.threshold}
        tensors["affine_skip_connection"] = None if each.W_skip is None else each.W_skip.T
        own = f"layer_{n}_width_16k_l0_small/params.safetensors"
        path = folder / (f"params_layer_{n}.safetensors" if cross_layer else own)
        _save(path, tensors, dtype)
        block = f"model.layers.{'{all}' if cross_layer else n}"
        config = {
            "hf_hook_point_in": f"{block}.pre_feedforward_layernorm.output",
            "hf_hook_point_out": f"{block}.post_feedforward_layernorm.output",
            "width": len(each.b_enc) * (len(layers) if cross_layer else 1),
            "architecture": "jump_relu",
            "affine_connection": each.W_skip is not None,
            "type": "clt" if cross_layer else "transcoder",
        }
        path.with_name("config.json").write_text(json.dumps(config))


def write_layers(folder, layers, cross_layer, layout="circuit-tracer", dtype="F32", hooks=HOOKS):
    """`layout` may be "gemma-scope-2". Without `hooks`, circuit-tracer's has no config.yaml."""
    if layout == "gemma-scope-2":
        _write_gemma_scope(Path(folder), layers, cross_layer, dtype)
    else:
        _write_circuit_tracer(Path(folder), layers, cross_layer, dtype, hooks)


def write_set(
    folder,
    n_layers,
    width,
    n_features,
    cross_layer=False,
    *,
    layout="circuit-tracer",
    dtype="F32",
    hooks=HOOKS,
    **options,
):
    """Writes a random set, and returns its layers. `options` are those of `random_layers`."""
    layers = random_layers(n_layers, width, n_features, cross_layer, dtype=dtype, **options)
    write_layers(folder, layers, cross_layer, layout, dtype, hooks)
    return layers
