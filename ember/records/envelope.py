"""The parts of a result file that are the same for every job, as msgspec checks them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.records.schema import Closed, Index, array_type, file_type

Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Meta(ge=1, le=2**31)]
_NOT_EMPTY = Meta(min_length=1)
_Rows: Any = array_type("float32", 2)
_Direction: Any = array_type("float64", 1)
_Info: Any = file_type(ModelInfo)
_Site: Any = file_type(Site)
#: For each kind of measure, and each kind of step that has no site, the keys that it must have.
_MEASURES = {
    **dict.fromkeys(("logit_difference", "probability_difference"), ("right", "wrong")),
    **{"log_probability": ("answer",), "loss": (), "kl_divergence": (), "code": ("name",)},
    "mean_logit": ("positions",),
    "activation": ("site", "index", "positions"),
    "projection": ("site", "direction", "positions"),
}
_STEPS = {"code": ("name",), "zero-layer-output": ("layer", "stage")}


def _require(struct: Struct, keys: tuple[str, ...]) -> None:
    if missing := [key for key in keys if getattr(struct, key) is UNSET]:
        raise ValueError(f"Object missing required field `{missing[0]}`")


class Media(Closed):
    """The embedding rows that were read in place of some tokens' own, for each image or clip."""

    positions: Annotated[list[Annotated[list[Index], _NOT_EMPTY]], _NOT_EMPTY]
    rows: _Rows


class Message(Closed):
    """The positions of a message's tokens, as pairs of a start and a stop."""

    role: str
    text: list[tuple[Index, Index]]
    thought: list[tuple[Index, Index]]
    answer: list[tuple[Index, Index]]


class Turns(Closed):
    """Where a chat's messages are among its ids. A prompt has them if a `Role` was used on it."""

    messages: list[Message]
    ending: Literal["new", "continued", "closed"]


class Prompt(Closed):
    text: str
    ids: Annotated[list[Index], _NOT_EMPTY]
    media: Media | UnsetType = UNSET
    turns: Turns | UnsetType = UNSET


class Measure(Closed):
    kind: str
    right: list[Index] | UnsetType = UNSET
    wrong: list[Index] | UnsetType = UNSET
    answer: list[Index] | UnsetType = UNSET
    positions: Annotated[list[Index], _NOT_EMPTY] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    site: _Site | UnsetType = UNSET
    index: Annotated[list[Index], _NOT_EMPTY] | UnsetType = UNSET
    #: The direction's number among the metric's `directions`.
    direction: Index | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.kind not in _MEASURES:
            raise ValueError(f"{self.kind!r} is no kind of metric")
        _require(self, _MEASURES[self.kind])
        if self.kind == "logit_difference" and {len(self.right or ()), len(self.wrong or ())} != {
            1
        }:
            raise ValueError("a logit difference has one right token, and one wrong one")


class Metric(Closed):
    name: str
    by_prompt: Annotated[list[Measure], _NOT_EMPTY]
    directions: list[_Direction] | UnsetType = UNSET

    def __post_init__(self) -> None:
        if len({each.site for each in self.by_prompt}) > 1:
            raise ValueError("its measures read several sites")
        numbers = [each.direction for each in self.by_prompt if each.direction is not UNSET]
        if numbers and max(numbers) >= len(self.directions or ()):
            raise ValueError(f"it has no direction {max(numbers)}")


class EditArray(Closed):
    shape: list[Index]
    f32_base64: str


class PatchedRun(Closed):
    tokens: list[Index]
    captures: dict[str, EditArray]
    captured_positions: list[Index] | None


class Step(Struct, kw_only=True):
    """An edit, as in a run manifest. Of a user's code there is only a name, and any parameters."""

    kind: str
    site: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    layer: Any = UNSET
    stage: Any = UNSET
    edits: "list[Step | None] | UnsetType" = UNSET
    run: PatchedRun | UnsetType = UNSET
    array: EditArray | UnsetType = UNSET
    at_first: EditArray | UnsetType = UNSET

    def __post_init__(self) -> None:
        _require(self, _STEPS.get(self.kind, ("site",)))


class Hub(Struct):
    """A file's origin on huggingface.co, with its name there or the type it was converted to."""

    repo: str
    revision: Annotated[str, Meta(pattern="^[0-9a-f]{40}$")]
    file: str | UnsetType = UNSET
    type: Literal["auto", "f32", "f16", "bf16", "q8_0"] | UnsetType = UNSET


_Checksums = dict[str, Annotated[str, Meta(pattern="^[0-9a-f]{8}$")]]


class Model(Struct):
    path: str
    sha256: Sha256
    file_size_bytes: Index
    architecture: str
    gguf_metadata: dict[str, Any]
    tensor_crc32: _Checksums
    info: _Info
    factor_crc32: _Checksums | UnsetType = UNSET
    hub: Hub | UnsetType = UNSET
    ollama_name: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if 0 in structs.astuple(self.info):
            raise ValueError("its info has a size of 0")


class Tokenizer(Struct):
    """`path` is null for the model's own vocabulary. `bos` is there if the model was given one."""

    path: str | None
    sha256: Sha256
    rules_version: Count
    vocabulary_sha256: Sha256
    bos: bool | UnsetType = UNSET


class ExtractedModel(Struct):
    """An extraction keeps less of its model than a result does."""

    path: str
    sha256: Sha256
    info: _Info
    hub: Hub | UnsetType = UNSET
    ollama_name: str | UnsetType = UNSET


class ExtractedTokenizer(Struct):
    path: str | None
    sha256: Sha256


class Runtime(Struct):
    ember_version: str
    arithmetic_version: Count
    backend: Literal["native", "reference"]
    precision: Literal["high", "fast"]
    cpu_level: str | None
    threads: Count
    reading_version: Count = 1
    long_rope: bool = False


class Adapter(Struct):
    path: str
    sha256: Sha256
    config_sha256: str | None
    strength: float
    hub_name: str | UnsetType = UNSET


class Sae(Struct):
    path: str
    sha256: str
    options: dict[
        Literal["site", "output_site", "center", "fold_value_biases", "scaling_factor"], Any
    ]
    site: _Site | UnsetType = UNSET
    neuronpedia_id: Annotated[str, Meta(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | UnsetType = UNSET

    def __post_init__(self) -> None:
        _require(self, ("site",) if self.neuronpedia_id else ())


class Envelope(Struct, kw_only=True, tag_field="job"):
    """What `save` writes. Each job adds its settings, prompts, metrics and values."""

    format: Literal["ember.result"]
    format_version: Literal[1, 2]
    content_sha256: Sha256 | UnsetType = UNSET
    created_at_unix: Index
    model: Model
    tokenizer: Tokenizer
    runtime: Runtime
    adapters: list[Adapter] | UnsetType = UNSET
    saes: list[Sae] | UnsetType = UNSET
    tokens: dict[str, Any]

    def __post_init__(self) -> None:
        _require(self, ("content_sha256",) if self.format_version > 1 else ())
