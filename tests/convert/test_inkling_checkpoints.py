"""Inkling-2-Mini as it is published: under other names, and with experts in NVFP4 or MXFP8."""

import json
import re

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits
from safetensors.numpy import save

import ember
from ember import research
from ember.convert.checkpoint import find_checkpoint
from ember.convert.writer import convert

CONFIG = tiny.VARIANTS["inkling"]
EXPERTS = "model.llm.layers.0.mlp.experts."
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
#: Some bytes of E4M3, with the values that its specification gives them.
E4M3 = {0x00: 0, 0x01: 2**-9, 0x07: 7 * 2**-9, 0x08: 2**-6, 0x38: 1, 0x3D: 1.625, 0x7E: 448}


class Float8(np.ndarray):
    """Bytes to be stored as F8_E4M3, which NumPy lacks."""


@pytest.fixture(scope="module")
def published():
    """The tiny model's tensors as the publisher has them, beside those of other models."""
    names = json.loads(tiny.frozen("inkling")["published"].item())
    found = {}
    for name, shape in tiny.layout("inkling")["shapes"].items():
        values = tiny.weight(name, shape)
        if name.endswith("gate_up_proj"):
            rows = np.stack(np.split(values, 2, axis=1), axis=2).reshape(shape)
            found[name.replace("gate_up_proj", "w13_weight")] = rows
        elif name == "lm_head.weight":
            found["model.unembed.weight"] = np.pad(values, ((0, 13), (0, 0)))
        elif name == "model.message_input.query":
            for kind, rows in (("", [0, 3]), ("kv_", [1, 2])):
                found[f"model.middle_cycle_cross_pass_{kind}queries"] = np.vstack(values[:, rows])
        else:
            found[names[name]] = values
    found = {re.sub(r"^model\.(llm\.)?", "model.llm.", name): x for name, x in found.items()}
    return found | dict.fromkeys(("model.visual.proj_in.weight", "model.mtp.0.x"), np.ones(3, "f4"))


def converted(folder, tensors, change=(), kind="f32"):
    tensors = {name: each for name, each in tensors.items() if each is not None}
    content = save({name: np.ascontiguousarray(each) for name, each in tensors.items()})
    end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:end])
    for name in (name for name, each in tensors.items() if isinstance(each, Float8)):
        entries[name]["dtype"] = "F8_E4M3"
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    content = len(header).to_bytes(8, "little") + header + content[end:]
    (folder / "model.safetensors").write_bytes(content)
    config = {"model_type": "inkling2_loop", "text_config": CONFIG | dict(change)}
    (folder / "config.json").write_text(json.dumps(config))
    convert(find_checkpoint(str(folder)), folder / "out.gguf", kind)
    return folder / "out.gguf"


def test_the_publishers_names_and_keys_give_the_same_model(published, tiny_file, tmp_path):
    keys = {"layer_types": None, "local_layer_ids": [0, 2, 4, 5, 6], "model_max_length": 700}
    paths = converted(tmp_path, published, keys), tiny_file("inkling", "f32")
    assert_same_bits(*(ember.load(path).run(tiny.IDS[:9]).logits for path in paths))


@pytest.fixture
def quantized(published):
    """With experts of 64 neurons. The first layer's are MXFP8 on the way in and NVFP4 out."""
    rng, tensors = np.random.default_rng(0), dict(published)
    for name in published:
        if ".experts." in name:
            tensors[name] = np.zeros((4, 128, 32) if "w13" in name else (4, 32, 64), "f4")
    return tensors | {
        f"{EXPERTS}w13_weight": np.uint8(
            rng.choice([*E4M3], (4, 128, 32)) + 128 * rng.integers(0, 2, (4, 128, 32))
        ).view(Float8),
        f"{EXPERTS}w13_weight_scale": rng.integers(110, 130, (4, 128, 1), np.uint8),
        f"{EXPERTS}w2_weight": rng.integers(0, 256, (4, 32, 32), np.uint8),
        f"{EXPERTS}w2_weight_scale": np.uint8(rng.choice([*E4M3], (4, 32, 4))).view(Float8),
        f"{EXPERTS}w2_weight_amax": np.float32([1, 3, 0.7, 11]),
        f"{EXPERTS}w2_weight_outer_scale_denominator": np.float32([2688]),
    }


