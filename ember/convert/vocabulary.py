"""Writes a checkpoint's tokenizer as GGUF keys."""

import re
import sys
from pathlib import Path

from gguf import GGUFWriter

from ember.convert.tokenizer_check import encodes_alike
from ember.convert.tokenizer_files import read_if_there, read_settings, read_tokenizer, spelling
from ember.errors import EmberError
from ember.formats.json_files import Json, read_json
from ember.formats.metadata import Metadata
from ember.formats.tokenizer_json import TokenizerJson
from ember.formats.vocabulary import CARRIED_KEY, TokenType, Vocabulary, read_vocabulary


def write_vocabulary(writer: GGUFWriter, folder: Path, config: Json, vocab_size: int) -> None:
    if not (folder / "tokenizer.json").exists():
        print(
            f"ember: {folder} has no tokenizer.json: the file will take ids only", file=sys.stderr
        )
        writer.add_tokenizer_model("none")
        return
    settings = read_settings(folder)
    parsed = read_tokenizer(folder, settings, vocab_size)
    _write_tokens(writer, parsed)
    _write_roles(writer, parsed, settings, config)
    _write_templates(writer, folder, settings)
    written = _read_back(writer, folder)
    _write_generation_rules(writer, written, folder, config)
    if not encodes_alike(written, writer.arch, parsed):
        writer.add_string(CARRIED_KEY, parsed.encoder.to_str())


def _read_back(writer: GGUFWriter, folder: Path) -> Vocabulary:
    values = {key: stored.value for key, stored in writer.kv_data[0].items()}
    return read_vocabulary(Metadata(values, str(folder)))


def _write_generation_rules(
    writer: GGUFWriter, written: Vocabulary, folder: Path, config: Json
) -> None:
    """As in transformers, generation_config.json takes the place of config.json's settings."""
    settings = read_if_there(folder / "generation_config.json") or config

    def ids(key: str) -> list[int]:
        value = settings.get(key)
        listed = value if isinstance(value, list) else [value]
        return [i for i in listed if type(i) is int and 0 <= i < len(written.tokens)]

    if not written.end_ids.issuperset(ends := ids("eos_token_id")):
        writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    writer.add_array("tokenizer.ggml.suppress_tokens", ids("suppress_tokens"))


def _write_tokens(writer: GGUFWriter, parsed: TokenizerJson) -> None:
    model, tokens = parsed.spec["model"], parsed.tokens
    if model["type"] != "BPE" or not (parsed.byte_level or model["byte_fallback"]):
        raise EmberError(f"{parsed.path} is not byte-level or byte-fallback BPE, as GGUF needs")
    merges = [" ".join(pair) for pair in model["merges"]]
    if parsed.byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(parsed.pre_tokenizer_name(writer.arch))
        writer.add_token_merges(merges)
    else:
        if writer.arch == "gemma4":
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges(merges)
        else:
            writer.add_tokenizer_model("llama")
            # Added tokens are matched in the raw text, where a space is still a space.
            tokens = [
                token.replace("\u2581", " ") if kind == TokenType.USER_DEFINED else token
                for token, kind in zip(tokens, parsed.types, strict=True)
            ]
        # SentencePiece ranks tokens and not merges: a token scores by its earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(parsed.add_space_prefix)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in parsed.types])


def _write_roles(writer: GGUFWriter, parsed: TokenizerJson, settings: Json, config: Json) -> None:
    ids = {}
    for role in ("bos", "eos", "unk", "pad"):
        named = spelling(settings.get(f"{role}_token"))
        token = parsed.encoder.token_to_id(named) if named else config.get(f"{role}_token_id")
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and 0 <= token < len(parsed.tokens):
            ids[role] = token
    before, after = parsed.frame()
    named_otherwise = (
        "bos" in ids and spelling(settings.get("bos_token")) and before != [ids["bos"]]
    )
    if len(before) > 1 or (before and named_otherwise):
        raise EmberError(
            f"{parsed.path} puts the ids {before} before every text, "
            "where GGUF has room only for the bos_token"
        )
    if before:
        ids["bos"] = before[0]
    # Either file may ask for a BOS, as in llama.cpp. transformers 5 hears only tokenizer.json.
    adds_bos = bool(before or settings.get("add_bos_token")) and "bos" in ids
    for role, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        if role in ids:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", ids[role])
    writer.add_add_bos_token(adds_bos)
    if after:
        writer.add_add_eos_token(True)


def _write_templates(writer: GGUFWriter, folder: Path, settings: Json) -> None:
    """As in transformers, files of their own take the place of tokenizer_config.json's."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    templates = {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    listed = settings.get("chat_template")
    if not listed and (folder / "chat_template.json").exists():  # Processors kept it there.
        listed = read_json(folder / "chat_template.json").get("chat_template")
    if listed and not templates:
        entries = [{"name": "default", "template": listed}] if isinstance(listed, str) else listed
        templates = {entry["name"]: entry["template"] for entry in entries}
    # The gguf package would list the names in an order that changes from run to run.
    default = templates.pop("default", "")
    named = {re.sub("[^A-Za-z0-9]", "_", name): templates[name] for name in sorted(templates)}
    for name, template in named.items():
        writer.add_string(f"tokenizer.chat_template.{name}", template)
    writer.add_array("tokenizer.chat_templates", list(named))
    writer.add_string("tokenizer.chat_template", default)
