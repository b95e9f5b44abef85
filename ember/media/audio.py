"""A clip of sound, and Whisper's log-mel features of it."""

import io
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, whole_number
from ember.extras import require
from ember.formats.json_files import Json
from ember.formats.metadata import Metadata
from ember.formats.tensors import Floats, as_array
from ember.media.medium import Medium
from ember.readings import is_first_reading

_RATE = 16_000
_WINDOW, _HOP = 400, 160
_FRAMES = 3000  # in a piece: 30 seconds
_MAX_SECONDS = 3600
_LOUDEST = 16  # Lossy codecs and unit-variance noise overshoot 1, but not this far.
_RATES = range(1000, 768_001)


def _mel_filters(n_bins: int) -> NDArray[np.float64]:
    """The mel filters, [frequencies, n_bins].

    They are triangles of area 1, on Slaney's scale: linear to 1 kHz, then log.
    """
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(_RATE / 2 / 1000) / step, n_bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(_WINDOW, 1 / _RATE)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    filters: NDArray[np.float64] = np.maximum(triangles, 0) * 2 / (high - low)
    return filters


def _check_length(name: object, n_samples: int, rate: int) -> None:
    if rate not in _RATES:
        raise EmberError(f"{name} has a sample rate of {rate}, not one from 1,000 to 768,000")
    if n_samples > _MAX_SECONDS * rate:
        raise EmberError(f"{name} is longer than an hour: cut it into shorter clips")


class Audio(Medium):
    """A clip of sound, to use as a chunk of a prompt or in a chat message.

    Channels are averaged. The model hears the clip at 16 kHz, in pieces of 30 seconds. Files and
    other sample rates need the `audio` extra.

    Args:
        source: A WAV, FLAC, OGG or MP3 file. Or float samples from -1 to 1, [time] or [time,
            channels]. At most an hour.
        sample_rate: In hertz. Required with samples, and refused with a file.

    Attributes:
        path: The file, or None for samples.
        sha256: Of the file, or else of the samples at 16 kHz.
    """

    _tower = "audio"

    def __init__(
        self, source: str | os.PathLike[str] | ArrayLike, sample_rate: int | None = None
    ) -> None:
        super().__init__()
        if isinstance(source, str | os.PathLike):
            if sample_rate is not None:
                raise EmberError("a file has its own sample rate: leave out sample_rate")
            samples, rate = self._decoded(source)
        else:
            samples, rate = as_array("samples", source), whole_number("sample_rate", sample_rate, 1)
            if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or samples.shape[1:] > (32,):
                raise EmberError("samples must be floats from -1 to 1, [time] or [time, channels]")
            _check_length("the clip", len(samples), rate)
        if not samples.size or not np.isfinite(samples).all():
            raise EmberError(
                f"{self.path or 'the clip'} is empty, or has samples that are not finite"
            )
        if (peak := np.abs(samples).max()) > _LOUDEST and not is_first_reading():
            raise EmberError(
                f"{self.path or 'the clip'} reaches {peak:g}, where full scale is 1. If its "
                "samples count 16-bit steps, divide them by 32768"
            )
        self._samples: Floats = samples.reshape(len(samples), -1).mean(axis=1, dtype=np.float32)
        if rate != _RATE:
            soxr = require("soxr", "audio", "resampling")
            self._samples = soxr.resample(self._samples, rate, _RATE)
        if self.path is None:
            self._identify(self._samples)

    def __repr__(self) -> str:
        return f"<ember.Audio {self._name}, {len(self._samples) / _RATE:.1f} s>"

    def _decoded(self, path: str | os.PathLike[str]) -> tuple[NDArray[Any], int]:
        soundfile = require("soundfile", "audio", "an audio file")
        try:
            with soundfile.SoundFile(io.BytesIO(self._read(path))) as file:
                _check_length(path, file.frames, file.samplerate)
                blocks = file.blocks(1 << 16, dtype="float32", always_2d=True)
                mono = [block.mean(axis=1) for block in blocks]
                return np.concatenate(mono or [np.empty(0)]), file.samplerate
        except soundfile.SoundFileError as error:
            reason = getattr(error, "error_string", error)
            raise EmberError(
                f"cannot read {path}: {reason} Save it as WAV, FLAC, OGG or MP3"
            ) from error

    def _options(self) -> Json:
        return {}

    def _layout(self, keys: Metadata) -> list[str | None]:
        return [None] * max(1, math.ceil(len(self._samples) / (_FRAMES * _HOP)))

    def _pieces(self, keys: Metadata) -> Iterator[Floats]:
        n_pieces, filters = len(self._layout(keys)), _mel_filters(keys.integer("num_mel_bins"))
        whole = np.pad(self._samples, (0, n_pieces * _FRAMES * _HOP - len(self._samples)))
        padded = np.pad(whole, _WINDOW // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
        hann, pieces = np.hanning(_WINDOW + 1)[:-1], []
        for first in range(0, n_pieces * _FRAMES, _FRAMES):
            power = np.abs(np.fft.rfft(frames[first : first + _FRAMES] * hann)) ** 2
            pieces.append(np.log10(np.maximum(power @ filters, 1e-10)).astype(np.float32))
        floor = max(piece.max() for piece in pieces) - 8
        return ((np.maximum(piece, floor) + 4) / 4 for piece in pieces)
