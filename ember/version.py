"""The two version numbers."""

__version__ = "0.6.0"
"""The version of ember, as manifests record it."""

# Raised whenever a change to the kernels changes any bit of any result.
ARITHMETIC_VERSION = 1
