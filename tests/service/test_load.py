"""The service under more requests than it has memory for, and under clients that do nothing."""

import contextlib
import socket

import numpy as np
import pytest

from milepost import ExperimentRun, RemoteCheckpointRecorder, StepRecord
from milepost_core.engine import diff
from tests.rig.waiting import eventually

RUN = "/v1/projects/project/runs/run"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as opened:

        def connect_to(service, request="", more=""):
            connection = opened.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(60)
            connection.connect(("127.0.0.1", service.port))
            head = f"{request} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n{more}"
            connection.sendall(head.encode() if request else b"")
            return connection

        yield connect_to


def test_past_the_budget_large_requests_get_503_and_training_goes_on(new_service, connect):
    service = new_service(MILEPOST_MEMORY_BYTES=str(110 << 20))
    service.request("POST", f"{RUN}/checkpoints", body=bytes(64 << 20))
    downloads = [connect(service, f"GET {RUN}/checkpoints/1/download", "\r\n") for _ in range(5)]
    body = connect(service, f"POST {RUN}/steps", f"Content-Length: {30 << 20}\r\n\r\n")
    with ExperimentRun("project/other") as run:
        run.log_step(StepRecord(1, 1.0))
        RemoteCheckpointRecorder(run).record({f"tensor-{n}": np.ones(1) for n in range(8000)})
    heads = sorted(each.recv(400) for each in [*downloads, body])
    assert [head[9:12] for head in heads] == [b"200"] * 2 + [b"503"] * 4
    assert all(b"retry-after" in head for head in heads[2:])
    for each in downloads:
        each.close()
    eventually(lambda: service.request("GET", f"{RUN}/checkpoints/1/download").status == 200)


def test_a_client_that_stops_sending_or_reading_is_dropped(new_service, connect):
    service = new_service(MILEPOST_IDLE_SECS="1", MILEPOST_MEMORY_BYTES=str(48 << 20))
    service.request("POST", f"{RUN}/checkpoints", body=bytes(64 << 20))
    idle = [
        connect(service),
        connect(service, "GET /"),
        connect(service, f"POST {RUN}/steps", "Content-Length: 9\r\n\r\n["),
    ]
    assert connect(service, f"GET {RUN}/checkpoints/1/download", "\r\n").recv(12).endswith(b"200")
    for each in idle:
        with contextlib.suppress(ConnectionResetError):
            assert each.recv(1) == b""
    # There is memory for one download, so this one shows that the stalled one has gone.
    eventually(lambda: service.request("GET", f"{RUN}/checkpoints/1/download").status == 200)


def test_a_large_tensor_is_compared_a_part_at_a_time(recorder, monkeypatch):
    monkeypatch.setattr(diff, "_BATCH_BYTES", 10_000)
    fetch, sizes = diff._fetch, []
    monkeypatch.setattr(
        diff,
        "_fetch",
        lambda side, boxes: sizes.append(sum(box.size for _, box in boxes)) or fetch(side, boxes),
    )
    before = np.random.default_rng(0).standard_normal((7, 11, 130))
    for state in ({"a": before, "b": np.array(1.0)}, {"a": (2 * before).astype("f4"), "b": np.array(4.0)}):
        recorder.record(state)
    moved = recorder.diff(1, 2, distances=True).distances
    assert (moved["a"].l2, moved["a"].max_abs, moved["b"].l2) == pytest.approx(
        (np.linalg.norm(before), abs(before).max(), 3)
    )
    assert max(sizes) <= 1250
