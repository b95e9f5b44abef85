"""The two version numbers."""

__version__ = "0.5.0"

# Raised whenever a change to the kernels changes any bit of any result.
ARITHMETIC_VERSION = 1
