"""Refuses to write a file under a name that promises another format."""

from pathlib import Path

from ember.errors import EmberError

# What ember writes, by its usual suffix: the format's name, and the other suffixes that fit it.
_WRITTEN = {
    ".json": ("JSON", ".txt"),
    ".jsonl": ("JSON Lines", ".json .ndjson .txt"),
    ".csv": ("CSV", ".txt"),
    ".html": ("HTML", ".htm .txt"),
    ".npy": ("an NPY array", ""),
    ".f32": ("raw float32 values", ".raw"),
    ".gguf": ("GGUF", ""),
    ".safetensors": ("safetensors", ""),
    ".pt": ("a PyTorch file", ".pth"),
    "": ("a folder", ""),
}
# A suffix that is not here, such as .bin or .v2, promises nothing.
_FORMATS = (
    ".json .jsonl .ndjson .csv .tsv .txt .md .tex .toml .yaml .yml .xml .html .htm .ipynb .py "
    ".npy .npz .f32 .f16 .raw .gguf .safetensors .pt .pth .onnx .pkl .pickle .joblib .h5 .hdf5 "
    ".mat .nc .zarr .parquet .arrow .feather .xls .xlsx .ods .db .sqlite .dot .gv .graphml .gexf "
    ".png .jpg .jpeg .gif .webp .svg .pdf .eps .gz .bz2 .xz .zst .zip .tar"
)


def check_suffix(path: Path, usual: str) -> Path:
    """Return `path`, which is to hold the format whose suffix is `usual`, or "" for a folder."""
    (name, others), suffix = _WRITTEN[usual], path.suffix.lower()
    if suffix in _FORMATS.split() and suffix not in (usual, *others.split()):
        raise EmberError(
            f"cannot write {path}: it would be {name}, which {suffix} does not stand for. "
            f"Name it {path.with_suffix(usual).name}"
        )
    return path
