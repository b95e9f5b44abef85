"""Finds the models that Ollama has pulled. It reads Ollama's folder, and asks no server."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ember.errors import EmberError
from ember.formats.json_files import Json, read_json

SCHEME = "ollama://"

_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # on Linux
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?:(?:(\w[\w.:-]*)/)?({_PART})/)?({_PART})(?::({_PART}))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_KIND = "application/vnd.ollama.image."
# A draft model changes no result, and `params` are defaults for sampling, which ember's calls name.
_KINDS = {"model", "adapter", "projector", "template", "prompt", "system", "messages"}
_KINDS |= {"draft", "params", "license", "embed"}
_MOST_LISTED = 12


class OllamaName(NamedTuple):
    """The parts of a model's name, which are also the folders and the file of its manifest."""

    host: str
    namespace: str
    model: str
    tag: str

    def __str__(self) -> str:
        """The name as `ollama list` shows it."""
        first = 0 if self.host != _HOST else 1 if self.namespace != _NAMESPACE else 2
        return f"{'/'.join(self[first:3])}:{self.tag}"

    def folded(self) -> list[str]:
        return [part.lower() for part in self]


class OllamaChats(NamedTuple):
    """What Ollama does to a model's chats from outside its GGUF file.

    ember does none of it, so that the file and the messages alone decide a chat's tokens.
    """

    name: str
    has_format: bool
    system: str
    has_messages: bool

    def refuse_format(self, file: Path) -> None:
        """Refuse a chat that Ollama would format itself. Call this if the file has no template."""
        if self.has_format:
            raise EmberError(
                f"Ollama formats the chats of {self.name} in Go, and its file has no Jinja "
                "template. Give a plain prompt, or load a GGUF of this model from the hub, or add "
                "its publisher's template: `gguf-new-metadata --chat-template-file "
                f"chat_template.jinja {file} model.gguf`"
            )

    def refuse_additions(
        self, file: Path, has_own_system: bool, render: Callable[[list[Json]], str]
    ) -> None:
        """Refuse a chat that Ollama would add to, unless the template writes the same by itself."""
        if self.has_messages:
            raise EmberError(
                f"Ollama begins each chat of {self.name} with stored messages: load {file}, and "
                "put them in the chat. `ollama show --modelfile` lists them, and any adapter"
            )
        if has_own_system or not self.system:
            return
        question = {"role": "user", "content": "Hi"}
        with suppress(EmberError):
            if render([{"role": "system", "content": self.system}, question]) == render([question]):
                return
        raise EmberError(
            f"Ollama gives {self.name} the system prompt {self.system!r}: begin the chat with that "
            "system message (--system), or with another"
        )


class Pulled(NamedTuple):
    model: Path
    adapters: list[Path]
    projectors: list[Path]
    chats: OllamaChats


def parse_name(text: str) -> OllamaName | None:
    if match := _NAME.fullmatch(text.removeprefix(SCHEME)):
        return OllamaName(match[1] or _HOST, match[2] or _NAMESPACE, match[3], match[4] or _TAG)
    if text.startswith(SCHEME):
        raise EmberError(f"{text} is not a name of Ollama's: write {SCHEME}[user/]model[:tag]")
    return None


def _folders() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    own = Path(os.path.expanduser(chosen or "~/.ollama/models"))  # noqa: PTH111 (Path's may raise)
    return [own] if chosen else [own, _SERVICE_FOLDER]


def _manifests(*folders: Path) -> dict[Path, OllamaName]:
    found = {}
    for folder in folders or _folders():
        with suppress(OSError):
            for path in sorted(folder.glob("manifests/*/*/*/[!.]*")):
                found[path] = OllamaName(*path.parts[-4:])
    return found


def manifests_of(name: OllamaName) -> list[Path]:
    """A name's manifests. Letter case counts only between names that differ in nothing else."""
    fitting = {path: own for path, own in _manifests().items() if own.folded() == name.folded()}
    return [path for path, own in fitting.items() if own == name] or list(fitting)


def other_tags(name: OllamaName) -> list[str]:
    return [str(own) for own in _manifests().values() if own.folded()[:3] == name.folded()[:3]]


def is_in_use() -> bool:
    return any(map(os.path.lexists, (*_folders(), _SERVICE_FOLDER.parents[1])))


def _is_closed(folder: Path) -> bool:
    """The Linux service's folder may be open only to the group `ollama`."""
    try:
        os.scandir(folder / "manifests").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def not_pulled(name: OllamaName) -> str:
    import difflib

    names = sorted(set(map(str, _manifests().values())))
    near = [own for own in names if name.model.lower() in own.rpartition(":")[0].lower()]
    near = near or difflib.get_close_matches(str(name), names, _MOST_LISTED) or names
    more = f" and {len(near) - _MOST_LISTED} more" if len(near) > _MOST_LISTED else ""
    has = f" It has {', '.join(near[:_MOST_LISTED])}{more}." if near else ""
    closed = [f" You may not read {folder}." for folder in _folders() if _is_closed(folder)]
    return (
        f"Ollama has no {name} in {' or '.join(map(str, _folders()))}.{has}{''.join(closed)} Run "
        f"`ollama pull {name}`, or set OLLAMA_MODELS to the folder that has it"
    )


