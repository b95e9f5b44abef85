"""Declares jobs, and runs them in batches, with progress, checkpoints and workers."""
