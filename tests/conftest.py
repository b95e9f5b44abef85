import io
import os
import sys
from functools import cache

import pytest
import tiny
from helpers import rewrite

import ember
from ember.cli.main import main


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """The GGUF file that `ember convert` makes of a tiny model. Do not write to it."""
    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def make(name="llama", kind="q8_0"):
        path = folder / f"{name}-{kind}.gguf"
        source = tiny.write_checkpoint(name, folder / name)
        assert main(["convert", str(source), "--type", kind, "--output", str(path)]) == 0
        return path

    return make


@pytest.fixture(scope="session")
def model(tiny_file):
    return ember.load(tiny_file())


@pytest.fixture(scope="session")
def chat_model(tiny_file, tmp_path_factory):
    path, keys = (
        tmp_path_factory.mktemp("chat") / "m.gguf",
        {"tokenizer.chat_template": tiny.TEMPLATE},
    )
    return ember.load(rewrite(tiny_file("gemma4"), path, keys))


@pytest.fixture(scope="session")
def real_file(tmp_path_factory):
    """A hub model, converted afresh. Without a network the test is skipped, except in CI."""
    from ember.formats.convert import convert, convert_projector, find_checkpoint, has_projector

    folder = tmp_path_factory.mktemp("real")

    @cache
    def make(repo, kind="q8_0"):
        try:
            checkpoint = find_checkpoint(repo)
        except ember.EmberError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
        path = folder / f"{checkpoint.name}-{kind}.gguf"
        convert(checkpoint, path, kind)
        if has_projector(checkpoint):
            convert_projector(checkpoint, folder / f"mmproj-{path.name}", kind)
        return path

    return make


@pytest.fixture
def cli(model, capsys, tmp_path, monkeypatch):
    """Runs a command line, on the tiny model by default. Returns (code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, prefix=("-m", model.path), stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in (*prefix, *arguments)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call
