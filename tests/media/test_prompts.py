import json
import pickle
import shutil

import gguf
import numpy as np
import PIL.Image
import pytest
import samples
import soundfile
import tiny
from helpers import LEVELS, Probe, assert_same_bits, load_at, log_softmax, rewrite

import ember
from ember.experiments import Edits, Replace, Zero
from ember.research import logit_difference, loss, patch_sweep, replay
from ember.runtime.encoder import Encoder


def picture(seed=0, tiles=True):
    return ember.Image(samples.noise_picture(40 + seed, 17), tiles)


def clip(seconds=1):
    return ember.Audio(samples.sound(seconds), 16_000)


def test_chunks_and_their_positions(seeing):
    run = seeing.run(["xy", picture(), [5, 6], "z"], ["0:before_layer", "vision.projected"])
    fence, slots = "<fake_token_around_image>", "<image>" * 9
    tiles = f"{fence}<row_1_col_1>{slots}{fence}<row_1_col_2>{slots}\n\n"
    spelled = [seeing.detokenize(run.tokens[at] for at in chunk) for chunk in run.chunks]
    assert spelled[:2] == ["xy", f"{tiles}{fence}<global-img>{slots}{fence}"]
    assert [list(chunk) for chunk in run.chunks[2:]] == [[38, 39], [40]]
    [rows] = run.media_positions
    assert_same_bits(run["0:before_layer"][rows], run["vision.projected"])
    assert_same_bits(seeing.run(run.tokens).logits, run.logits)
    with pytest.raises(ember.EmberError, match="without an image"):
        seeing.run(np.array(run.tokens))
    with pytest.raises(ember.EmberError, match="without an image"):
        seeing.score("xy", continuation=np.array(run.tokens))


def test_a_loss_leaves_an_images_placeholders_out(seeing):
    run = seeing.run(["xy", picture(), "z"], logits="all")
    [placeholders] = run.media_positions
    rows = [at for at in range(len(run.tokens) - 1) if at + 1 not in placeholders]
    expected = -log_softmax(run.logits)[rows, [run.tokens[at + 1] for at in rows]].mean()
    assert loss()(run) == pytest.approx(expected, rel=1e-12)
    assert seeing.gradients(run.tokens, loss(), ["0:heads"]).value == loss()(run)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma3"])
def test_embedding_rows_stand_in_for_their_tokens(tiny_file, name):
    model, ids = ember.load(tiny_file(name)), tiny.IDS[:6]
    rows = model.weights.rows("token_embd.weight", ids)
    if name == "gemma3":
        rows = rows * np.float32(42**0.5)
    expected = model.run(ids, logits="all").logits
    assert_same_bits(model.run([ids[:2], rows[2:5], ids[5]], logits="all").logits, expected)
    for tokens in (rows, [ids[0], *rows[1:5], ids[5]]):
        assert_same_bits(model.context().decode(ember.Batch(tokens, logits=[True] * 6)), expected)
    with pytest.raises(ember.EmberError, match="must have width"):
        model.context().decode(ember.Batch(rows[:, :5]))


@pytest.mark.parametrize("tower", ["seeing", "hearing"])
def test_same_bits_and_the_reference(request, tower):
    model, make = request.getfixturevalue(tower), picture if tower == "seeing" else clip
    path, sites = (
        model._parts.projector.identity.path,
        [s for s in model.encoder_sites if s.layer != 0],
    )
    expected = model.run([make(), "x"], sites)
    for level, threads in zip(LEVELS, (3, 1, 2), strict=False):
        other = load_at(level, model.path, mmproj=path, threads=threads)
        assert_same_bits(other.run([make(), "x"]).logits, expected.logits)
    batch = model.run_batch([[make(2), "y"], [make(), "x"]], sites)
    assert_same_bits(batch[1].logits, expected.logits)
    reference = ember.load(model.path, backend="reference", mmproj=path).run([make(), "x"], sites)
    for site in sites:
        assert_same_bits(batch[1][site], expected[site])
        np.testing.assert_allclose(expected[site], reference[site], atol=1e-4)
    [pattern] = (values for site, values in expected.captures.items() if site.stage == "pattern")
    assert pattern[0, :, -1].all()  # The first row sees the last.


