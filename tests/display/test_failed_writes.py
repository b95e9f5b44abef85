"""A figure that cannot be written says why, and leaves no file."""

import resource

import pytest

import ember


@pytest.mark.parametrize("suffix", ["pdf", "png", "svg"])
def test_a_full_disk_is_named(model, tmp_path, suffix):
    score, limits = model.score([1, 2, 3, 4]), resource.getrlimit(resource.RLIMIT_FSIZE)
    score.plot(first := tmp_path / f"first.{suffix}")  # Matplotlib writes its caches now.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(ember.EmberError, match="File too large"):
            score.plot(tmp_path / f"second.{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [first]
