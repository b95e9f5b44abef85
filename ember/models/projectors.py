"""The table of encoders that an mmproj file can hold."""

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.models import idefics3, ultravox
from ember.models.config import n_layers_of
from ember.plan.builder import Builder
from ember.plan.plan import EncoderPlan, ModelInfo
from ember.plan.sites import TOWERS

_PROJECTORS = {"vision": {"idefics3": idefics3}, "audio": {"ultravox": ultravox}}


def _tower_and_kind(file: GGUFFile) -> tuple[str, str]:
    clip = file.metadata.under("clip")
    towers = [tower for tower in TOWERS if clip.flag(f"has_{tower}_encoder", False)]
    if not towers:
        raise EmberError(f"{file.path} is not a projector: look for a file named mmproj-*.gguf")
    tower, keys = towers[0], clip.under(towers[0])
    kind = keys.text("projector_type", clip.text("projector_type", "mlp"))
    if kind not in _PROJECTORS[tower] or len(towers) > 1:
        raise EmberError(
            f"{file.path} has the unsupported projector type {kind!r} for {' and '.join(towers)}: "
            "ember runs idefics3 (SmolVLM) for vision, and ultravox for audio"
        )
    return tower, kind


def check_projector_header(file: GGUFFile) -> None:
    """Refuse an encoder or a tensor type that ember does not run."""
    _tower_and_kind(file)
    file.require_known_types()


def build_encoder_plan(file: GGUFFile) -> EncoderPlan:
    tower, kind = _tower_and_kind(file)
    definition, keys = _PROJECTORS[tower][kind], file.metadata.under("clip").under(tower)
    info = ModelInfo(
        architecture=kind,
        name=file.path.stem,
        hidden_size=keys.integer("embedding_length"),
        n_heads=keys.integer("attention.head_count"),
        n_layers=n_layers_of(keys),
        vocab_size=0,
        context_length=definition.n_positions(keys),
    )
    builder = Builder(file, info, tower=tower)
    return builder.finish_encoder(definition.define(builder, keys), definition.n_rows(keys))