@pytest.mark.parametrize("wanted", ["auto", "f32"])
def test_quantized_experts_keep_their_values_exactly(quantized, tmp_path, wanted):
    path = converted(tmp_path, quantized, {"moe_intermediate_size": 64}, wanted)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    given = {name.removeprefix(EXPERTS): np.asarray(x) for name, x in quantized.items()}

    def values_of(name, kind):
        tensor = stored[f"blk.0.ffn_{name}"]
        assert tensor.tensor_type.name == kind
        return gguf.quants.dequantize(tensor.data, tensor.tensor_type)

    e4m3, codes = np.vectorize(E4M3.get, [float]), given["w13_weight"]
    rows = e4m3(codes & 127) * np.where(codes > 127, -1, 1)
    rows *= 2 ** (given["w13_weight_scale"] - 127.0)
    gate, up = rows[:, 0::2], rows[:, 1::2]
    codes = np.stack([given["w2_weight"] & 15, given["w2_weight"] >> 4], -1).reshape(4, 32, 64)
    down = E2M1[codes] * e4m3(given["w2_weight_scale"]).repeat(16, axis=-1)
    factors = given["w2_weight_amax"] / 2688
    expected = {
        ("gate_exps.weight", "BF16"): gate,
        ("up_exps.weight", "BF16"): up,
        ("down_exps.weight", "NVFP4"): down,
        ("down_exps.scale", "F32"): factors,
    }
    if wanted == "f32":
        expected = {
            ("gate_up_exps.weight", "F32"): np.hstack([gate, up]),
            ("down_exps.weight", "F32"): down.astype("f4") * factors[:, None, None],
        }
    assert len([name for name in stored if re.match(r"blk\.0\..*_exps", name)]) == len(expected)
    for (name, kind), values in expected.items():
        np.testing.assert_array_equal(values_of(name, kind), values)


def test_nvfp4_experts_run_as_their_unpacked_values(published, tmp_path):
    """In a block of the loop and one outside it. Rows of NVFP4 need a model that is 64 wide."""
    rng, tensors = np.random.default_rng(0), {}
    for name, values in published.items():
        head = 8 if re.search("queries|weight_proj", name) else 16  # There, 8 is no head's size.
        shape = [{8: head, 19: 64, 32: 64, 38: 128, 64: 128}.get(n, n) for n in values.shape]
        if not re.search(r"\.[03]\.mlp\.experts\.", name):
            tensors[name] = tiny.weight(name, shape)
            continue
        *outer, width = shape
        tensors |= {
            name: rng.integers(0, 256, (*outer, width // 2), np.uint8),
            f"{name}_scale": rng.integers(100, 127, (*outer, width // 16), np.uint8).view(Float8),
            f"{name}_amax": rng.uniform(0.3, 1.5, 4).astype("f4"),
            f"{name}_outer_scale_denominator": np.float32([2688]),
        }
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "rel_extent"), 64)
    sizes["swa_head_dim"] = 16
    coded = ember.load(converted(tmp_path, tensors, sizes, "auto").rename(tmp_path / "coded.gguf"))
    plain = ember.load(converted(tmp_path, tensors, sizes))
    assert [x.tensor_type.name for x in gguf.GGUFReader(coded.path).tensors].count("NVFP4") == 6

    ids, metric, site = tiny.IDS[:20], research.logit_difference(5, 9), "0:before_layer"
    logits = coded.run(ids, logits="all").logits
    np.testing.assert_allclose(logits, plain.run(ids, logits="all").logits, atol=5e-3)
    found, expected = (each.gradients(ids, metric, at=[site])[site] for each in (coded, plain))
    np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())
    context = coded.context()
    assert_same_bits(np.concatenate([context.decode([token]) for token in ids]), logits)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("w2_weight_amax", None, "w2_weight' is neither MXFP8"),
        ("w2_weight_amax", np.float32([1, 1, -1, 1]), "negative or not finite"),
        ("w2_weight_scale", np.full((4, 32, 4), 127, "u1").view(Float8), "negative or NaN"),
        ("w13_weight_scale", np.full((4, 128, 1), 255, "u1"), "not finite"),
        ("w13_weight_scale", np.ones((4, 64, 1), "u1"), r"imply U8 of shape \(4, 128, 1\)"),
        ("w13_weight_scale", None, "unsupported type F8_E4M3"),
        ("w13_weight", None, "no tensor 'layers.0.mlp.experts.w13_weight'"),
        ("shared_w2_weight", np.ones(3, "f4"), "shared_w2_weight' has no place"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(quantized, tmp_path, name, tensor, message):
    with pytest.raises(ember.EmberError, match=message):
        converted(tmp_path, quantized | {EXPERTS + name: tensor}, {"moe_intermediate_size": 64})
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_shared_experts": 1}, "n_shared_experts = 1"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"swa_num_attention_heads": 2}, "swa_num_attention_heads"),
        ({"route_scale": 0}, "route_scale = 0"),
        ({"loop_config": {"core_start": 1, "core_end": 6}}, "a loop from 1 to 6 in blocks of 2"),
        ({"loop_config": {"exit_early": True}}, "exit_early"),
    ],
)
def test_settings_are_refused_before_any_weight_is_read(tmp_path, change, message):
    with pytest.raises(ember.EmberError, match=message):
        converted(tmp_path, {}, change)
