"""The client against a mock of the service and the store, which sends what no real one would."""

import http.server
import itertools
import json
import re
import threading
import tracemalloc
import zlib

import pytest

from milepost import (
    DeserializeError,
    ExperimentRun,
    IntegrityError,
    RemoteCheckpointRecorder,
    ServiceUnavailable,
)
from milepost._client import settings, transport
from milepost._client.routes import ServiceClient
from milepost._client.upload import Uploader
from milepost.errors import TooLarge
from milepost_core.engine.buffers import Scratch
from milepost_core.engine.writer import write_manifest
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.references import Address
from tests.rig import bombs

MIB = 1 << 20
RUN = dict.fromkeys(("id", "project", "name"), "x") | dict.fromkeys(("reason", "parent"))
RUN |= {"state": "running", "attempt": 1, "config": {}, "retention": {}, "created_at": 0, "heartbeat_at": 0}


class Mock(http.server.ThreadingHTTPServer):
    """`answers` maps a pattern over the method and path to JSON, bytes, or a function of the handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.answers, self.asked = f"http://127.0.0.1:{self.server_port}", {"/run$": RUN}, []

    def offer(self, digest, data, url="store/object"):
        lease = {"id": "0123456789", "entry": {"version": 1}, "manifest": digest, "lease_secs": 300}
        self.answers |= {"/leases$": lease, "/chunks/urls$": {"urls": {digest: url}}, "/store/": data}

    def handle_error(self, request, client_address):
        pass  # the client hangs up on purpose


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = f"{self.command} {self.path.partition('?')[0]}"
        self.server.asked.append((asked, self.headers.get("Authorization")))
        found = next((value for key, value in self.server.answers.items() if re.search(key, asked)), {})
        if callable(found):
            return found(self)
        return self.send([found if isinstance(found, bytes) else json.dumps(found).encode()])

    def send(self, parts, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.writelines(parts)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {"URL": server.url, "TOKEN": "any", "RETRY_SECS": "0"}.items():
            monkeypatch.setenv(f"MILEPOST_{name}", value)
        yield server
        server.shutdown()


@pytest.fixture
def reader(mock):
    with ExperimentRun("project/run", mode="read") as run:
        yield RemoteCheckpointRecorder(run)


def endless(**headers):
    return lambda handler: handler.send(itertools.repeat(bytes(MIB)), **headers)


def zipped(handler):
    packer = zlib.compressobj(1, wbits=31)
    first, later = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    handler.send([first, later * 2000], Content_Encoding="gzip")


ANSWERS = {
    "endless": endless(),
    "declared huge": endless(Content_Length=10**15),
    "2 GB when unzipped": zipped,
    "deep": b"[" * 100_000 + b"]" * 100_000,
    "deep in a field": b'{"next": null, "items": [{"version": %b}]}' % (b"[" * 1020 + b"]" * 1020),
    "tiny items": lambda handler: handler.send([b"[", *[b"{}," * MIB] * 20, b"{}]"]),
    "pages in a circle": {"items": [{"version": 1}], "next": "1"},
    "of another shape": {"items": [{"version": "one"}], "next": None},
}


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_that_no_service_would_give_is_an_error_in_bounded_memory(name, mock, reader):
    mock.answers["/checkpoints$"] = ANSWERS[name]
    tracemalloc.start()
    try:
        with pytest.raises(ServiceUnavailable):
            reader.entries()
        assert tracemalloc.get_traced_memory()[1] < 450 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", bombs.MANIFESTS)
def test_a_small_manifest_that_asks_for_too_much_is_not_loaded(name, mock, reader):
    make, words = bombs.MANIFESTS[name]
    mock.offer(*bombs.as_object(make()))
    with pytest.raises((DeserializeError, TooLarge), match=words):
        reader.load(keys=["*"])


def test_a_list_whose_pages_never_end_is_an_error(mock, reader, monkeypatch):
    monkeypatch.setattr(transport, "_MAX_PAGES", 20)
    pages = (b'{"items": [], "next": "%d"}' % number for number in itertools.count())
    mock.answers["/checkpoints$"] = lambda handler: handler.send([next(pages)])
    with pytest.raises(ServiceUnavailable, match="does not end"):
        reader.entries()


def test_only_http_is_spoken_to_the_store(mock, reader, tmp_path):
    digest, data = bombs.as_object(Manifest(1, [], [], 0).pack())
    (tmp_path / "object").write_bytes(data)
    for url in ((tmp_path / "object").as_uri(), mock.url.replace("http", "ftp"), "http://["):
        mock.offer(digest, data, url)
        with pytest.raises(ServiceUnavailable, match="not HTTP"):
            reader.load()


def test_no_chunk_is_sent_that_was_not_offered(mock):
    put = {"id": "0123456789", "digest": "ab" * 32, "url": "store/object", "headers": {}}
    mock.answers[r"PUT .*/uploads/"] = {"checksum": "crc32", "lease_secs": 300, "entry": None}
    mock.answers["/urls$"] = {"puts": [put], "refused": [], "stored": []}
    client = ServiceClient(settings.endpoint()).run(Address("project", "run"))
    upload = Uploader(client, "0123456789")
    with pytest.raises(ServiceUnavailable, match="signs no URL"):
        write_manifest(Manifest(1, [], [], 0), upload, Scratch())
    upload.close(None)
    assert all("/v1/" in asked for asked, _ in mock.asked)


def test_the_store_gets_no_token_and_can_neither_swap_an_object_nor_redirect(mock, reader):
    (digest, data), (_, other) = (bombs.as_object(Manifest(n, [], [], 0).pack()) for n in (1, 2))

    def redirect(handler):
        handler.send([], 307, Location=f"{mock.url}/elsewhere")

    for stored, error in [
        (other, IntegrityError),
        (data[:48] + other[48:], IntegrityError),
        (endless(), ServiceUnavailable),
        (redirect, ServiceUnavailable),
    ]:
        mock.offer(digest, stored)
        with pytest.raises(error):
            reader.load()
    mock.offer(digest, data)
    assert reader.load() == 1
    assert {each for each in mock.asked if "/v1/" not in each[0]} == {("GET /store/object", None)}
