"""Downloads from huggingface.co, into that library's own cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ember.errors import EmberError

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_repo_id(text: str) -> bool:
    """Whether this reads as `owner/repo`, and not as a mistyped path to a file."""
    return bool(_REPO_ID.fullmatch(text)) and not text.lower().endswith((".gguf", ".safetensors"))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # HTTP, proxy, disk and validation errors share no base class.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise EmberError(
            f"{what} is not a local path, and fetching it from huggingface.co failed: {reason:.300}"
        ) from error


def download(repo: str, name: str) -> Path:
    """One file. A cached copy is used as it is, so that a rerun reads the same bytes."""
    import huggingface_hub

    with _explained(f"{repo}:{name}"):
        cached = huggingface_hub.try_to_load_from_cache(repo, name)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repo, name)
        )


def download_matching(repo: str, patterns: list[str]) -> Path:
    """The folder that holds the repository's matching files."""
    import huggingface_hub

    with _explained(repo):
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns))
