"""Reads sparse autoencoders and transcoders: one file for each library's format."""
