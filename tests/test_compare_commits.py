import subprocess
from pathlib import Path

import numpy as np
import pytest
from compare_commits import interval, verdict

ROOT = Path(__file__).parents[1]


def test_the_interval_is_wilcoxons():
    """For ten pairs the two-sided 5% critical value is 8, so the ends are the ninth means."""
    logs = np.random.default_rng(0).normal(size=10)
    means = np.sort([(a + b) / 2 for i, a in enumerate(logs) for b in logs[i:]])
    assert np.log(interval(np.exp(logs))) == pytest.approx([means[8], means[27], means[-9]])


@pytest.mark.parametrize(
    ("shift", "expected"), [(1, "inside noise"), (1.1, "slower"), (0.9, "faster")]
)
def test_verdicts_under_noise(shift, expected):
    trials = shift * np.exp(np.random.default_rng(0).normal(0, 0.08, (100, 30)))
    assert [verdict(*interval(trial)[::2]) for trial in trials].count(expected) >= 90


@pytest.mark.parametrize(
    "patch", sorted(ROOT.glob("benchmarks/patches/*")), ids=lambda path: path.stem
)
def test_the_patches_still_apply(patch):
    assert subprocess.run(["git", "apply", "--check", patch], cwd=ROOT).returncode == 0
