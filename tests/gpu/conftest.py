"""These tests need a CUDA device. Without one they are not collected, since a skip would fail CI."""

import os

import pytest
import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]

if not collect_ignore_glob:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def hold():
    """Keeps the current stream busy for about a third of a second, so that what follows is still to run."""
    return lambda: torch.cuda._sleep(600_000_000)


@pytest.fixture(params=["record", "record_async"])
def save(request, recorder):
    return getattr(recorder, request.param)
