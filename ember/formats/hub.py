"""Downloads from huggingface.co, into that library's own cache.

That cache moves a branch on whenever any file of it is fetched. So ember notes the commit that
each name first gave, its pin, and keeps to it for as long as the file is in the cache.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ember.errors import EmberError, warn
from ember.formats.gguf_reader import GGUFFile, part_names
from ember.formats.hub_names import (
    HubName,
    is_gguf,
    loadable,
    parse_name,
    plainest,
    with_quantization,
)
from ember.formats.json_files import read_json, write_json
from ember.formats.mapped_file import hex_sha256
from ember.formats.remote_header import remote_header

HeaderCheck = Callable[[GGUFFile], None]

_IN_SNAPSHOT = re.compile(r".*/(models|spaces)--(.+?)--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.+))?")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_MOST_LISTED = 60
_NOTHING = "nothing"  # What a pin says of a repository that has no checkpoint.


def cache_folder() -> Path:
    """Where converted models and pins are kept."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("EMBER_CACHE") or Path(base, "ember")).expanduser()


def origin_of(path: Path) -> HubName | None:
    """The commit and the name of a file or snapshot in the download cache."""
    if not (match := _IN_SNAPSHOT.fullmatch(str(path.absolute()))):
        return None
    return HubName("/".join(match.groups()[:3]).removeprefix("models/"), match[4], match[5])


def _at(name: HubName) -> dict[str, Any]:
    kind = {"repo_type": "space"} if name.is_space else {}
    return kind | ({"revision": name.revision} if name.revision else {})


def _reason(name: HubName, error: BaseException) -> str:
    from huggingface_hub import errors

    for each in filter(None, (error, error.__cause__)):
        if isinstance(each, errors.GatedRepoError):
            return (
                f"the repository is gated. Accept its terms at https://huggingface.co/{name.repo}, "
                f"and then {_LOG_IN}"
            )
        if isinstance(each, errors.RepositoryNotFoundError):
            return f"there is no such repository, or it is private. If it is private, {_LOG_IN}"
        if isinstance(each, errors.RevisionNotFoundError):
            return f"the repository has no branch, tag or commit {name.revision or 'main'}"
        if isinstance(each, errors.RemoteEntryNotFoundError):
            return "the repository has no such file"
        if getattr(getattr(each, "response", None), "status_code", None) in (401, 403):
            return f"access is refused. With a token that may read this repository, {_LOG_IN}"
    return f"{' '.join(str(error).split()) or type(error).__name__:.300}"


@contextmanager
def _explained(name: HubName) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # HTTP, proxy, disk and validation errors share no base class.
        raise EmberError(
            f"{name} is not a local path, and fetching it from huggingface.co failed: "
            + _reason(name, error)
        ) from error


def cached(name: HubName) -> Path | None:
    """A file's path in the download cache, or None if it is not there."""
    import huggingface_hub

    with _explained(name):
        found = huggingface_hub.try_to_load_from_cache(name.repo_id, str(name.file), **_at(name))
    return Path(found) if isinstance(found, str) else None


def download(repo: str, file: str, revision: str | None = None) -> Path:
    """Download one file, unless the cache has a copy already."""
    name = HubName(repo, revision, file)
    return cached(name) or download_latest(name)


def download_latest(name: HubName) -> Path:
    """Download a file from the commit that its revision names now. Offline, the cache will do."""
    import huggingface_hub

    with _explained(name):
        return Path(huggingface_hub.hf_hub_download(name.repo_id, str(name.file), **_at(name)))


