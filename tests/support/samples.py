"""Pictures, sounds and projector files that tests make. Imports no ember or torch."""

import gguf
import numpy as np
import tiny
from safetensors.numpy import load_file

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
SIZES = [(1, 1), (640, 480), (333, 1000), (3000, 7), (1025, 1024), (2049, 513)]  # width, height

_STOP = """\
.####.#####..###..####.
#.......#...#...#.#...#
#.......#...#...#.#...#
.###....#...#...#.####.
....#...#...#...#.#....
....#...#...#...#.#....
####....#....###..#...."""


def pictures():
    """Each with a question, and whether it is tiled."""
    y, x = np.mgrid[:300, :400]
    circle = np.where((((x - 200) ** 2 + (y - 150) ** 2) < 100**2)[..., None], [220, 0, 0], 255)
    triangle = np.where(((abs(x - 200) < (y - 40) * 0.6) & (y < 260))[..., None], [0, 0, 220], 255)
    letters = np.pad([[c == "#" for c in row] for row in _STOP.split()], [(1, 1), (7, 7)])
    sign = np.where(np.kron(letters, np.ones((20, 20)))[..., None], [0, 0, 0], 255)
    return {
        "circle": (circle.astype(np.uint8), "What colour is the circle?", False),
        "triangle": (triangle.astype(np.uint8), "What shape is this?", False),
        "sign": (sign.astype(np.uint8), "Which word is written here?", True),
    }


def noise_picture(width, height):
    return np.random.RandomState(width).randint(0, 256, (height, width, 3), np.uint8)


def sound(seconds, rate=16_000):
    """A warbling chord that fades in and out, the same at any rate."""
    t = np.arange(round(seconds * rate)) / rate
    tones = sum(np.sin(2 * np.pi * f * t + 20 * np.sin(3 * t)) for f in (220, 700, 1900, 3100))
    return (0.2 * tones * np.sin(np.pi * t / seconds) ** 2).astype(np.float32)


def write_projector(path, keys, tensors):
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in keys.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"clip.{key}", value, kind)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _random(shapes):
    return {
        name: tiny.weight(name, (shape[0], int(np.prod(shape[1:])))).reshape(shape)
        if len(shape) > 1
        else tiny.weight(name, shape)
        for name, shape in shapes.items()
    }


def _stack(prefix, width, n_positions):
    layer = {"ln1": (width,), "ln2": (width,), "ffn_up": (40, width), "ffn_down": (width, 40)}
    layer |= {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    shapes = {f"blk.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes["post_ln"] = (width,)
    biases = {f"{prefix}.{name}.bias": shape[:1] for name, shape in shapes.items()}
    shapes["position_embd"] = (n_positions, width)
    return biases | {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _keys(tower, kind, width, ffn, layers, heads, out, **others):
    own = {"embedding_length": width, "feed_forward_length": ffn, "block_count": layers}
    own |= {"attention.head_count": heads, "attention.layer_norm_epsilon": 1e-5}
    own |= {"projection_dim": out, **others}
    general = {f"has_{tower}_encoder": True, "projector_type": kind, "use_gelu": True}
    return general | {f"{tower}.{key}": value for key, value in own.items()}


def tiny_vision(path, out=96):
    """Tiles of 24 pixels: 36 patches, which become 9 rows."""
    sizes = {
        "image_size": 24,
        "patch_size": 4,
        "preproc_image_size": 48,
        "projector.scale_factor": 2,
    }
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    shapes = _stack("v", 18, 36) | {"mm.model.fc.weight": (out, 72)}
    shapes |= {"v.patch_embd.weight": (18, 3, 4, 4), "v.patch_embd.bias": (18,)}
    keys = _keys("vision", "idefics3", 18, 40, 2, 3, out, **sizes, **colours)
    return write_projector(path, keys, _random(shapes))


def _ultravox(path, encoder, ffn, layers, heads, out):
    width, bins, _ = encoder["a.conv1d.1.weight"].shape
    shapes = {
        "norm_pre": (8 * width,),
        "mlp.1": (128, 8 * width),
        "norm_mid": (64,),
        "mlp.2": (out, 64),
    }
    projector = _random({f"mm.a.{name}.weight": shape for name, shape in shapes.items()})
    for name in ("a.conv1d.1.bias", "a.conv1d.2.bias"):
        encoder[name] = encoder[name][:, None]
    others = {"num_mel_bins": bins, "projector.stack_factor": 8}
    keys = _keys("audio", "ultravox", width, ffn, layers, heads, out, **others)
    return write_projector(path, keys, encoder | projector)


def tiny_audio(path, out=96):
    shapes = _stack("a", 8, 1500) | {
        "a.conv1d.1.weight": (8, 10, 3),
        "a.conv1d.2.weight": (8, 8, 3),
    }
    shapes |= {"a.conv1d.1.bias": (8,), "a.conv1d.2.bias": (8,)}
    return _ultravox(path, _random(shapes), 40, 2, 1, out)


def whisper_with_random_projector(path, weights, out):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    encoder = {
        names.get_name(name.replace("model.encoder", "audio_tower"), (".weight", ".bias")): values
        for name, values in load_file(weights).items()
        if name.startswith("model.encoder.")
    }
    return _ultravox(path, encoder, 1536, 4, 6, out)


def some_of(values):
    """The same 512 entries of any array of this size."""
    return np.ravel(values)[np.random.RandomState(0).randint(0, np.size(values), 512)]
