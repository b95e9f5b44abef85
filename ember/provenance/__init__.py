"""Plain records of a run: a model's identity, hashes, manifests and traces."""
