"""Reads the ways to name a model on huggingface.co, and picks a file by its quantization."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from ember.errors import EmberError

_REPO = r"\w[\w.-]*/\w[\w.-]*"
_REVISION = r"\w[\w.+/-]*"
_NAME = re.compile(rf"({_REPO})(?:@({_REVISION}))?(?::(.+?)(?:@({_REVISION})(?<!\.gguf))?)?")
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_PAGE = re.compile(rf"({_REPO})/(?:blob|resolve|tree|commit)/(refs/pr/\d+|[^/]+)(?:/(.+))?")
_URI = re.compile(rf"hf://(?:models/)?({_REPO})(?:@(refs/pr/\d+|[^/]+))?(?:/(.+))?")
_SPACE = re.compile(rf"(hf://|{_HOST.pattern})?spaces/(?={_REPO})", re.IGNORECASE)
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
# Heads that draft tokens for a model, and the statistics that it was quantized by. The letter case
# counts, as in llama.cpp: a file with "MTP-" in its name is a whole model.
_COMPANION = re.compile(r"(?:mtp|dflash|dspark|eagle3)-|imatrix")
_FORMS = "owner/repo, owner/repo:file.gguf or owner/repo:Q4_K_M, with any @revision after the repo"


class HubName(NamedTuple):
    """`revision` is None for the main branch. `file` is a GGUF's path or a quantization's name.

    The `repo` of a Space is spaces/owner/name.
    """

    repo: str
    revision: str | None = None
    file: str | None = None

    @property
    def is_space(self) -> bool:
        return self.repo.count("/") == 2

    @property
    def repo_id(self) -> str:
        return self.repo.partition("/")[2] if self.is_space else self.repo

    def __str__(self) -> str:
        revision, file = self.revision and f"@{self.revision}", self.file and f":{self.file}"
        return f"{self.repo}{revision or ''}{file or ''}"


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def parse_name(text: str) -> HubName | None:
    """The hub name in a text, or None if the text reads as a path, perhaps a mistyped one."""
    if host := _HOST.match(text):
        address, _, query = text[host.end() :].partition("#")[0].partition("?")
        match = _PAGE.fullmatch(address.rstrip("/")) or _NAME.fullmatch(address.rstrip("/"))
        if not match or address.startswith(("datasets/", "spaces/")):
            raise EmberError(f"{text} is not the address of a model or of one of its files")
        repo, revision, file = (part and unquote(part) for part in match.groups()[:3])
        file = file or parse_qs(query).get("show_file_info", [""])[0]
    elif match := _URI.fullmatch(text):
        repo, revision, file = (part and unquote(part) for part in match.groups())
    elif re.match(r"\w+://", text):
        raise EmberError(f"{text} is not on huggingface.co: download the file, and give its path")
    elif match := _NAME.fullmatch(text):
        repo, revision, file = match.groups()[:3]
        if repo.lower().endswith((".gguf", ".safetensors")):
            return None
    elif re.match(rf"{_REPO}[@:]", text) and "/" not in text.partition("/")[2]:
        raise EmberError(f"{text} is not a local path, and a name on the hub is {_FORMS}")
    else:
        return None
    if match.re is _NAME and match[4]:
        if revision:
            raise EmberError(f"{text} names two revisions")
        revision = match[4]
    parts = (part for each in (revision, file) if each for part in each.split("/"))
    if any(part in ("", ".", "..") for part in parts):
        raise EmberError(f"{text} is not a name on the hub: write {_FORMS}")
    return HubName(repo, None if revision == "main" else revision, file or None)


def parse_any_name(text: str) -> HubName | None:
    """As `parse_name`, but the repository may also be a Space."""
    if not (space := _SPACE.match(text)):
        return parse_name(text)
    name = parse_name((space[1] or "") + text[space.end() :])
    return name and name._replace(repo=f"spaces/{name.repo}")


def _base(file: str) -> str:
    return file.rpartition("/")[2]


def plainest(files: list[str]) -> list[str]:
    """The files without a companion's mark in their names, or else all of them.

    Such a mark may be a model's too, as in m-Q4_0-imatrix.gguf.
    """
    return [file for file in files if not _COMPANION.search(_base(file))] or files


def loadable(files: list[str], projectors: bool = False) -> list[str]:
    """The models among a repository's files, or its projectors. A split file counts once."""
    return sorted(
        file
        for file in files
        if is_gguf(file) and not _LATER_PART.search(file) and not _COMPANION.match(_base(file))
        if ("mmproj" in file.lower()) == projectors
    )


def with_quantization(files: list[str], tag: str) -> list[str]:
    """The files with this tag as a whole part of their names: F16 is no BF16, nor Q4_K Q4_K_M."""
    pattern = re.compile(rf"(?:^|[-./_]){re.escape(tag)}[-./]", re.IGNORECASE)
    return plainest(list(filter(pattern.search, files)))
