"""What the lens jobs share: the check of a lens against a model, and its record."""
