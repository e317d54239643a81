import concurrent.futures
import http.client
import json
import logging
import os
import signal
import socket
import sqlite3
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from milepost import ExperimentRun, IntegrityError, RemoteCheckpointRecorder
from milepost_server.runtime.logs import Lines
from tests.rig import forking

RUN = "/v1/projects/hush-hush/runs/run"
ROUTE = "/v1/projects/{project}/runs/{run}"


def scrape(service):
    """Each sample's value, under its name and its labels' values."""
    text = service.request("GET", "/metrics", token=None).data.decode()
    assert "hush-hush" not in text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {
        " ".join([s.name.removeprefix("milepost_"), *(s.labels[key] for key in sorted(s.labels))]): s.value
        for s in samples
    }


def logged(service):
    return [json.loads(line) for line in service.log().splitlines()]


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listens(service):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", service.port)) == 0


def stop_during_an_upload(service):
    """The signal comes between a request's headers and its body, which is sent once no other can begin."""
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        headers = f"Authorization: Bearer {service.token}\r\nContent-Length: 4\r\nExpect: 100-continue"
        connection.sendall(f"POST {RUN}/checkpoints HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode())
        assert b"100 Continue" in connection.recv(100)
        service.process.terminate()
        until(lambda: not listens(service))
        connection.sendall(b"late")
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            assert (reply.status, json.load(reply)["full_bytes"]) == (201, 4)
    assert service.process.wait(60) == 0
    assert logged(service)[-1]["message"] == "Milepost has stopped"


def test_metrics_follow_commits_damage_collection_and_a_lost_store(new_service):
    quick = {"GC_INTERVAL_SECS": "0.2", "GC_GRACE_SECS": "0", "URL_TTL_SECS": "2"}
    service = new_service(**{f"MILEPOST_{name}": value for name, value in quick.items()})
    with ExperimentRun("hush-hush/run") as run:
        recorder = RemoteCheckpointRecorder(run)
        entry = recorder.record(np.random.default_rng(0).random(1000))
        largest = max((sizes := service.store().sizes()), key=sizes.get)
        for _ in range(2):
            plain = service.request(
                "POST", f"{RUN}/checkpoints", body=b"abc", headers={"Idempotency-Key": "k"}
            )
        service.store().write(largest, b"damaged")
        with pytest.raises(IntegrityError):
            recorder.load(version=1)
    for path in ("/v1/projects/hush-hush/runs/absent", "/hush-hush"):
        service.request("GET", path)
    seen = scrape(service)
    assert (seen["commits_total"], seen["committed_full_bytes_total"]) == (2, 8003)
    assert seen["used_bytes"] == seen["committed_stored_bytes_total"]
    assert seen["used_bytes"] == entry.stored_bytes + plain.json()["stored_bytes"]
    assert seen[f"requests_total POST {ROUTE}/checkpoints 201"] == 2
    assert seen[f"request_duration_seconds_count POST {ROUTE}/checkpoints"] == 2
    assert seen[f"requests_total GET {ROUTE} 404"] == seen["requests_total GET other 404"] == 1
    assert (seen["damaged_chunks"], seen["needs_recovery"], seen["database_up"]) == (1, 0, 1)

    service.request("DELETE", RUN)
    until(lambda: scrape(service)["collected_bytes_total"] == seen["used_bytes"])
    assert scrape(service)["damaged_chunks"] == 0
    service.store().write("_milepost/id", b"another")
    until(lambda: (now := scrape(service))["needs_recovery"] and now["failed_collections_total"])
    assert service.request("GET", "/readyz").status == 503


def test_the_log_is_json_with_request_ids_and_neither_it_nor_the_database_holds_a_secret(new_service):
    service = new_service()
    token = service.request("POST", "/v1/projects/hush-hush/tokens", json={"role": "write"}).json()["token"]
    with ExperimentRun("hush-hush/run", token=token) as run:
        RemoteCheckpointRecorder(run).record(1)
    digest = service.request("POST", f"{RUN}/leases", json={}).json()["manifest"]
    urls = service.request("POST", "/v1/projects/hush-hush/chunks/urls", json={"digests": [digest]}).json()
    assert service.request("GET", "/" + urls["urls"][digest], token=None).status == 200
    page = {"Milepost-Page": "1"}
    ticket = service.request("POST", "/ui/tickets").json()["ticket"]
    started = service.request("POST", "/ui/session", token=None, json={"ticket": ticket}, headers=page)
    cookie = started.headers["Set-Cookie"].partition(";")[0]
    assert service.request("GET", RUN, token=None, headers={"Cookie": cookie}).status == 200
    for misplaced in (token, service.token):
        service.request("GET", f"/{misplaced}?token={misplaced}", headers={"X-Request-Id": misplaced})

    def id_for(given):
        return service.request("GET", RUN, headers={"X-Request-Id": given}).headers["X-Request-Id"]

    made = id_for('not "usable"')
    assert (id_for("from-the-proxy"), made.isalnum(), made == id_for("")) == ("from-the-proxy", True, False)
    database = sqlite3.connect(service.folder / "data/milepost.db")
    with database:
        database.execute("UPDATE runs SET config = 'not JSON'")
    failed = service.request("GET", RUN, token=token)
    with database:
        database.execute("UPDATE runs SET config = '{}'")
    database.close()
    stop_during_an_upload(service)

    lines = logged(service)
    (line,) = (line for line in lines if line.get("request_id") == "from-the-proxy")
    assert (line["level"], line["method"], line["route"], line["status"]) == ("info", "GET", ROUTE, 200)
    answer, cause = (line for line in lines if line.get("request_id") == failed.headers["X-Request-Id"])
    assert (failed.status, answer["status"], "JSONDecodeError" in cause["traceback"]) == (500, 500, True)
    secrets = (token, service.token, ticket, cookie.partition("=")[2], urls["urls"][digest][-64:])
    files = [
        path for path in service.folder.rglob("*") if path.is_file() and path.name != "local-server.json"
    ]
    assert {"log", "milepost.db"} < {path.name for path in files}
    assert not [path for path in files for secret in secrets if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgresql://user:hunter2@host/name",
        "cannot reach postgresql://user:p@ss-hunter2@host/name",
        "bad conninfo: host=h password=hunter2",
        "PUT https://s3/key?X-Amz-Security-Token=hunter2&X-Amz-Signature=hunter2 failed",
    ],
)
def test_a_secret_that_a_library_quotes_in_an_error_is_hidden(text):
    record = logging.makeLogRecord(
        {"msg": text, "levelname": "ERROR", "exc_info": (OSError, OSError(text), None)}
    )
    for as_text in (True, False):
        line = Lines(as_text, "the-admin-token").format(record)
        assert "hunter2" not in line
        assert line.count(text[:12]) == 2


