class Program:
    def __init__(self, waves: list[list[dict[str, float]]]) -> None: ...
    def run(
        self,
        first: int,
        last: int,
        n_rows: int,
        n_logit_rows: int,
        n_keys: int,
        threads: int,
        tokens: int,
        positions: int,
        pages: int,
        buffers: int,
        walks: int,
        n_walks: int,
        scratch: int,
        scratch_bytes: int,
        progress: int,
        masks: int,
        fixed_rows: int,
        hears_signals: int,
        n_slots: int,
    ) -> None: ...

def use_openmp_in(process: int) -> None: ...
