COMPILER: str
OPENMP: bool

def supported_levels() -> list[str]: ...
