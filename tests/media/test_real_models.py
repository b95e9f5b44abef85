"""Real SmolVLM and Whisper against values frozen by frozen/regenerate_media.py."""

import numpy as np
import pytest
import samples
import tiny
from helpers import Probe
from samples import SMOLVLM, WHISPER, some_of

import ember
from ember.formats import hub

pytestmark = pytest.mark.real
FROZEN = tiny.frozen("media")


def relative_error(actual, key):
    return np.linalg.norm(some_of(actual) - FROZEN[key]) / np.linalg.norm(FROZEN[key])


@pytest.fixture(scope="module")
def smolvlm(real_file):
    path = real_file(SMOLVLM, "f32")
    return ember.load(path, mmproj=path.with_name(f"mmproj-{path.name}"))


@pytest.mark.parametrize("size", samples.SIZES, ids=str)
def test_tiles_and_prompt_ids(smolvlm, size):
    image = ember.Image(samples.noise_picture(*size))
    ids = smolvlm.tokenize_chat([{"role": "user", "content": [image, "Why?"]}])
    assert ids == FROZEN[f"{size}.ids"].tolist()
    tiles = np.stack(list(image._pieces(smolvlm._parts.projector.keys)))
    np.testing.assert_allclose(some_of(tiles), FROZEN[f"{size}.pixels"], atol=2e-7)


@pytest.mark.parametrize("name", samples.pictures())
def test_the_encoder_and_the_answer(smolvlm, name):
    pixels, question, tiles = samples.pictures()[name]
    messages = [{"role": "user", "content": [ember.Image(pixels, tiles), question]}]
    probe = Probe(["vision.encoded", "vision.projected"])
    done = smolvlm.chat(messages, 12, experiment=probe)
    assert done.prompt_tokens == FROZEN[f"{name}.ids"].tolist()
    assert done.tokens == [token for token in FROZEN[f"{name}.answer"] if token != 49279]
    for stage in ("encoded", "projected"):
        values = np.concatenate(
            [values for event, values in probe.seen if event.site.stage == stage]
        )
        assert relative_error(values, f"{name}.{stage}") < 1e-4


@pytest.mark.parametrize("seconds", [4, 41])
def test_whisper(model, tmp_path, seconds):
    weights = hub.download(WHISPER, "model.safetensors")
    path = samples.whisper_with_random_projector(tmp_path / "mmproj.gguf", weights, 96)
    model, clip = ember.load(model.path, mmproj=path), ember.Audio(samples.sound(seconds), 16_000)
    features = np.stack(list(clip._pieces(model._parts.projector.keys)))
    np.testing.assert_allclose(some_of(features), FROZEN[f"{seconds}.features"], atol=1e-4)
    encoded = model.run([clip], ["audio.encoded"])["audio.encoded"]
    assert relative_error(encoded, f"{seconds}.encoded") < 1e-4
