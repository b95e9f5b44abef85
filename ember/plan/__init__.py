"""The plan that a model definition records: its values, ops and sites, and transforms of it."""
