"""An opened mmproj file, which turns an image or a clip into tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from ember.backends.protocol import Backend
from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.tensors import Floats
from ember.media.medium import IMAGE_SLOT, Medium, tower_of
from ember.media.prepared import Prepared
from ember.models.unread_keys import refuse_key
from ember.plan.plan import ModelInfo, Plan
from ember.records.identity import ModelIdentity
from ember.row_tokens import RowToken
from ember.runtime.encoder import Audience, EncodedRows, Encoder
from ember.text.tokenizer import Tokenizer

_AUDIO_SLOT = 0  # No token stands for audio.

# Metadata keys that are read, or only repeat a tensor's shape. Each may stand under
# `clip.`, `clip.vision.` or `clip.audio.`.
_KNOWN_KEYS = {
    *("has_vision_encoder", "has_audio_encoder", "has_text_encoder", "has_llava_projector"),
    *("projector_type", "use_gelu", "embedding_length", "feed_forward_length", "block_count"),
    *("projection_dim", "attention.head_count", "attention.layer_norm_epsilon"),
    *("image_size", "patch_size", "preproc_image_size", "image_mean", "image_std"),
    "image_splitting",
    *("projector.scale_factor", "projector.stack_factor", "num_mel_bins"),
}


class Projector:
    def __init__(
        self, file: GGUFFile, model: ModelInfo, backend_for: Callable[[Plan], Backend]
    ) -> None:
        from ember.models.projectors import build_encoder_plan

        plan = build_encoder_plan(file)
        if (width := plan.parts[-1][1].output.width) != model.hidden_size:
            raise EmberError(
                f"{file.path} makes rows of width {width}, but {model.name} reads rows of "
                f"{model.hidden_size}: use the projector that was published with this model"
            )
        self.identity, self.encoder = ModelIdentity(file), Encoder(plan, backend_for)
        self.keys = file.metadata.under(f"clip.{plan.tower}")
        clip = file.metadata.under("clip")
        for key in clip:
            if key.removeprefix(f"{plan.tower}.") not in _KNOWN_KEYS and clip[key]:
                refuse_key(clip, key)

    def refuse_bare_audio(self, ids: Iterable[int]) -> None:
        """Raise if a clip's placeholders have lost their audio.

        The placeholder's id is also an ordinary token, so only 30 seconds' worth in a row is a
        sign.
        """
        plan = self.encoder.plan
        runs = groupby(ids, lambda token: type(token) is int and token == _AUDIO_SLOT)
        if plan.tower == "audio" and any(
            bare and len(list(run)) >= plan.n_rows for bare, run in runs
        ):
            raise EmberError(
                f"the prompt has a clip's placeholders, id {_AUDIO_SLOT}, without the audio. An "
                "array or a copy as ints drops the audio: give the list of tokens itself"
            )

    def tokens(self, medium: Medium, tokenizer: Tokenizer) -> list[int]:
        """The medium's marks and placeholders. It is encoded only when the placeholders are run."""
        plan, source = self.encoder.plan, MediumRows(medium, self)
        if tower_of(medium) != plan.tower:
            raise EmberError(
                f"{self.identity.path} is for {plan.tower}, and cannot encode {medium}"
            )
        slot = _AUDIO_SLOT if plan.tower == "audio" else self._marks(IMAGE_SLOT, tokenizer)[0]
        tokens: list[int] = []
        n_rows = 0
        for text in source.prepared.layout():
            if text is None:
                tokens += (RowToken(slot, source, n_rows + i) for i in range(plan.n_rows))
                n_rows += plan.n_rows
            else:
                tokens += self._marks(text, tokenizer)
        return tokens

    def _marks(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """The ids of marks such as "<image>", each of which must be one token."""
        ids = tokenizer.encode(text, special=True)
        n_marks = sum(label[:1] + label[-1:] == "<>" for label in tokenizer.labels(ids))
        if n_marks != text.count("<"):
            raise EmberError(
                f"the model has no tokens for {text.strip()}, so {self.identity.path} is not its "
                "projector: use the one that was published with it"
            )
        return ids


@dataclass(frozen=True)
class MediumRows(EncodedRows):
    """The `RowSource` of a medium. It is encoded once, and again only when hooks listen inside."""

    medium: Medium
    projector: Projector

    @cached_property
    def prepared(self) -> Prepared:
        return Prepared(self.medium, self.projector.keys)

    def rows_heard_by(self, audience: Audience) -> Floats:
        return self.projector.encoder.encode(self.prepared.pieces(), audience)

    def rows(self) -> Floats:
        return self.prepared.rows(self.projector.encoder, lambda: self.rows_heard_by(Audience()))
