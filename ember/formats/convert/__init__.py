"""Converts a transformers checkpoint to GGUF, without torch. Slow to import: do so on demand."""

from ember.formats.convert.checkpoint import find_checkpoint
from ember.formats.convert.writer import convert

__all__ = ["convert", "find_checkpoint"]
