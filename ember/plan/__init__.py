"""The plan that a model definition records, and its lowering. Internal."""
