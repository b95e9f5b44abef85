KERNELS: dict[str, tuple[int, int]]
TOKEN_BLOCK_BYTES: int

def scratch_bytes(row_bytes: int) -> int: ...
