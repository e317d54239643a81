import contextlib
import http.client
import itertools
import json
import re
import socket
import sqlite3
from pathlib import Path

import msgpack
import numpy as np
import pytest

from milepost_core.format.boxes import Box, covers
from milepost_core.protocol import uploads, value_limits
from milepost_server.db.telemetry.series import MAX_METRICS
from tests.rig import bombs

RUN = "/v1/projects/project/runs/run"
MIB = 1 << 20


@pytest.fixture
def service(shared_service):
    """One that serves only these tests, so that its memory is theirs."""
    service = shared_service("sqlite-folder", MILEPOST_MAX_UPLOAD_BYTES="1000")
    service.request("PUT", RUN)
    yield service
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 < 500 * MIB
    assert "Traceback" not in service.log()


def raw(service, text):
    """The answer to the start of a request, whose rest never comes."""
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as connection:
        connection.sendall(text.encode())
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            return reply.status, json.load(reply)["code"]


def test_a_request_is_refused_on_its_headers_alone(service):
    def post(route, token, header):
        return raw(service, f"POST {route} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n{header}\r\n\r\n")

    for route in (f"{RUN}/steps", f"{RUN}/metrics", f"{RUN}/checkpoints", "/ui/session"):
        for header in (f"Content-Length: {MIB}", "Transfer-Encoding: chunked"):
            assert post(route, "mp_wrong", header) == (401, "unauthorized")
        assert post(route, service.token, f"Content-Length: {10**15}") == (413, "too_large")
    assert raw(service, f"GET /{'a' * 70_000} HTTP/1.1\r\n\r\n") == (414, "too_large")
    assert raw(service, "GET / HTTP/1.1\r\n" + "A: b\r\n" * 12_000 + "\r\n") == (431, "too_large")
    assert raw(service, "GET / HTTP/1.1\r\nEndless: " + "a" * MIB) == (431, "too_large")
    assert raw(service, "\x16\x03\x01 not HTTP") == (400, "invalid_request")
    assert service.request("GET", f"/healthz?{'a' * 60_000}").status == 200


def test_a_body_past_a_limit_gets_a_short_4xx_that_names_it(service):
    def listed(item, count):
        return b"[" + (item + b",") * (count - 1) + item + b"]"

    wrong = listed(b'"x"', 400_000)
    step = b'{"step": 1, "grad_norm": 1}\n'
    for route, body, status, words in [
        ("/checkpoints", itertools.repeat(b"x" * 100, 11), 413, "over 1,000 bytes"),
        ("/messages", itertools.repeat(b" " * MIB, 33), 413, "32 MiB"),
        ("/messages", listed(b"{}", 11_000_000), 413, "1,000,000 values"),
        (
            "/messages",
            ('["\u2200",' + "{}," * 600_000 + '"\u2200"]').encode("utf-16"),
            413,
            "1,000,000 values",
        ),
        ("/messages", listed(b'{"text": ""}', 1001), 422, "at most 1000"),
        ("/messages", json.dumps([{"k" * MIB: 1}]), 422, "not a known field"),
        ("/attempts", json.dumps(dict.fromkeys(range(100_001))), 413, "100,000 keys"),
        ("/attempts", b'{"version": ' + b"9" * 5000 + b"}", 422, "not valid JSON"),
        ("/metrics", b'[{"name": "a", "steps": %b, "values": %b}]' % (wrong, wrong), 422, "steps.0"),
        ("/steps", listed(b"{}", 11_000_000), 413, "separators"),
        ("/steps", b"step,grad_norm\n" + b"1,1\n" * 200_001, 413, "200,000 records"),
        ("/steps", step.replace(b"1", b'"%bx"' % (b"1" * MIB)), 422, "whole number"),
        ("/steps", b'{"step": ' + b"[" * 100_000, 422, "too deep"),
    ]:
        reply = service.request("POST", RUN + route, body=body)
        assert (reply.status, words in reply.json()["detail"]) == (status, True), (words, reply.data)
        assert len(reply.data) < 1000
    commas = [{"text": "," * 65_536}] * 20
    assert service.request("POST", f"{RUN}/messages", json=commas).json()["count"] == 20
    assert service.request("POST", f"{RUN}/checkpoints", body=b"x" * 1000).status == 201


