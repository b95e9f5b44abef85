"""Reads sparse autoencoders and transcoders: one file for each library's format."""

#: The stages that a splice adds to its layer.
ADDED_STAGES = ("features", "reconstruction_error")
