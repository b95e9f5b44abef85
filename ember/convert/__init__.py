"""Finds the model that a name means, and converts checkpoints to GGUF without torch."""