def test_experiments_reach_the_encoder(seeing):
    image, other = picture(), seeing.run([picture(1), "x"], ["vision.1:after_layer"])
    before = seeing.run([image, "x"]).logits
    edits = Edits(Replace("vision.1:after_layer", other["vision.1:after_layer"]))
    assert_same_bits(seeing.run([image, "x"], experiment=edits).logits, other.logits)
    assert edits.firings == [3]
    assert_same_bits(seeing.run([image, "x"]).logits, before)

    probe = Probe(["vision.*:heads", "*:heads"])
    seeing.run_batch(["x", [picture(tiles=False)]], experiment=probe)
    seen = [(e.site, e.site.encoder, e.site.layer, e.sequences[-1], len(v)) for e, v in probe.seen]
    assert seen[1:3] == [("vision.1:heads", "vision", 1, 1, 36), ("0:heads", None, 0, 1, 13)]


def test_an_image_is_encoded_once(seeing, monkeypatch):
    calls, encode, image = [], Encoder.encode, picture()
    monkeypatch.setattr(Encoder, "encode", lambda *a: calls.append(1) or encode(*a))
    seeing.complete([image, "x"], 3, experiment=Edits(Zero("0:heads")))
    seeing.score([image, "xyz"])
    assert len(calls) == 1


def test_a_sweep_patches_one_image_into_another(seeing):
    clean, corrupt = [picture(0, False), "x"], [picture(1, False), "x"]
    sweep = patch_sweep(seeing, clean, corrupt, "residual", metric=logit_difference(3, 4))
    donor = seeing.run(clean, ["1:before_layer"])["1:before_layer"]
    edits = Edits(Replace("1:before_layer", donor, positions=[5]))
    [logits] = seeing.run(corrupt, experiment=edits).logits
    assert sweep.values[0, 1, 5] == logits[3] - logits[4] != sweep.corrupt[0]


def test_ids_with_media_survive_pickling(seeing):
    ids = seeing.tokenize(picture())
    assert_same_bits(seeing.run(pickle.loads(pickle.dumps(ids))).logits, seeing.run(ids).logits)


def test_chat(seeing, hearing):
    image, sound = picture(), clip(31)
    content = ["a <image>", {"type": "image", "image": image}, {"type": "text", "text": "b"}]
    ids = seeing.tokenize_chat([{"role": "user", "content": content}])
    plain = seeing.tokenize("a <image>", special=False)
    assert_same_bits(seeing.run(ids).logits, seeing.run([plain, image, "b!"]).logits)

    done = hearing.chat([{"role": "user", "content": [sound, "the"]}], 1)
    [rows] = done.media_positions
    assert len(rows) == 2 * 188
    rest = done.prompt_tokens[: rows[0]] + done.prompt_tokens[rows[-1] + 1 :]
    assert rest == hearing.tokenize_chat([{"role": "user", "content": "the"}])


def test_the_ultravox_projector_is_the_formula(hearing):
    run = hearing.run([clip()], ["audio.encoded", "audio.projected"])
    w = {
        t.name[5:-7]: t.data
        for t in gguf.GGUFReader(hearing._parts.projector.identity.path).tensors
    }

    def normed(x, weight):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight

    stacked = np.vstack([run["audio.encoded"], np.zeros((4, 8))]).reshape(188, 64)
    value, gate = np.split(normed(stacked, w["norm_pre"]) @ w["mlp.1"].T, 2, axis=1)
    expected = normed(value * gate / (1 + np.exp(-gate)), w["norm_mid"]) @ w["mlp.2"].T
    np.testing.assert_allclose(run["audio.projected"], expected, atol=1e-4)


