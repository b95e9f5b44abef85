"""Saved results: loading them, computing them again, and comparing them across models."""
