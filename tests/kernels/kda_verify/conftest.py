import pytest


@pytest.fixture(autouse=True)
def launches():
    """The strict interpreter takes tensors to be dense. `make check-kernels` checks addresses."""
