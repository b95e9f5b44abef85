"""`--lora`, and the flags that hold output to a schema or a pattern."""

import json
import re
from pathlib import Path

import lora_cases as cases
import numpy as np
import pytest
from helpers import assert_same_bits

from ember.research import Extraction, compare

SCHEMA = '{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}'


@pytest.fixture
def lora(cli):
    return cases.write_case("llama", Path("lora"))


def test_adapters_are_applied_in_order_recorded_and_replayed(cli, model, lora):
    flags = "--lora-scaled", lora, "-0.5", "--lora", lora, "--write-run-manifest", "run.json"
    assert cli("-p", "the", *flags, "--dump-logits", "x.npy")[0] == 0
    tuned = model.with_adapter(lora, -0.5).with_adapter(lora)
    assert_same_bits(np.load("x.npy"), tuned.run("the").logits)
    recorded = json.loads(Path("run.json").read_text())["adapters"]
    assert [each["strength"] for each in recorded] == [-0.5, 1]
    lora.rename("moved")
    assert "name it with --lora" in cli("replay", "run.json", prefix=())[2]
    assert cli("replay", "run.json", "--lora", "moved", "--lora", "moved", prefix=())[0] == 0


def test_compare_takes_a_base_against_its_tuned_form(cli, model, lora):
    code, _, _ = cli("compare", model.path, "--lora", lora, "-p", "the", "--json", "c", prefix=())
    saved = json.loads(Path("c").read_text())
    assert (code, "adapters" in saved["reference"], "adapters" in saved["other"]) == (
        0,
        False,
        True,
    )
    assert saved["mean_kl"] == compare(model, model.with_adapter(lora), "the").mean_kl > 0


def test_an_extractions_config_brings_the_adapter_back(cli, model, lora):
    Path("texts.txt").write_text("the rain")
    flags = "--samples", "texts.txt", "--layers", 1, "--lora-scaled", lora, 2
    assert cli("--out", "a", *flags, prefix=("extract", "-m", model.path))[0] == 0
    assert cli("extract", "--config", "a/config.toml", "--out", "b", prefix=())[0] == 0
    expected = model.with_adapter(lora, 2).run("the rain", ["1:after_layer"])["1:after_layer"]
    assert_same_bits(np.array(Extraction("b")["1:after_layer"]), expected[-1:])


def test_output_fits_and_replays(cli):
    Path("schema.json").write_text(SCHEMA)
    for flags in (["--json-schema", SCHEMA], ["--json-schema-file", "schema.json"]):
        code, out, _ = cli("-p", "the", *flags, "--write-run-manifest", "run.json")
        assert (code, list(map(type, json.loads(out)))) == (0, [bool, bool])
        assert cli("replay", "run.json", prefix=())[0] == 0
    done = json.loads(cli("-p", "the", "--regex", r"\d{30}", "--json")[1])
    assert done["valid"]
    assert re.fullmatch(r"\d{30}", done["text"])


@pytest.mark.filterwarnings("default:the output is not valid")
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--regex", r"\d{30}", "-n", 3], 1, "must not be used: raise -n"),
        (["--regex", "(a"], 2, "unclosed group"),
        (["--regex", "a", "--json-schema", "{}"], 2, "not allowed with"),
        (["--json-schema", "schema.json"], 2, "--json-schema-file"),
        (["--lora-scaled", "lora", "strong"], 2, "strong"),
        (["--lora", "absent.gguf"], 1, "absent.gguf"),
        (["--lora", "lora", "--trace-out", "lora/adapter_config.json"], 1, "would overwrite"),
    ],
)
def test_mistakes(cli, lora, arguments, code, message):
    found, _, err = cli("-p", "the", *arguments)
    assert (found, message in err) == (code, True), err
