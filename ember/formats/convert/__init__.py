"""Converts a transformers checkpoint to GGUF, without torch. Slow to import: do so on demand."""

from ember.formats.convert.checkpoint import find_checkpoint
from ember.formats.convert.projector import convert_projector, has_projector
from ember.formats.convert.writer import convert

__all__ = ["convert", "convert_projector", "find_checkpoint", "has_projector"]
