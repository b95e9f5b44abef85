"""Checks on runs and models: replay, comparison, dumps and the self-check."""