def download_matching(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the repository's matching files, and return the folder that holds them."""
    import huggingface_hub

    with _explained(name := HubName(repo, revision)):
        folder = huggingface_hub.snapshot_download(
            name.repo_id, allow_patterns=patterns, **_at(name)
        )
    return Path(folder)


def list_files(name: HubName) -> list[str]:
    import huggingface_hub

    with _explained(name):
        return huggingface_hub.list_repo_files(name.repo_id, **_at(name))


def _listed(files: list[str]) -> str:
    more = len(files) - _MOST_LISTED
    return ", ".join(files[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def refuse_gguf_repository(name: HubName) -> None:
    """If a repository that gave no checkpoint holds GGUF files, raise an error that lists them."""
    try:
        files = list_files(name)
    except EmberError:
        return
    if (models := loadable(files)) and not any(file.endswith(".safetensors") for file in files):
        example = name._replace(file=plainest(models)[0])
        raise EmberError(
            f"{name} holds GGUF files, and no checkpoint. Name one, as in {example}, or by its "
            f"quantization. It has {_listed(models)}"
        )


def _file_for_tag(name: HubName, projector: bool) -> str:
    files = loadable(list_files(name), projector)
    found = with_quantization(files, str(name.file))
    if len(found) == 1:
        return found[0]
    if found:
        raise EmberError(f"{name} fits several files. Name one of {_listed(found)}")
    if files:
        raise EmberError(f"{name} fits no file. The repository has {_listed(files)}")
    raise EmberError(
        f"{name} fits no file: the repository has no GGUF {'projector' if projector else 'model'}. "
        f"To convert a checkpoint, write {name._replace(file=None)}, and choose its type (--type)"
    )


def _pin_path(name: HubName, projector: bool) -> Path:
    is_tag = not is_gguf(str(name.file))
    key = f"{name.revision}:{str(name.file).upper()}:{projector}" if is_tag else str(name)
    return cache_folder() / name.repo / "pins" / f"{hex_sha256(key.encode())}.json"


def _gave(name: HubName, projector: bool = False) -> str:
    """What a name's pin says, or "" if it has none."""
    with suppress(EmberError):
        return str(read_json(_pin_path(name, projector)).get("gave"))
    return ""


def _write_pin(name: HubName, gave: str, projector: bool) -> None:
    path = _pin_path(name, projector)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"asked": str(name), "gave": gave})


def _pinned(name: HubName, projector: bool) -> HubName | None:
    """The commit and file that a name gave before, if that file is still in the cache."""
    with suppress(EmberError):
        exact = parse_name(_gave(name, projector))
        if exact and cached(exact):
            return exact
    return None


def _pin(name: HubName, exact: HubName, projector: bool) -> None:
    try:
        _write_pin(name, str(exact), projector)
    except (OSError, EmberError):
        folder = _pin_path(name, projector).parent
        warn(
            f"{name} is {exact} now, but may give other bytes later, since {folder} cannot be "
            "written. Name that revision, or set EMBER_CACHE to another folder"
        )


def is_only_checkpoint(name: HubName) -> bool:
    """Whether `repo:tag` names a repository without GGUF files, so that its tag is a type."""
    bare = name._replace(file=None)
    if gave := _gave(name):
        return gave == str(bare)
    with suppress(EmberError):  # The download that follows says what is wrong.
        if _pinned(name, projector=True):
            return False
        files = list_files(name)
        if "config.json" in files and not any(map(is_gguf, files)):
            _pin(name, bare, projector=False)
            return True
    return False


def was_fetched(name: HubName) -> bool:
    """Whether a repository, or a tag of it, has given a model before."""
    if not name.file or _gave(name) == str(name._replace(file=None)):
        return any((cache_folder() / name.repo).rglob("*.gguf"))
    return _pinned(name, projector=False) is not None


def has_checkpoint(name: HubName) -> bool:
    """Whether a repository has weights to convert. A "no" is pinned as a file would be."""
    from huggingface_hub import errors

    if _gave(name) == _NOTHING:
        return False
    try:
        files = list_files(name)
    except EmberError as error:
        if type(error.__cause__) is not errors.RepositoryNotFoundError:  # A gated one is there.
            raise
        files = []
    if not (found := any(file.endswith(".safetensors") for file in files)):
        with suppress(OSError, EmberError):
            _write_pin(name, _NOTHING, projector=False)
    return found


def download_pinned(name: HubName) -> Path:
    """Download one file, from the commit that its name first gave."""
    pinned = _pinned(name, projector=False)
    path = download(name.repo, str(name.file), (pinned or name).revision)
    if not pinned and (exact := origin_of(path) or name) != name:
        _pin(name, exact, projector=False)
    return path


def _alternatives(name: HubName, projector: bool) -> str:
    """What an error can add when a name gave no file."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}", "snapshots")
    held = loadable([str(origin_of(path)) for path in snapshots.rglob("*.gguf")], projector)
    return f". Downloaded earlier: {_listed(held)}" if held else ""


def _check_headers(name: HubName, check_first: HeaderCheck) -> None:
    """Check each part that is yet to be downloaded, since the first may hold no tensors at all."""
    if first := cached(name):
        name = origin_of(first) or name
    for number, file in enumerate(part_names(str(name.file))):
        if not cached(part := name._replace(file=file)) and (header := remote_header(part)):
            try:
                check = GGUFFile.require_known_types if number else check_first
                check(header)
            except EmberError as error:
                raise EmberError(f"{error}, so it was not downloaded") from error


def download_gguf(name: HubName, check: HeaderCheck, projector: bool = False) -> Path:
    """Download all parts of a GGUF file from one commit, and return the first part's path.

    `check` gets its header before the download, and raises if the file would be of no use.
    """
    file = str(name.file)
    try:
        if pinned := _pinned(name, projector):
            first = download(name.repo, str(pinned.file), pinned.revision)
        elif is_gguf(file):
            _check_headers(name, check)
            first = download(name.repo, file, name.revision)
        else:
            first = download_gguf(name._replace(file=_file_for_tag(name, projector)), check)
    except EmberError as error:
        added = "" if "Downloaded earlier" in str(error) else _alternatives(name, projector)
        raise EmberError(f"{error}{added}") from error
    exact = origin_of(first) or name
    if exact != name and not pinned:
        _pin(name, exact, projector)
    for part in part_names(str(exact.file))[1:]:
        download(name.repo, part, exact.revision)
    return first
