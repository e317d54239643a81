from concurrent.futures import ThreadPoolExecutor

import pytest

from milepost import RemoteCheckpointRecorder


@pytest.fixture
def open_recorder(open_run):
    return lambda *name, **options: RemoteCheckpointRecorder(open_run(*name, **options))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool
