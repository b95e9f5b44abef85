"""Damaged and hostile files, and files that change under a model."""

import json
import os
import shutil
import struct
import subprocess
import sys

import fuzz
import numpy as np
import pytest
import samples
import tiny
from helpers import Probe, assert_same_bits, rewrite

import ember


def assert_survives_fuzzing(*arguments):
    command = [sys.executable, fuzz.__file__, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    report = json.loads(result.stdout)
    assert report["refused"] > report["ran"] > 0


@pytest.mark.parametrize("name", ["gpt2", "llama2_linear", "llama3", "qwen3", "gemma3"])
def test_fuzzed_models(tiny_file, name):
    assert_survives_fuzzing(tiny_file(name), "--cases", 300)


def test_a_fuzzed_chat_model(chat_model):
    assert_survives_fuzzing(chat_model.path, "--cases", 300)


def test_fuzzed_projectors(seeing_files, tmp_path):
    model, vision = seeing_files
    for projector in (vision, samples.tiny_audio(tmp_path / "audio.gguf")):
        assert_survives_fuzzing(model, "--mmproj", projector, "--cases", 120)


def key(name, *rest):
    return struct.pack("<Q", len(name)) + name + struct.pack(*rest)


@pytest.mark.parametrize(
    ("n_keys", "header", "cause"),
    [
        (2**14 + 1, b"", "16385 keys, and the limit is 16384"),
        (1, struct.pack("<Q", 2**29), "bytes in a name"),
        (1, key(b"k", "<IQ", 8, 2**29), "header is longer than the limit"),
        (1, key(b"k", "<IIQ", 9, 0, 2**29), "entries in 'k'"),
        (1, key(b"k", "<IIQ", 9, 8, 2**26), "entries in 'k'"),
        (2, key(b"a", "<IIQ8388608x", 9, 0, 2**23) + key(b"b", "<IIQ", 9, 0, 1), "entries in 'b'"),
        (1, key(b"general.architecture", "<IQ", 8, 2**20), "has 1048576 characters"),
    ],
    ids=range(7),
)
def test_counts_that_a_large_file_has_room_for(tmp_path, n_keys, header, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, n_keys) + header)
    os.truncate(path, 1 << 30)
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(path)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"llama.block_count": 1025}, "limit is 1024"),
        ({"llama.rope.freq_base": 1e-30}, "angles that are too large"),
        ({"tokenizer.ggml.tokens": ["a" * 4097]}, "one of 4097 characters"),
        ({"tokenizer.chat_template": "a" * (2**19 + 1)}, "limit is 524288"),
    ],
    ids=range(4),
)
def test_limits_of_keys(tiny_file, tmp_path, keys, cause):
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(rewrite(tiny_file(), tmp_path / "m.gguf", keys)).chat(
            [{"role": "user", "content": ""}]
        )


def test_weights_that_were_rotated_are_refused(tiny_file, tmp_path):
    """Such a file has ordinary shapes and types, so it would run and give wrong numbers."""
    path = rewrite(tiny_file(), tmp_path / "m.gguf", {"prism.hadamard.version": 1})
    with pytest.raises(ember.EmberError, match=r"prism\.hadamard\.version asks for rotated"):
        ember.load(path)


def test_the_limit_on_tokens(tmp_path):
    path, n = tmp_path / "v.gguf", 2**21 + 1
    header = key(b"tokenizer.ggml.model", "<IQ4s", 8, 4, b"gpt2")
    header += key(b"tokenizer.ggml.tokens", "<IIQ", 9, 8, n) + bytes(8 * n)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + header)
    with pytest.raises(ember.EmberError, match="2097153 entries, and the limit is 2097152"):
        ember.Tokenizer.from_gguf(path)


def test_a_projector_that_would_divide_by_zero(seeing_files, tmp_path):
    path = rewrite(seeing_files[1], tmp_path / "p.gguf", {"clip.vision.image_std": [1.0, 0.0, 1.0]})
    with pytest.raises(ember.EmberError, match="image_std is"):
        ember.load(seeing_files[0], mmproj=path).run([ember.Image(np.zeros((2, 2), np.uint8))])


def test_what_cannot_be_mapped(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    for path in (tmp_path / "pipe.gguf", os.devnull):
        with pytest.raises(ember.EmberError, match="not a regular file"):
            ember.load(path)
    with pytest.raises(ember.EmberError, match="expected a path"):
        ember.load("a\0.gguf")


USES = {
    "run": lambda model: model.run([1]),
    "tokenize": lambda model: model.tokenize("a"),
    "weights": lambda model: model.weights["output_norm.weight"],
    "hash": lambda model: model.sha256,
}


@pytest.fixture
def copy(tiny_file, tmp_path):
    path = shutil.copy(tiny_file(), tmp_path / "m.gguf")
    os.utime(path, (0, 0))  # Or a change might fall in the same tick of the clock.
    return path


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("mode", ["wb", "r+b"], ids=["emptied", "overwritten"])
def test_a_file_that_changes_under_a_model(copy, use, backend, mode):
    model = ember.load(copy, backend=backend)
    with copy.open(mode) as file:
        file.write(b"GGUF")
    with pytest.raises(ember.EmberError, match="was changed after it was opened"):
        USES[use](model)


def test_a_file_that_changes_while_a_hook_waits(copy):
    with pytest.raises(ember.EmberError, match="was changed"):
        ember.load(copy).run([1], experiment=Probe(["0:heads"], lambda *_: os.truncate(copy, 0)))


def test_a_file_that_is_replaced_or_deleted_goes_on_working(copy, model, tiny_file, tmp_path):
    loaded = ember.load(copy)
    shutil.copy(tiny_file("gpt2"), tmp_path / "other").replace(copy)
    copy.unlink()
    assert_same_bits(loaded.run(tiny.IDS).logits, model.run(tiny.IDS).logits)
    assert loaded.sha256 == model.sha256
