import socket

import pytest

from milepost import RemoteCheckpointRecorder
from tests.ranks.conftest import new_job  # noqa: F401


@pytest.fixture
def offline(open_run):
    """Opens the test's run offline, and gives its recorder."""
    return lambda **options: RemoteCheckpointRecorder(open_run(mode="offline", **options))


@pytest.fixture
def no_network(monkeypatch):
    tried = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: tried.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: tried.append(address) or [])
    yield
    assert not tried
