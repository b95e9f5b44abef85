"""Finds the adapter that an argument names, and reads it for a model."""

import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ember.convert.sources import Source, hub_name
from ember.errors import EmberError, as_path
from ember.formats import hub
from ember.formats.hub_names import HubName, is_gguf
from ember.formats.lora.adapter import Adapter
from ember.formats.lora.gguf_adapter import check_adapter_header, read_gguf_adapter
from ember.formats.lora.peft_config import CONFIG_NAME, WEIGHTS_NAME, PeftConfig
from ember.plan.plan import Plan

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PACKAGING = re.compile(r"(gguf|hf|unsloth|bnb|[48]bit|b?f16|f32|(ud)?i?q\d\w*)+$")


def find_adapter(source: Source, architecture: str) -> Path:
    """The path of a GGUF adapter or a PEFT folder. A file inside such a folder stands for it."""
    if name := hub_name(source):
        if is_gguf(name.file or ""):
            return hub.download_gguf(name, partial(check_adapter_header, architecture=architecture))
        return _download_folder(name)
    path = Path(os.path.expanduser(as_path(source))).absolute()  # noqa: PTH111 (as in find_model)
    is_a_part = path.name in (CONFIG_NAME, WEIGHTS_NAME, "adapter_model.bin")
    return path.parent if is_a_part else path


def _download_folder(name: HubName) -> Path:
    folder = Path(name.file or "")
    if folder.name in (CONFIG_NAME, WEIGHTS_NAME):
        folder = folder.parent
    config = hub.download_pinned(name._replace(file=str(folder / CONFIG_NAME)))
    PeftConfig(config)  # It refuses what ember cannot apply, before the weights come.
    hub.download(name.repo, str(folder / WEIGHTS_NAME), (hub.origin_of(config) or name).revision)
    return config.parent


def read_adapter(path: Path, strength: float, plan: Plan) -> Adapter:
    if not os.path.isdir(path):  # noqa: PTH112 (Path's own raises on a name that is too long)
        return read_gguf_adapter(path, strength, plan.info.architecture)
    from ember.convert.peft import read_peft_adapter  # It imports gguf, which takes 0.1 s.

    return read_peft_adapter(path, strength, plan)


def check_base(adapter: Adapter, model: Path, model_name: str) -> None:
    """Refuse an adapter whose base has none of this model's names.

    Only the names can tell, since a base and its fine-tunes have the same shapes.
    """
    said, origin = adapter.base_name, hub.origin_of(model)
    own = [_bare(name) for name in (model_name, model.stem, origin.repo if origin else "")]
    if _REPOSITORY.fullmatch(said) and not any(name.endswith(_bare(said)) for name in own):
        raise EmberError(
            f"{adapter.path} was trained on {said}, but this model is named {model_name!r}. Load "
            "that model, or give any_base=True (--lora-any-base) for this one"
        )


def _bare(name: str) -> str:
    """A model's name, less its owner, its punctuation and how it is stored."""
    letters = re.sub(r"[\W_]", "", name.rpartition("/")[2].lower())
    return _PACKAGING.sub("", letters).removeprefix("meta")  # Llama 3 is published both ways.


class AdapterHandle(NamedTuple):
    """What another process needs to read the same adapter, and to know that it did."""

    path: Path
    strength: float
    fingerprint: str

    def open(self, plan: Plan, who: str) -> Adapter:
        try:
            adapter = read_adapter(self.path, self.strength, plan)
        except EmberError as error:
            raise EmberError(f"{who} needs the adapter at the same path: {error}") from error
        if adapter.fingerprint != self.fingerprint:
            raise EmberError(f"{who} has another adapter at {self.path}")
        return adapter
