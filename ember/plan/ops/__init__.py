"""The ops. Each file holds every rule of its op; see `op.py` for what those are."""