class _Manifest:
    def __init__(self, path: Path) -> None:
        self.path, self.name, self._keys = path, OllamaName(*path.parts[-4:]), read_json(path)
        #: The digests of each kind of layer.
        self.layers: dict[str, list[str]] = {}
        try:
            for layer in self._keys.get("layers") or ():
                kind = layer["mediaType"].removeprefix(_KIND)
                self.layers.setdefault(kind, []).append(layer["digest"])
            self._config = self._keys.get("config", {}).get("digest")
        except (KeyError, TypeError, AttributeError):
            raise self.error(f"has a damaged manifest, {path}: pull it again") from None

    def error(self, problem: str) -> EmberError:
        return EmberError(f"Ollama's {self.name} {problem}")

    def _blob(self, digest: object) -> Path:
        if not (match := _DIGEST.fullmatch(str(digest))):
            raise self.error(f"has the damaged digest {digest!r:.100} in {self.path}")
        if not os.path.isfile(path := _blob_in(self.path.parents[4], match[1])):  # noqa: PTH113
            raise self.error(f"lacks the file {path}: run `ollama pull {self.name}`")
        return path

    def blobs(self, kind: str) -> list[Path]:
        return list(map(self._blob, self.layers.get(kind, ())))

    def text(self, *kinds: str) -> str:
        """The text of the last layer of these kinds, which is the one that Ollama uses."""
        paths = [path for kind in kinds for path in self.blobs(kind)]
        try:
            return paths[-1].read_bytes().decode(errors="replace") if paths else ""
        except OSError as error:
            raise self.error(f"cannot be read at {paths[-1]}: {error.strerror}") from error

    def config(self) -> Json:
        return read_json(self._blob(self._config)) if self._config else {}


def _blob_in(folder: Path, sha256: str) -> Path:
    return folder.absolute() / "blobs" / f"sha256-{sha256}"


def open_pulled(name: OllamaName) -> Pulled:
    """The files of a model, which is refused if Ollama would run more than ember knows of."""
    if not (paths := manifests_of(name)):
        raise EmberError(not_pulled(name))
    manifest, *others = map(_Manifest, paths)
    if other := next((each for each in others if each.layers != manifest.layers), None):
        raise EmberError(
            f"{name} is one model in {manifest.path}, and another in {other.path}: set "
            "OLLAMA_MODELS to one folder, and keep to the name's letter case"
        )
    config = manifest.config()
    if config.get("remote_host") or config.get("remote_model"):
        raise manifest.error("runs on a remote server, so its weights are not on this machine")
    if "tensor" in manifest.layers or config.get("model_format") == "safetensors":
        raise manifest.error("is stored as safetensors, for MLX: pull a tag that is a GGUF file")
    if unknown := sorted(manifest.layers.keys() - _KINDS):
        raise manifest.error(f"has a layer of the kind {unknown[0]!r:.100}, which ember lacks")
    if len(models := manifest.blobs("model")) != 1:
        raise manifest.error(f"has {len(models)} model files, and ember needs exactly one")
    template = "".join(manifest.text("prompt", "template").split())
    chats = OllamaChats(
        str(manifest.name),
        has_format=bool(config.get("renderer")) or template not in ("", "{{.Prompt}}"),
        system=manifest.text("system"),
        has_messages=manifest.text("messages").strip() not in ("", "[]", "null"),
    )
    return Pulled(models[0], manifest.blobs("adapter"), manifest.blobs("projector"), chats)


def blobs_with_hash(sha256: str) -> list[Path]:
    """Where Ollama would keep a file."""
    is_a_hash = _DIGEST.fullmatch(f"sha256:{sha256}")
    return [_blob_in(folder, sha256) for folder in _folders()] if is_a_hash else []


def name_of(blob: Path) -> str | None:
    """A name under which Ollama runs this file and no adapter. Of several, the most lasting."""
    if blob.parent.name != "blobs" or not (digest := _DIGEST.fullmatch(blob.name)):
        return None
    ranked = []
    for path, name in _manifests(blob.parents[1]).items():
        with suppress(EmberError):
            layers = _Manifest(path).layers
            if layers.get("model") == [f"sha256:{digest[1]}"] and "adapter" not in layers:
                ranked.append(("system" in layers, name.tag == _TAG, len(str(name)), str(name)))
    return min(ranked)[-1] if ranked else None
