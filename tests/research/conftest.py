import pytest
from sae_cases import exact_tensors, write_sae

from ember import research


@pytest.fixture(scope="session")
def job_model(model, tmp_path_factory):
    """The model for one of `JOB_CASES`."""
    write_sae(
        folder := tmp_path_factory.mktemp("sae") / "sae", exact_tensors(96), prepend_bos=False
    )
    spliced = model.splice(research.SAE.load(folder))
    return lambda case: spliced if case.startswith("sae-") else model
