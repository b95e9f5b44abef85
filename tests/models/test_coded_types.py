"""The IQ types that have a grid, and NVFP4 with the factors of its matrices."""

import zlib

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite
from kernel_bench import feed, run, tensor
from shapes import random_matrix

import ember
from ember import research

Type = gguf.GGMLQuantizationType
# Of what llama.cpp's `dequantize_row` functions make of the blocks below.
CHECKSUMS = {
    "IQ3_S": 0xB259BD06,
    "IQ3_XXS": 0x8ABB377C,
    "IQ2_S": 0x7AF4715A,
    "IQ2_XS": 0x3DAB9353,
    "IQ2_XXS": 0x2D27EF28,
    "IQ1_S": 0x8FD819F9,
    "IQ1_M": 0xDB2AF9DE,
    "NVFP4": 0x2A8B5C33,
}


@pytest.mark.parametrize("name", CHECKSUMS)
def test_every_entry_of_a_grid_has_the_value_that_llama_cpp_gives_it(name):
    """The blocks use the largest grid 16 times over. The `gguf` package documents no grid."""
    kind = Type[name]
    blocks = np.random.RandomState(0).randint(0, 256, (1024, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    if kind == Type.NVFP4:
        blocks[:, :4] = np.arange(4096).reshape(-1, 4) % 128
    else:  # The scale must be finite.
        blocks[:, -1 if kind == Type.IQ1_M else 1] &= 0xBF
    found = run([feed(tensor(blocks.reshape(16, -1), kind))], range(16))
    assert zlib.crc32(found) == CHECKSUMS[name]


def twins(source, folder, wider):
    """A model in NVFP4 with a factor for each matrix, and the same weights in F32."""
    rng, coded, plain, reader = np.random.default_rng(0), {}, {}, gguf.GGUFReader(source)
    for each in reader.tensors:
        shape = [wider.get(int(n), int(n)) for n in each.shape[::-1]]
        values = rng.standard_normal(shape, "f4") / shape[-1] ** 0.5
        plain[each.name] = values + (len(shape) == 1)
    for name, values in list(plain.items()):
        if values.ndim > 1 and values.shape[-1] % 64 == 0 and "gate_inp" not in name:
            rows = random_matrix(rng, Type.NVFP4, values[..., 0].size, values.shape[-1], 50.0)
            rows, stem = rows.reshape(*values.shape[:-1], -1), name.removesuffix("weight")
            factors = (rng.uniform(1, 3, values.shape[:-2] or 1) / 1000).astype("f4")
            coded |= {name: (rows, Type.NVFP4), f"{stem}scale": factors}
            coded[f"{stem}input_scale"] = factors * 7
            scaled = gguf.quants.dequantize(rows, Type.NVFP4) * factors[:, None, None]
            plain[name] = scaled.reshape(values.shape)
            if f"{stem}scale" in plain:  # Gemma 4's.
                plain[f"{stem}scale"] = np.ones_like(factors)
    keys = {
        key: np.vectorize(lambda n: wider.get(n, n))(field.contents()).tolist()
        for key, field in reader.fields.items()
        if key.endswith(("_length", "dimension_count"))
    }
    yield rewrite(source, folder / "coded.gguf", keys, plain | coded)
    yield rewrite(source, folder / "plain.gguf", keys, plain)


WIDER = {"qwen3moe": {96: 192, 32: 64, 16: 32}, "gemma4_moe": {42: 64, 19: 128}}


@pytest.mark.parametrize("name", WIDER)
def test_whatever_reads_an_nvfp4_matrix_has_its_factor(tiny_file, tmp_path, name):
    coded, plain = map(ember.load, twins(tiny_file(name, "f32"), tmp_path, WIDER[name]))
    ids, metric = tiny.IDS[:14], research.logit_difference(5, 9)
    readings = [
        lambda model: model.run(ids, logits="all").logits,
        lambda model: model.gradients(ids, metric, at=["0:before_layer"])["0:before_layer"],
        lambda model: metric(model, ids),
        lambda model: research.logit_lens(model, ids).logits,
        lambda model: model.weights["blk.1.ffn_down_exps.weight"],
        lambda model: model.weights.rows("token_embd.weight", [306, 2]),
    ]
    if name == "qwen3moe":
        readings.append(lambda model: research.direct_attribution(model, [ids], metric).heads)
        readings.append(lambda model: model.head(1, 3).W_O)
    for read in readings:
        expected = read(plain)
        np.testing.assert_allclose(read(coded), expected, atol=1e-3 * np.abs(expected).max())
    assert not [name for name in coded.weights if name.endswith("_exps.scale")]
    context = coded.context()
    steps = np.concatenate([context.decode([token]) for token in ids])
    assert_same_bits(steps, readings[0](coded))


@pytest.mark.parametrize("factors", [np.ones(6, "f4"), np.full(7, np.nan, "f4")])
def test_wrong_factors_are_named(tiny_file, tmp_path, factors):
    coded = next(twins(tiny_file("qwen3moe", "f32"), tmp_path, WIDER["qwen3moe"]))
    path = rewrite(coded, tmp_path / "m.gguf", {}, {"blk.0.ffn_up_exps.scale": factors})
    with pytest.raises(ember.EmberError, match=r"ffn_up_exps\.scale' must hold .* the 7 matrices"):
        ember.load(path)


def test_a_file_with_other_factors_is_another_model(tiny_file, tmp_path):
    coded = next(twins(tiny_file("qwen3moe", "f32"), tmp_path, WIDER["qwen3moe"]))
    changes = {"general.name": "other"}, {"blk.1.ffn_up_exps.scale": np.ones(7, "f4")}
    other, model = rewrite(coded, tmp_path / "m.gguf", *changes), ember.load(coded)
    research.logit_lens(model, tiny.IDS[:3]).save(tmp_path / "lens.json")
    model.run(tiny.IDS[:3], record=True).manifest.save(tmp_path / "run.json")
    for record in (tmp_path / "lens.json", tmp_path / "run.json"):
        assert research.replay(record, model).ok
        assert "differs in tensor blk.1.ffn_up_exps.scale" in str(research.replay(record, other))
