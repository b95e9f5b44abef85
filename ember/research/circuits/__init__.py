"""Circuits: scores for the edges between a model's heads and MLPs, and runs of some edges alone."""
