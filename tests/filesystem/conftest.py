import fsspec
import pytest


@pytest.fixture
def fs(service):
    return fsspec.filesystem("milepost")


@pytest.fixture
def run(project):
    return f"{project}/run"