def test_tags_added_one_by_one_count_toward_the_limit_too(service):
    path, tags = f"{RUN}-tagged/checkpoints", [f"t{number:02}" for number in range(100)]
    service.request("POST", f"{path}?tag={'&tag='.join(tags[1:])}", body=b"x")
    assert [service.request("PUT", f"{path}/1/tags/{tag}").status for tag in ("t00", "more", "t00")] == [
        200,
        413,
        200,
    ]
    assert service.request("GET", f"{path}/1").json()["tags"] == tags


def test_a_document_at_the_deepest_nesting_allowed_can_still_be_listed(service):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    for depth, status in ((32, 201), (33, 422)):
        assert (
            service.request("PUT", f"{RUN}-{depth}", body=f'{{"config": {nested(depth)}}}').status == status
        )
        reply = service.request("POST", f"{RUN}/checkpoints?metadata={nested(depth)}", body=b"x")
        assert reply.status == status
    for path in ("/v1/projects/project/runs", f"{RUN}/checkpoints"):
        assert nested(32).encode() in service.request("GET", path).data


def test_a_run_with_all_the_metrics_that_it_may_have_still_logs_to_them(service):
    path = f"{RUN}-crowded"

    def log(name, step):
        return service.request(
            "POST", f"{path}/metrics", json=[{"name": name, "steps": [step], "values": [1]}]
        )

    service.request("PUT", path)
    log("first", 1)
    with contextlib.closing(sqlite3.connect(service.folder / "data/milepost.db")) as database, database:
        copy = "SELECT run_id, ?, attempt, first_step, last_step, extremes, points FROM blocks"
        (row,) = database.execute(f"{copy} WHERE series = 'first'", ["first"])
        rows = ((row[0], str(number), *row[2:]) for number in range(MAX_METRICS - 2))
        database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, 0)", rows)
    assert [log(*each).status for each in [("last", 1), ("more", 1), ("last", 0), ("last", 2)]] == [
        200,
        413,
        200,
        200,
    ]


@pytest.mark.parametrize("name", bombs.MANIFESTS)
def test_a_small_manifest_that_asks_for_too_much_is_not_committed(service, name):
    make, words = bombs.MANIFESTS[name]
    digest, data = bombs.as_object(make())
    assert len(data) < 100_000
    upload = f"{RUN}/uploads/{digest[:16]}"
    service.request("PUT", upload)
    service.request("POST", f"{upload}/offers", json={"digests": [digest]})
    wanted = {"digest": digest, "size": len(data), "checksum": uploads.checksum("crc32", data)}
    (put,) = service.request("POST", f"{upload}/urls", json={"objects": [wanted]}).json()["puts"]
    service.request("PUT", "/" + put["url"], body=data)
    service.request("POST", f"{upload}/confirmations", json={"ids": [put["id"]]})
    reply = service.request("POST", f"{upload}/commit", json={"manifest": digest})
    assert (reply.status in (413, 422), words in reply.json()["detail"]) == (True, True), reply.data


def test_whether_shards_cover_a_tensor_is_judged_as_by_painting_them_and_in_linear_time():
    sides = [(at, n) for at in range(3) for n in range(3 - at)]
    boxes = [Box((a, b), (m, n)) for (a, m), (b, n) in itertools.product(sides, sides) if m * n or a == b]
    for shards in itertools.combinations_with_replacement(boxes, 3):
        paint = np.zeros((2, 2))
        for (a, b), (m, n) in shards:
            paint[a : a + m, b : b + n] += 1
        assert covers((2, 2), shards) == (paint == 1).all()
    assert covers((2, 50_000), [Box((0, at), (2, 1)) for at in range(50_000)])  # a billion pairs


def values_in(item):
    inner = [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list) else []
    return 1 + sum(map(values_in, inner))


def test_the_values_in_messagepack_are_counted_exactly_whatever_their_types():
    numbers = [sign << bits for sign in (1, -1) for bits in (0, 6, 7, 8, 16, 32)]
    makers = (bytes, bytes.hex, list, lambda data: msgpack.ExtType(1, data))
    sized = [make(b"\xdd" * n) for n in (0, 1, 2, 4, 8, 16, 20, 300, 70_000) for make in makers]
    maps = [dict.fromkeys(range(n)) for n in (1, 20, 70_000)]
    for item in (None, True, 0.5, *numbers, *sized, *maps):
        around = [item, [1, 2], "more bytes than values"]
        data, count = msgpack.packb(around), values_in(around)
        assert [value_limits.msgpack_exceeds(data, limit) for limit in (count - 1, count)] == [True, False]
