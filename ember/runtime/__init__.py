"""Runs plans on a backend: the driver, its listeners, and the packing of prompts into passes."""
