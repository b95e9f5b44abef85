"""Damages a GGUF file's header in seeded ways, and uses each result under a memory cap.

python tests/support/fuzz.py MODEL [--mmproj FILE] [--cases N] [--seed N]

With --mmproj, that is the file to damage. Anything but a result or an EmberError is a failure.
"""

import argparse
import faulthandler
import json
import math
import os
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import ember

MEMORY_CAP = 1 << 30
HANG_SECONDS = 60
CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
FLOATS = [0.0, -1.0, 1e-45, 1e-20, 0.5, 1e20, 3e38, math.inf, math.nan]


def fields_of(data):
    """The header's size, and its fields as (offset, struct code), with text as "Ns"."""
    fields, at = [], 4

    def read(code, keep=True):
        nonlocal at
        fields.extend([(at, code)] * keep)
        at += struct.calcsize("<" + code)
        return struct.unpack_from("<" + code, data, at - struct.calcsize("<" + code))[0]

    def value(kind, keep=True):
        if kind == 9:
            kind, count = read("I"), read("Q")
            for i in range(count):
                value(kind, i < 3 or i == count - 1)
        else:
            read(f"{read('Q', keep)}s" if kind == 8 else CODES[kind], keep)

    _, n_tensors, n_keys = read("I"), read("Q"), read("Q")
    for _ in range(n_keys):
        value(8)
        value(read("I"))
    n_of_keys = len(fields)
    for _ in range(n_tensors):
        value(8)
        for code in "Q" * read("I") + "IQ":
            read(code)
    return at, fields[:n_of_keys], fields[n_of_keys:]


def damage(header, fields, rng):
    at, code = rng.choice(fields)
    size = struct.calcsize(code)
    if code in "fd":
        new = struct.pack(code, rng.choice(FLOATS))
    elif code[-1] == "s":  # Another name of the same length, or one with a changed byte.
        other = rng.choice([start for start, each in fields if each == code])
        new = bytearray(header[other : other + size])
        if new and (other == at or rng.random() < 0.5):
            new[rng.randrange(size)] = rng.choice(b"\0\xff {%019az")
    else:
        old, bit = int.from_bytes(header[at : at + size], "little"), 1 << rng.randrange(8 * size)
        number = rng.choice([0, -1, old + 1, old - 1, old * 2, old // 2, old + 32, bit, bit - 1])
        number = rng.randrange(33) if rng.random() < 0.2 else number
        new = (number % 256**size).to_bytes(size, "little")
    header[at : at + size] = new


def use(path, mmproj):
    model = ember.load(path, threads=1, mmproj=mmproj)
    if mmproj:
        picture, clip = np.zeros((20, 70, 3), np.uint8), np.ones(99, np.float32)
        hears = model.encoder_sites[0].encoder == "audio"
        model.run([ember.Audio(clip, 16000) if hears else ember.Image(picture), "a"], record=True)
        return
    model.run([1, 2], capture=model.sites)
    done = model.complete("in the rain é <eos>", 2, record=True)
    model.detokenize(done.tokens + model.tokenize("12 more"))
    if "tokenizer.chat_template" in done.manifest.data["model"]["gguf_metadata"]:
        model.tokenize_chat([{"role": "user", "content": "he"}])


def damaged_copies(source, folder, seeds):
    copy, cut = Path(shutil.copy(source, folder / "copy.gguf")), folder / "cut.gguf"
    with source.open("rb") as file:
        start = file.read(1 << 25)
    size, of_keys, of_tensors = fields_of(start)
    numbers = [field for field in of_keys if field[1] in "Ifi?"]
    for seed in seeds:
        rng, header = random.Random(seed), bytearray(start[:size])
        if rng.random() < 0.05:
            cut.write_bytes(header)
            os.truncate(cut, int(source.stat().st_size ** rng.random()))
            yield seed, cut
            continue
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            damage(header, rng.choice([of_keys, numbers, of_tensors]), rng)
        with copy.open("r+b") as file:
            file.write(header)
        yield seed, copy


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--mmproj", type=Path)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("error", RuntimeWarning)
    report = {"ran": 0, "refused": 0, "failures": [], "slowest_refusal_seconds": 0}
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(args.seed, args.seed + args.cases)
        for seed, path in damaged_copies(args.mmproj or args.model, Path(folder), seeds):
            print(f"\rcase {seed}", end="", file=sys.stderr)
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            started = time.perf_counter()
            try:
                use(*((args.model, path) if args.mmproj else (path, None)))
                report["ran"] += 1
            except ember.EmberError:
                report["refused"] += 1
                seconds = round(time.perf_counter() - started, 3)
                report["slowest_refusal_seconds"] = max(report["slowest_refusal_seconds"], seconds)
            except Exception as error:
                report["failures"].append(f"case {seed}: {error!r:.200}")
    print(file=sys.stderr)
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["failures"]))


if __name__ == "__main__":
    main()
