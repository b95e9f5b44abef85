import sys

import numpy as np
import PIL.Image
import pytest
import samples
import soundfile

import ember
from ember.readings import as_recorded

PIXELS = samples.noise_picture(5, 3)


def read(path, picture, **options):
    picture.save(path, **options)
    return np.asarray(ember.Image(path)._picture)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation(tmp_path, orientation, turns):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    actual = read(tmp_path / "a.png", PIL.Image.fromarray(PIXELS), exif=exif)
    np.testing.assert_array_equal(actual, np.rot90(PIXELS, turns))


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected"),
    [
        ("RGBA", (200, 0, 0, 0), "a.png", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "a.png", {}, (204, 204, 255)),
        ("LA", (0, 51), "a.png", {}, (204, 204, 204)),
        ("P", 0, "a.gif", {"transparency": 0}, (255, 255, 255)),
        ("L", 77, "a.png", {}, (77, 77, 77)),
        ("I;16", 77 * 257, "a.png", {}, (77, 77, 77)),
        ("1", 1, "a.bmp", {}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "a.tif", {}, (255, 0, 0)),
        ("CMYK", (255, 0, 255, 0), "a.jpg", {}, (0, 255, 0)),
    ],
)
def test_colour_modes(tmp_path, mode, colour, name, options, expected):
    actual = read(tmp_path / name, PIL.Image.new(mode, (8, 8), colour), **options)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, (8, 8, 3)), atol=1)


@pytest.mark.parametrize(
    ("name", "rate"), [("a.wav", 8000), ("a.wav", 16_000), ("a.flac", 44_100), ("a.wav", 48_000)]
)
@pytest.mark.parametrize("stereo", [False, True])
def test_any_rate_gives_the_same_sound(tmp_path, name, rate, stereo):
    mono = samples.sound(0.5, rate)
    soundfile.write(tmp_path / name, np.outer(mono, [1.2, 0.8]) if stereo else mono, rate)
    np.testing.assert_allclose(ember.Audio(tmp_path / name)._samples, samples.sound(0.5), atol=1e-3)


def test_bad_media(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.png").write_text("<html>")
    PIL.Image.fromarray(samples.noise_picture(99, 99)).save("cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:999])
    PIL.Image.new("1", (10_000, 9000)).save("huge.png")
    soundfile.write("empty.wav", np.empty(0), 16_000)
    soundfile.write("long.flac", np.zeros(3601 * 1000), 1000)
    with (tmp_path / "big.wav").open("wb") as file:
        file.truncate(2**30 + 1)
    for kind, arguments, message in [
        (ember.Image, ["none.png"], "cannot read none.png"),
        (ember.Image, ["page.png"], "not an image"),
        (ember.Image, ["cut.png"], "truncated"),
        (ember.Image, ["huge.png"], "10000 x 9000 pixels"),
        (ember.Image, [PIXELS / 255], "uint8"),
        (ember.Audio, ["page.png"], "Save it as WAV"),
        (ember.Audio, ["empty.wav"], "empty"),
        (ember.Audio, ["long.flac"], "longer than an hour"),
        (ember.Audio, ["big.wav"], "larger than 1 GiB"),
        (ember.Audio, [np.zeros(9)], "sample_rate"),
        (ember.Audio, [np.zeros((2, 999)), 16_000], r"\[time, channels\]"),
        (ember.Audio, [np.full(9, np.nan), 16_000], "not finite"),
    ]:
        with pytest.raises(ember.EmberError, match=message):
            kind(*arguments)


@pytest.mark.parametrize(
    ("module", "kind", "extra"),
    [("PIL.Image", ember.Image, "image"), ("soundfile", ember.Audio, "audio")],
)
def test_a_missing_extra(monkeypatch, module, kind, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ember.EmberError, match=f"`{extra}` extra"):
        kind("file")


def test_16_bit_grey_with_a_transparent_value(tmp_path):
    picture = PIL.Image.fromarray(np.array([[77 * 257, 77 * 257 + 1, 77]], np.uint16))
    actual = read(tmp_path / "a.png", picture, transparency=77 * 257)
    assert actual[0, :, 0].tolist() == [255, 77, 0]


def test_mode_i_is_as_pillow_shows_it(tmp_path):
    picture = PIL.Image.fromarray(np.array([[-5, 77, 255]], np.int32))
    np.testing.assert_array_equal(ember.Image(picture)._picture, picture.convert("RGB"))
    np.testing.assert_array_equal(read(tmp_path / "a.tif", picture), picture.convert("RGB"))
    picture.putpixel((0, 0), 300)
    with pytest.raises(ember.EmberError, match="I;16"):
        ember.Image(picture)
    with as_recorded({}):
        np.testing.assert_array_equal(ember.Image(picture)._picture, picture.convert("RGB"))


def test_a_16_bit_pgm_is_scaled(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 1 1 65535 " + bytes([77, 77]))
    assert ember.Image(tmp_path / "a.pgm")._picture.getpixel((0, 0)) == (77, 77, 77)


def test_floats_that_count_16_bit_steps():
    with pytest.raises(ember.EmberError, match="32768"):
        ember.Audio(np.full(100, 9000.0), 16_000)
    with as_recorded({}):
        assert ember.Audio(np.full(100, 9000.0), 16_000)._samples[0] == 9000
