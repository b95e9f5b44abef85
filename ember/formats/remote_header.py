"""Reads the header of a GGUF file on huggingface.co, and little more of it."""

import tempfile
from contextlib import suppress
from pathlib import Path

from ember.formats.gguf_reader import EndsInHeader, GGUFFile, read_header
from ember.formats.hub_names import HubName
from ember.formats.mapped_file import MappedFile

# A header does not say how long it is. With a vocabulary it has 2 to 16 MB, and without, a few kB.
_FIRST_BYTES = 1 << 16
_GROWTH = 4


def remote_header(name: HubName) -> GGUFFile | None:
    """A file's metadata and its list of tensors, without their data.

    None if that cannot be had. The download then meets the same obstacle, and explains it.
    """
    held, size = b"", _FIRST_BYTES
    with tempfile.TemporaryDirectory() as folder:
        while True:
            try:
                held = _extended(name, held, size)
            except Exception:  # HTTP, proxy and validation errors share no base class.
                return None
            (path := Path(folder, str(size))).write_bytes(held)
            with suppress(EndsInHeader):
                return read_header(MappedFile(path, shown_as=Path(str(name))))
            if len(held) < size:
                return None
            size *= _GROWTH


def _extended(name: HubName, held: bytes, size: int) -> bytes:
    """The file's first `size` bytes or all that it has, given those `held` already."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(name.repo, str(name.file), revision=name.revision)
    headers = build_hf_headers() | {
        "Range": f"bytes={len(held)}-{size - 1}",
        "Accept-Encoding": "identity",
    }
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        response.raise_for_status()
        # A mirror may ignore the range, and send the file from its start.
        data = bytearray(held if response.status_code == 206 else b"")
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= size:
                break
    return bytes(data[:size])
