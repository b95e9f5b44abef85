"""A JSON schema or a regular expression as a sampler step, checked and put in llguidance's form."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from ember.errors import EmberError, require_instance
from ember.extras import require
from ember.readings import is_first_reading

# Without this, llguidance allows only one spelling in tokens of any text that is certain to follow.
_OPENING = '%llguidance {"no_forcing": true}\nstart: '
# The JSON is kept to one line: where any white space is allowed, small models write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OTHER_KEYWORDS = frozenset(  # jsonschema has no separate check for these keywords.
    {"$schema", "$id", "$defs", "$anchor", "$dynamicAnchor", "$vocabulary", "$comment", "id"}
    | {"definitions", "then", "else", "minContains", "maxContains"}
    | {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema"}
    | {"discriminator", "example", "externalDocs", "xml", "markdownDescription", "enumNames"}
    | {"components", "enumDescriptions", "propertyOrdering", "version"}
)
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that act on one type only.
_KEYWORDS_OF = {
    "string": {"minLength", "maxLength", "pattern"},
    "number": _OF_NUMBERS,
    "integer": _OF_NUMBERS,
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties", "propertyNames"},
}


def llguidance() -> ModuleType:
    return require("llguidance", "constraints", "holding output to a schema or a pattern")


class Regex(NamedTuple):
    pattern: str

    @property
    def described(self) -> str:
        return "the regular expression"

    def grammar(self) -> str:
        # \d and \w are ASCII, as they are in a schema's patterns.
        return f"{_OPENING}/{llguidance().regex_to_lark(self.pattern, 'dw')}/"

    def fault_in(self, text: str) -> str | None:
        """A finished text never has a fault, since a regular expression is followed exactly."""
        return None


class JsonSchema(NamedTuple):
    # Kept as text: the output follows the order of its properties, and a manifest would sort them.
    schema: str

    @property
    def described(self) -> str:
        return "the JSON schema"

    def grammar(self) -> str:
        schema = json.loads(self.schema)
        if not is_first_reading():
            for each in list(_schemas_in(schema)):
                _name_implied_type(each)
        if isinstance(schema, dict):
            schema["x-guidance"] = _LAYOUT
        elif schema:  # The schema `true`, which allows anything.
            schema = {"x-guidance": _LAYOUT}
        return f"{_OPENING}%json {json.dumps(schema)}"

    def fault_in(self, text: str) -> str | None:
        """Why a finished text does not fit, or None. The grammar misses some faults.

        For example, it lets a key be written twice to make up `minProperties`.
        """
        import referencing

        schema = json.loads(self.schema)
        validator = _validator_for(schema)(schema, registry=referencing.Registry())
        try:
            return next((error.message for error in validator.iter_errors(json.loads(text))), None)
        except (ValueError, OverflowError, RecursionError) as error:
            return str(error)


Constraint = Regex | JsonSchema


def checked_regex(pattern: str) -> Regex:
    require_instance("a regular expression", pattern, str, "text")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise EmberError("the regular expression cannot be used: it ends in a lone backslash")
    _compile(step := Regex(pattern))
    return step


def checked_schema(given: Mapping[str, Any] | bool | str) -> JsonSchema:
    import jsonschema  # 0.1 s, which only users of schemas should pay.

    try:
        text = json.dumps(json.loads(given) if isinstance(given, str) else given, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise EmberError(f"a JSON schema must be a dict or JSON text: {error}") from None
    schema = json.loads(text)
    require_instance("a JSON schema", schema, dict | bool, "an object")  # type: ignore[arg-type]
    validator = _validator_for(schema)
    try:
        validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        where = error.json_path.removeprefix("$").removeprefix(".") or "the top level"
        raise EmberError(f"the JSON schema is wrong at {where}: {error.message:.300}") from None
    except RecursionError:
        raise EmberError("the JSON schema is nested too deeply") from None
    if isinstance(schema, dict) and "x-guidance" in schema:
        raise EmberError("the JSON schema has x-guidance, but ember sets those options itself")
    for each in () if is_first_reading() else _schemas_in(schema):
        _refuse_ignored_keywords(each, validator)
    _compile(step := JsonSchema(text))
    return step


def _validator_for(schema: Any) -> Any:
    from jsonschema import Draft202012Validator, validators

    names_draft = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    return validators.validator_for(schema if names_draft else {}, Draft202012Validator)


def _schemas_in(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and all those inside it, less `true` and `false`."""
    from referencing.jsonschema import DRAFT202012

    if isinstance(schema, list):  # The older drafts' `items`.
        for inner in schema:
            yield from _schemas_in(inner)
    elif isinstance(schema, dict):
        yield schema
        yield from _schemas_in([*DRAFT202012.subresources_of(schema)])
        with suppress(KeyError, TypeError, AttributeError):  # OpenAPI keeps its definitions here.
            yield from _schemas_in([*schema["components"]["schemas"].values()])


def _refuse_ignored_keywords(schema: dict[str, Any], validator: Any) -> None:
    """JSON Schema passes over a word that it does not know, or that is for another type."""
    known = {*_OTHER_KEYWORDS, *validator.VALIDATORS, *_validator_for({}).VALIDATORS}
    # With a schema as its value, either is a field's name.
    known -= {key for key in ("id", "version") if isinstance(schema.get(key), dict)}
    if schema.get("nullable") is False:
        known.add("nullable")
    for key in schema:
        if key not in known and not key.startswith("x-"):
            advice = 'Check the spelling. Fields go in "properties", and notes begin with "x-"'
            if key == "nullable":
                advice = 'Put "null" among the types, as in "type": ["string", "null"]'
            raise EmberError(
                f"the JSON schema has {key!r:.100}, which is no keyword and would constrain "
                f"nothing. {advice}"
            )
    if (named := schema.get("type")) is not None:
        types = [named] if isinstance(named, str) else named
        acting = {key for each in types for key in _KEYWORDS_OF.get(each, ())}
        acting.add("additionalProperties")  # Tools that make a schema strict put it everywhere.
        for kind, keywords in _KEYWORDS_OF.items():
            if idle := sorted(schema.keys() & keywords - acting):
                raise EmberError(
                    f"the JSON schema has {idle[0]!r} for the type {named!r}, where it would "
                    f"constrain nothing: that keyword is for the type {kind!r}"
                )


def _name_implied_type(schema: dict[str, Any]) -> None:
    """Without a type, `properties` and `required` would let any number or text through."""
    kinds = [kind for kind in _KEYWORDS_OF if schema.keys() & _KEYWORDS_OF[kind]]
    says_more = schema.keys() & {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
    if kinds and not says_more:
        schema["type"] = kinds


def _compile(step: Constraint) -> None:
    try:
        problem = llguidance().LLMatcher.validate_grammar(step.grammar())
    except UnicodeEncodeError:
        problem = "it is not valid Unicode"
    if problem:
        raise EmberError(f"{step.described} cannot be used: {in_one_line(problem)}")


def in_one_line(problem: str) -> str:
    """llguidance's message, less the listing of a grammar that the user never wrote."""
    if syntax := re.search(r"^error: (.*)", problem, re.MULTILINE):
        return syntax[1]
    cause = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", problem.partition("\n")[0])
    return re.sub(r"Enable 'coerce_one_of'.*", "Write anyOf", cause)[:300]
