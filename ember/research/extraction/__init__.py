"""Extraction: many prompts' activations, written to a run directory."""