def test_on_a_terminal_the_log_is_text_and_an_interrupt_ends_it_cleanly(new_service):
    service = new_service(start=False)
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "milepost", "serve", "--port", str(service.port)]
    service.process = forking.Popen(command, forking.SERVICE, env=service.env, stderr=theirs)
    os.close(theirs)
    with open(ours) as terminal:
        assert " INFO Milepost is serving at " in terminal.readline()
        service.request("GET", RUN, headers={"X-Request-Id": "mine"})
        line = terminal.readline()
        assert f" INFO GET {RUN} 404 in " in line and line.endswith(" ms [mine]\n")
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(60) == 0


def test_workers_share_their_metrics_are_replaced_and_finish_their_requests(new_service):
    service = new_service(start=False)
    command = [sys.executable, "-m", "milepost", "serve", "--port", str(service.port), "--workers", "2"]
    service.spawn(command, lambda *a, **k: forking.Popen(*a, forking.SERVICE, **k), env=service.env)
    service.wait_until_ready()
    asked = []

    def workers():
        """Those that have answered so far."""
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            asked.extend(pool.map(lambda _: service.request("GET", RUN).status, range(4)))
        until(lambda: service.log().count(" 404 in ") == len(asked))
        return {line["pid"] for line in logged(service) if line.get("status") == 404}

    until(lambda: len(workers()) == 2)
    victim = min(workers())
    os.kill(victim, signal.SIGSTOP)
    time.sleep(1)  # so that it dies with a health check unanswered
    os.kill(victim, signal.SIGKILL)
    until(lambda: "] died" in service.log())
    until(lambda: len(workers()) == 3)
    pids = workers()
    assert {scrape(service)[f"requests_total GET {ROUTE} 404"] for _ in range(4)} == {len(asked)}
    stop_during_an_upload(service)
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
