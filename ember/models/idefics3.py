"""SmolVLM's vision side: SigLIP on one tile, [3, size, size], then a pixel shuffle and a matrix."""

from ember.formats.metadata import Metadata
from ember.models.encoder_blocks import encoder_stack
from ember.plan.builder import Builder
from ember.plan.values import Floats, Value


def n_positions(keys: Metadata) -> int:
    return (keys.integer("image_size") // keys.integer("patch_size")) ** 2


def n_rows(keys: Metadata) -> int:
    return n_positions(keys) // keys.integer("projector.scale_factor") ** 2


def define(model: Builder, keys: Metadata) -> Value:
    size, patch = keys.integer("image_size"), keys.integer("patch_size")
    merge, width = keys.integer("projector.scale_factor"), model.info.hidden_size
    if size % (patch * merge):
        raise keys.error("image_size", f"is {size}, not a multiple of {merge} patches of {patch}")
    if not model.file.metadata.flag("clip.use_gelu", False):
        raise model.error("clip.use_gelu is not set, and ember implements no other activation here")
    side = size // patch

    def patches(tile: Floats) -> Floats:
        return (
            tile.reshape(3, side, patch, side, patch).transpose(1, 3, 0, 2, 4).reshape(side**2, -1)
        )

    def shuffled(rows: Floats) -> Floats:
        squares = rows.reshape(side // merge, merge, side // merge, merge * width)
        return squares.transpose(0, 2, 1, 3).reshape(-1, merge**2 * width)

    x = model.rearranged(None, patches, 3 * patch**2)
    x = model.convolution("patch_embd", x, (width, 3, patch, patch))
    x = encoder_stack(model, keys, x, Builder.gelu)
    x = model.rearranged(x, shuffled, merge**2 * width)
    return model.site("projected", model.linear("mm.model.fc", x, model.shape("mm.model.fc")[0]))
