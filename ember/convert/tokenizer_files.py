"""Reads a checkpoint's tokenizer: tokenizer.json, and what the files beside it add."""

import json
from dataclasses import replace
from pathlib import Path

from tokenizers import AddedToken

from ember.errors import EmberError
from ember.formats.encoders import SPACE_MARK
from ember.formats.json_files import Json, read_json
from ember.formats.tokenizer_json import TokenizerJson, parse_encoder, read_tokenizer_json

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_if_there(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def read_settings(folder: Path) -> Json:
    """Read tokenizer_config.json. Before it listed the added tokens, another file overrode it."""
    settings = read_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | read_if_there(folder / "special_tokens_map.json")


def spelling(token: object) -> str | None:
    """The settings give a token as its text, or as a table of that and its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def read_tokenizer(folder: Path, settings: Json, vocab_size: int) -> TokenizerJson:
    """As in transformers, the tokens that the settings name are added to tokenizer.json's."""
    parsed = read_tokenizer_json(folder / "tokenizer.json", vocab_size)
    try:
        more = _more_tokens(parsed, folder, settings)
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise EmberError(f"{folder} lists added tokens that cannot be read: {error!r}") from error
    parsed = read_tokenizer_json(parsed.path, vocab_size, more) if more else parsed
    return _with_spaces_of(settings, parsed)


def _added(token: Json) -> AddedToken:
    return AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})


def _more_tokens(parsed: TokenizerJson, folder: Path, settings: Json) -> list[AddedToken]:
    named = [settings.get(f"{role}_token") for role in _ROLES]
    named += [token for key, token in settings.items() if key.endswith("_token")]
    others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named += others.values() if isinstance(others, dict) else others
    special = {text: token for token in named if (text := spelling(token))}

    known = {token.content: token for token in parsed.encoder.get_added_tokens_decoder().values()}
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        listed = {
            i: {"content": text, "special": text in special}
            for text, i in read_if_there(folder / "added_tokens.json").items()
            if text not in known
        }
    tokens = [_added(listed[i]) for i in sorted(listed, key=int)]
    more = {t.content: t for t in tokens if repr(t) != repr(known.get(t.content))}
    for text, token in special.items():
        if text not in known and text not in more:
            flags = token if isinstance(token, dict) else {"content": text}
            more[text] = _added(flags | {"special": True})
    return list(more.values())


def _with_spaces_of(settings: Json, parsed: TokenizerJson) -> TokenizerJson:
    """For a few classes, two settings overrule tokenizer.json's steps, as in transformers."""
    name, adds = str(settings.get("tokenizer_class")), settings.get("add_prefix_space")
    if adds and name.startswith(("GPT2", "Qwen2")):
        raise EmberError(
            "tokenizer_config.json has add_prefix_space, which GGUF cannot record for this "
            "tokenizer. Set it to false, and begin your texts with a space"
        )
    if not name.startswith("Llama") or parsed.byte_level:
        return parsed
    legacy, steps = settings.get("legacy"), parsed.steps("pre_tokenizer")
    is_legacy = not any(step.get("prepend_scheme") == "first" for step in steps)
    if adds in (None, parsed.add_space_prefix) and (
        not parsed.add_space_prefix or legacy in (None, is_legacy)
    ):
        return parsed
    scheme = "never" if adds is False else "always" if legacy else "first"
    step = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme}
    spec = parsed.spec | {"normalizer": None, "pre_tokenizer": step | {"split": False}}
    return replace(parsed, spec=spec, encoder=parse_encoder(json.dumps(spec).encode(), parsed.path))
