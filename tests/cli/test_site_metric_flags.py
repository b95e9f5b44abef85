"""--metric activation and --metric projection."""

import json
from pathlib import Path

import numpy as np
import pytest

from ember import research

CLEAN = [5, 9, 13, 40]
PAIR, ONE = ["--clean", "5,9,13,40", "--corrupt", "5,8,13,40"], ["-p", "5,9,13,40"]
WEIGHTS = np.linspace(-1, 1, 96, dtype=np.float32)
NEURON = "--metric activation --metric-site 1:neurons --metric-index 7"
PROJECTION = "--metric projection --metric-site 1:mid_layer --metric-direction d.npy"


@pytest.fixture
def command(cli, model):
    def call(name, prompts, flags):
        np.save("d.npy", WEIGHTS)
        return cli("-m", model.path, "--ids", *prompts, *flags.split(), prefix=[name])

    return call


@pytest.mark.parametrize(
    ("name", "prompts", "key"),
    [
        ("patch", PAIR, "clean"),
        ("attribution-patch", PAIR, "clean"),
        ("path-patch", PAIR, "clean"),
        ("circuit", PAIR, "clean"),
        ("ablate", ONE, "baseline"),
        ("saliency", ONE, "values"),
        ("attribute", ONE, "total"),
    ],
)
def test_every_command_takes_a_projection(command, model, name, prompts, key):
    flags = f"{PROJECTION} --metric-positions 2: --json out.json --save saved.json"
    assert command(name, prompts, flags)[0] == 0
    rows = model.run(CLEAN, ["1:mid_layer"])["1:mid_layer"][2:].astype(float)
    found = json.loads(Path("out.json").read_text())[key]
    assert found == pytest.approx([(rows @ WEIGHTS).mean()])
    assert research.replay("saved.json", model)


@pytest.mark.parametrize(
    ("site", "text", "index"), [("1:neurons", "0", 0), ("-1:key", "1,3", (1, 3))]
)
def test_an_activation(command, model, site, text, index):
    flags = f"--metric activation --metric-site {site} --metric-index {text} --json out.json"
    assert command("ablate", ONE, flags)[0] == 0
    expected = model.run(CLEAN, [site])[site][-1][index]
    assert json.loads(Path("out.json").read_text())["baseline"] == [expected]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--metric activation --metric-index 1", "needs --metric-site and --metric-index"),
        ("--metric projection --metric-site 1:key", "needs --metric-site and --metric-direction"),
        (f"{NEURON} --metric-direction d.npy", "--metric-direction is not read by"),
        (f"{NEURON} --right 3", "--right is not read by"),
        ("--metric loss --metric-site 1:key", "--metric-site is not read by"),
        (f"{NEURON},2,3", "expected a number such as 90"),
        (f"{NEURON}000", "there is no index 7000"),
        (f"{PROJECTION}z", "cannot read d.npyz as an NPY array"),
    ],
)
def test_errors(command, flags, message):
    code, _, error = command("ablate", ONE, flags)
    assert code
    assert message in error
