"""Helps ember 0.5.0 to save a result or a manifest into first-reading/, with no machine's paths.

Run a script such as this one with that release, in this folder:

    from record_first_reading import ember, pin
    pin("glued-texts", ember.load("gpt2.gguf").score(["a b", "c"]))

If the replay needs code, add it to `CODE` in tests/support/first_reading_code.py.
"""

import sys
from pathlib import Path

import ember

HERE = Path(__file__).resolve().parent
sys.argv = ["record"]
sys.path.append(str(HERE.parent / "support"))


def pin(name, record):
    """`record` is a result or a manifest, of a model and other files under tests/pinned."""
    assert ember.__version__ == "0.5.0"
    if not (path := HERE / "first-reading" / f"{name}.json").exists():
        record.save(path)
        path.write_text(path.read_text().replace(f"{HERE}/", "../"))
