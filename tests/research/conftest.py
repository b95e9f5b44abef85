import pytest
from sae_cases import exact_tensors, write_sae

from ember import research
from ember.research.runner import runner


@pytest.fixture(scope="session")
def job_model(model, tmp_path_factory):
    """The model for one of `JOB_CASES`."""
    write_sae(
        folder := tmp_path_factory.mktemp("sae") / "sae", exact_tensors(96), prepend_bos=False
    )
    spliced = model.splice(research.SAE.load(folder))
    return lambda case: spliced if case.startswith("sae-") else model


@pytest.fixture
def batches(monkeypatch):
    """Logs the size of each batch that is computed, and stands in for a kill at `limit`."""

    class Log(list):
        limit = None

    log, computed = Log(), runner._computed

    def logged(*arguments):
        if len(log) == log.limit:
            raise KeyboardInterrupt
        log.append(len(arguments[-1].items))
        return computed(*arguments)

    monkeypatch.setattr(runner, "_computed", logged)
    return log
