"""Encoding one tile with real SmolVLM-256M, alternating with llama.cpp on the same two files."""

import re
import subprocess
import time
from statistics import median

import numpy as np
import PIL.Image
import pytest
from samples import SMOLVLM, noise_picture

import ember
from ember.convert.checkpoint import find_checkpoint
from ember.convert.projector import convert_projector
from ember.convert.writer import convert


@pytest.mark.parametrize("kind", ["q8_0", "f16"])
def test_image_encoding(pytestconfig, report, tmp_path, kind):
    program, threads, rounds = map(pytestconfig.getoption, ("llama_mtmd_cli", "threads", "rounds"))
    checkpoint, picture = find_checkpoint(SMOLVLM), tmp_path / "picture.png"
    convert(checkpoint, path := tmp_path / "model.gguf", kind)
    convert_projector(checkpoint, mmproj := tmp_path / "mmproj.gguf", kind)
    PIL.Image.fromarray(noise_picture(1024, 256)).save(picture)  # Four tiles, and the whole.
    model, own, peer = ember.load(path, threads, mmproj=mmproj), [], []
    for _ in range(rounds):
        if program:
            command = [program, "-m", path, "--mmproj", mmproj, "--image", picture, "-p", "?"]
            command += ["-n", "1", "-t", str(threads), "-v"]
            log = subprocess.run(command, capture_output=True, check=True).stderr
            peer.append(sum(map(int, re.findall(rb"encod\w+ (?:done )?in (\d+) ms", log))) / 1e3)
        started = time.perf_counter()
        [*_, last, _] = model.tokenize(ember.Image(picture))
        assert len(last.source.rows(None, 0)) == 5 * 64
        own.append(time.perf_counter() - started)
    line = f"{kind:7}SmolVLM-256M  {median(own) / 5:.2f} s a tile"
    if program:
        ratios = np.divide(peer, own)
        line += f", peer {median(peer) / 5:.2f}: {median(ratios):.2f}x"
        line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    report(line)
