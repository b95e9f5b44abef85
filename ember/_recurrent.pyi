KERNELS: dict[str, tuple[int, int]]
STRIP_COLUMNS: int

def scratch_bytes(head_dim: int, n_keys: int) -> int: ...
