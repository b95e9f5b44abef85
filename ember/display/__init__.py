"""Shows numbers as figures and as pages. It knows nothing of a model."""
