"""A run's config.toml: writing it, and reading it or a config file of the user's."""

import json
import os
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ember import Model, Site
from ember.api.access import parts_of
from ember.api.recording import describe_setting
from ember.convert.sources import source_of
from ember.errors import EmberError, as_path
from ember.formats.json_files import Json, read_json
from ember.formats.mapped_file import sha256_at
from ember.formats.recorded_paths import located, recorded_path
from ember.research.extraction.settings import Settings

_PATHS = ("model_path", "tokenizer_path", "input_jsonl_path")


def config_of(
    model: Model, samples: object, sites: list[Site], settings: Settings, is_edited: bool
) -> Json:
    """A run's config. Its `files` has each named file's hash, and `left_out` what it lacks."""
    described = describe_setting(parts_of(model), in_brief=True)
    weights, tokenizer = described["model"], described["tokenizer"]
    source, kind = source_of(weights["hub"]) if "hub" in weights else (weights["path"], None)
    corpus: Json = {"path": None}
    if isinstance(samples, str | os.PathLike):
        corpus = {"path": recorded_path(samples), "sha256": sha256_at(as_path(samples))}
    adapters = [adapter.describe() for adapter in model.adapters]
    lora = [[each.get("hub_name", each["path"]), each["strength"]] for each in adapters]
    hidden: Json = {}
    if settings.prompt_hashes_only:
        template = None if settings.only_field else settings.prompt_template
        hidden = {"prompt_template": template, "system": settings.system}
    absent = {"experiment": is_edited, "saes": model.saes}
    files = [weights, tokenizer, corpus, *adapters]
    return {
        "model_path": source,
        "type": kind,
        **({"lora": lora} if lora else {}),
        "architecture": model.info.architecture,
        "tokenizer_path": tokenizer["path"],
        "bos": tokenizer.get("bos"),
        "long_rope": described["runtime"].get("long_rope"),
        "backend": model.backend,
        "precision": model.precision,
        "input_jsonl_path": corpus["path"],
        "layers": [site.layer for site in sites if site.stage == "after_layer"],
        "sites": [str(site) for site in sites if site.stage != "after_layer"],
        "dtype": "f32",
        "output_format": "npy",
        **asdict(settings),
        **{key: None for key, text in hidden.items() if text},
        "left_out": [key for key, value in (absent | hidden).items() if value],
        "files": [{key: each[key] for key in ("path", "sha256")} for each in files if each["path"]],
    }


def as_toml(config: Json) -> str:
    return "".join(
        f"{key} = {_toml(value)}\n" for key, value in config.items() if value is not None
    )


def _toml(value: object) -> str:
    """A value as TOML. That has no null, so entries that are None are left out."""
    if isinstance(value, Mapping):
        pairs = (f"{_toml(str(k))} = {_toml(v)}" for k, v in value.items() if v is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(item) for item in value if item is not None) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def read_config(path: Path) -> Json:
    """The config, with its keys in lower case. A run's recorded paths lead to their files."""
    config: Json = {}
    for written, value in _parsed(path).items():
        if (key := written.strip().lower().replace("-", "_")) in config:
            raise EmberError(f"{path}: the key {key} stands twice, once as {written!r}")
        config[key] = value
    folder, manifest = path.resolve().parent, path.resolve().with_name("manifest.json")
    run = read_json(manifest) if path.name == "config.toml" and manifest.exists() else {}
    config["hashes"] = {}
    try:
        if "files" in config:
            _find_files(config, folder)
            if run:
                config.setdefault("output_dir", str(folder.parent if run["run_id"] else folder))
        elif "extraction_config" in run:
            _add_what_0_5_0_left_unsaid(config, run)
        config["left_out"] = list(map(str, config.get("left_out", ())))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EmberError(f"{path} or its manifest is damaged: {error!r}") from error
    return config


def _parsed(path: Path) -> Json:
    if path.suffix.lower() == ".json":
        return read_json(path)
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise EmberError(f"{path} is not TOML: {error}") from error


def _find_files(config: Json, folder: Path) -> None:
    """Turn the recorded paths into their files' paths. Others lead from the working folder.

    `hashes` gets those of each key's files, since another file may stand under the same name.
    """
    files = list(config.pop("files"))
    hashes = config["hashes"] = defaultdict[str, list[str]](list)

    def found(key: str, path: object) -> object:
        if (file := next((each for each in files if each["path"] == path), None)) is None:
            return path
        files.remove(file)  # Two files may have one name.
        hashes[key].append(file["sha256"])
        return str(located(file, folder).file)

    config |= {key: found(key, config[key]) for key in _PATHS if key in config}
    config["lora"] = [[found("lora", path), strength] for path, strength in config.get("lora", ())]


def _add_what_0_5_0_left_unsaid(config: Json, manifest: Json) -> None:
    config["left_out"] = [key for key in ("experiment", "saes") if manifest.get(key)]
    config.setdefault("long_rope", manifest["backend"].get("long_rope"))
    config.setdefault("stride", config.get("window"))