def test_older_files_with_swapped_names(seeing, seeing_files, tmp_path):
    tensors = {t.name: t.data for t in gguf.GGUFReader(seeing_files[1]).tensors if "ffn" in t.name}
    swapped = {
        name.replace("up", "down") if "up" in name else name.replace("down", "up"): values
        for name, values in tensors.items()
    }
    older = ember.load(
        seeing.path, mmproj=rewrite(seeing_files[1], tmp_path / "p.gguf", (), swapped)
    )
    assert_same_bits(older.run([picture()]).logits, seeing.run([picture()]).logits)


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_a_run_with_media_replays(cli, seeing, hearing, tmp_path, kind):
    model, name = (seeing, "a.png") if kind == "image" else (hearing, "a.wav")

    def write(seed):
        PIL.Image.fromarray(samples.noise_picture(40 + seed, 17)).save("a.png")
        soundfile.write("a.wav", samples.sound(1 + seed), 16_000)

    write(0)
    projector = shutil.copy(model._parts.projector.identity.path, "p.gguf")
    flags = ["--mmproj", projector, f"--{kind}", name, "--chat", "-p", "x", "-n", 3, "-t", 0]
    code, out, _ = cli(*flags, "--write-run-manifest", "m.json", prefix=("-m", model.path))
    medium = (ember.Image if kind == "image" else ember.Audio)(name)
    assert (code, out[:-1]) == (0, model.chat([{"role": "user", "content": [medium, "x"]}], 3).text)
    [entry] = json.loads((tmp_path / "m.json").read_text())["execution"]["media"]
    assert (entry["kind"], entry["sha256"]) == (kind, medium.sha256)
    assert cli("replay", "m.json", prefix=())[0] == 0

    rewrite(projector, tmp_path / "other.gguf", {"general.name": "other"})
    assert "projector.sha256" in cli("replay", "m.json", "--mmproj", "other.gguf", prefix=())[2]
    write(1)
    assert f"another {kind}" in cli("replay", "m.json", prefix=())[2]


def test_media_from_memory_and_rows_replay(seeing):
    image = picture()
    manifest = seeing.run([image, np.ones((2, 96)), image, "x"], record=True).manifest
    assert replay(manifest, media=[picture(), picture()])
    with pytest.raises(ember.EmberError, match="came from memory"):
        replay(manifest)


def test_what_does_not_fit(model, seeing, seeing_files, hearing, tmp_path):
    vision, narrow = seeing_files[1], samples.tiny_vision(tmp_path / "n.gguf", out=64)
    other = rewrite(vision, tmp_path / "o.gguf", {"clip.projector_type": "gemma3"})
    for message, call in {
        "rows of width 64, but llama reads rows of 96": lambda: ember.load(
            model.path, mmproj=narrow
        ),
        "unsupported projector type 'gemma3'": lambda: ember.load(model.path, mmproj=other),
        "is not a projector": lambda: ember.load(model.path, mmproj=model.path),
        "is a projector": lambda: ember.load(vision),
        "no tokens for <image>": lambda: ember.load(model.path, mmproj=vision).run([picture()]),
        "name its file as mmproj": lambda: model.run([picture()]),
        "is for audio": lambda: hearing.run([picture()]),
        "no audio encoder": lambda: seeing.run("x", ["audio.encoded"]),
        "must be . or 0 to 1": lambda: seeing.run("x", ["vision.2:heads"]),
        "nothing for that encoder": lambda: seeing.run("x", ["vision.encoded"]),
        "do not fit the context": lambda: hearing.run([clip(100)]),
        "must be an ember.Image": lambda: seeing.chat(
            [{"role": "user", "content": [{"type": "image"}]}]
        ),
    }.items():
        with pytest.raises(ember.EmberError, match=message):
            call()


def test_a_clips_placeholders_without_the_clip(hearing):
    tokens = hearing.tokenize(ember.Audio(np.zeros(100), 16_000))
    hearing.run([0, 0, *tokens])
    with pytest.raises(ember.EmberError, match="without the audio"):
        hearing.run(np.array(tokens))
