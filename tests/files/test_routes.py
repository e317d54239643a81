import base64
import hashlib
import http.client
import io
import os
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import urllib3

from milepost import RemoteCheckpointRecorder
from milepost_server.db import tables
from tests.storage.collector import EAGER, Collector, nudged, weights


class Checkpoints:
    def __init__(self, service, project):
        self.service, self.path = service, f"/v1/projects/{project}/runs/run/checkpoints"

    def post(self, body, query="", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.service.request("POST", f"{self.path}?{query}", body=body, headers=headers)

    def post_parts(self, files, query=""):
        body, kind = urllib3.encode_multipart_formdata([("file", item) for item in files])
        return self.post(body, query, Content_Type=kind)

    def get(self, ref="latest", query="", method="GET", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.service.request(method, f"{self.path}/{ref}/download?{query}", headers=headers)

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.service.port, timeout=120))

    @property
    def authorization(self):
        return {"Authorization": f"Bearer {self.service.token}"}


@pytest.fixture
def checkpoints(service, project):
    return Checkpoints(service, project)


def saved(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_second_file_is_stored_as_differences_and_both_return_byte_for_byte(any_service, project, open_run):
    checkpoints, base = Checkpoints(any_service, project), weights(0, 2_500_000)
    files = [
        saved({"w": torch.from_numpy(nudged(base, n)), "bias": torch.ones(3), "step": n}) for n in range(2)
    ]
    form = "application/x-www-form-urlencoded"
    first, second = (
        checkpoints.post(data, f"filename=step-{n}.pt&step={n}", Content_Type=form).json()
        for n, data in enumerate(files)
    )
    assert first["files"] == [{"name": "step-0.pt", "size": len(files[0]), "format": "torch", "note": None}]
    assert (second["delta_from"], second["tensor_names"]) == (1, ["w", "bias"])
    assert second["stored_bytes"] < 0.2 * len(files[1])
    assert [checkpoints.get(version).data for version in (1, 2)] == files
    assert RemoteCheckpointRecorder(open_run(mode="read")).load()["step"] == 1


def test_labels_arrive_as_the_entrys(checkpoints):
    query = 'name=a/b&tag=x&tag=y&metrics={"val/loss":"NaN"}&metadata={"k":[1]}&timestamp_secs=5'
    reply = checkpoints.post(b"bytes", query)
    entry = reply.json()
    assert (reply.status, entry["name"], entry["tags"], entry["timestamp_secs"]) == (
        201,
        "a/b",
        ["x", "y"],
        5,
    )
    assert (entry["metrics"], entry["metadata"]) == ({"val/loss": "NaN"}, {"k": [1]})
    assert checkpoints.post(b"bytes", "metrics=a:1,a:1&metrics=b=-2e-3").json()["metrics"] == {
        "a": 1,
        "b": -0.002,
    }


def test_several_files_return_as_a_tar_or_one_by_one(checkpoints):
    files = {"model.npy": saved(torch.ones(5)), "deep/" + "é" * 100: os.urandom(3 << 20), "empty": b""}
    assert checkpoints.post_parts(files.items()).json()["kind"] == "folder"
    with tarfile.open(fileobj=io.BytesIO(checkpoints.get().data)) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == files
    assert checkpoints.get(query="file=model.npy").data == files["model.npy"]
    assert checkpoints.get(query="file=../other").json()["code"] == "file_not_found"


def test_a_record_downloads_as_safetensors_and_uploads_as_the_same_tree(checkpoints, recorder):
    state = {"model": {"w": weights(0), "b": np.arange(3)}, "moments": [weights(1)], "step": (1, None)}
    recorder.record(state)
    reply = checkpoints.get()
    assert 'filename="run-1.safetensors"' in reply.headers["Content-Disposition"]
    assert np.array_equal(safetensors.numpy.load(reply.data)["moments.0"], weights(1))
    assert safetensors.numpy.load(checkpoints.get(query="keys=model").data).keys() == {"model.w", "model.b"}
    assert "matches nothing" in checkpoints.get(query="keys=nothing").json()["detail"]
    checkpoints.post(reply.data)
    assert repr(recorder.load(version=2)) == repr(state)


def test_ranges_and_etags_follow_http(checkpoints):
    data = saved({name: torch.randn(count) for name, count in {"a": 2_200_000, "b": 7, "c": 100_000}.items()})
    checkpoints.post(data)
    etag, size = checkpoints.get(method="HEAD").headers["ETag"], len(data)
    for asked, part in {
        "0-0": slice(1),
        "700-8389000": slice(700, 8389001),
        "8800000-": slice(8800000, None),
        "-9": slice(-9, None),
    }.items():
        reply = checkpoints.get(Range=f"bytes={asked}", If_Range=etag)
        start, stop, _ = part.indices(size)
        assert (reply.status, reply.headers["Content-Range"]) == (206, f"bytes {start}-{stop - 1}/{size}")
        assert reply.data == data[part]
    past = checkpoints.get(Range=f"bytes={size}-")
    assert (past.status, past.headers["Content-Range"]) == (416, f"bytes */{size}")
    assert checkpoints.get(If_None_Match=etag).status == 304
    checkpoints.post(b"newer")
    assert checkpoints.get(Range="bytes=2-", If_Range=etag).data == b"newer"


def test_an_idempotency_key_gives_one_entry_and_cannot_be_used_for_other_bytes(checkpoints):
    data = os.urandom(2 << 20)
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda _: checkpoints.post(data, Idempotency_Key="once").json(), range(3))
    assert [reply["version"] for reply in replies] == [1, 1, 1]
    for body, query in ((data[1:], ""), (data, "step=1")):
        assert (
            checkpoints.post(body, query, Idempotency_Key="once").json()["code"] == "idempotency_key_reused"
        )
    digest = f"sha-256=:{base64.b64encode(hashlib.sha256(data).digest()).decode()}:"
    assert checkpoints.post(data, Content_Digest=digest).json()["version"] == 2
    checkpoints.service.request("DELETE", f"{checkpoints.path}/1")
    assert checkpoints.post(data, Idempotency_Key="once").json()["code"] == "idempotency_key_spent"


MULTIPART = {"Content_Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\ndata\r\n'


@pytest.mark.parametrize(
    ("body", "query", "headers", "words"),
    [
        (b"", "filename=model.pt", {}, "empty"),
        (b"x", "", {"Content_Encoding": "gzip"}, "Content-Encoding"),
        (b"x", "tags=a", {}, "tags is not a known parameter"),
        (b"x", "step=-1", {}, "step"),
        (b"x", "metrics=loss", {}, "NAME=NUMBER"),
        (b"x", "metadata=[1]", {}, "metadata"),
        (b"x", "filename=..%2Fx", {}, "cannot name a file"),
        (b"x", "filename=/etc/x", {}, "cannot name a file"),
        (b"x", "", {"Content_Digest": "sha-256=:AAAA:"}, "does not match"),
        (b"x", "", {"Content_Digest": "md5=:AAAA:"}, "sha-256"),
        (PART % b"a", "", MULTIPART, "cut short"),
        (PART % b"../a" + b"--b--", "", MULTIPART, "cannot name a file"),
        (PART % b"a" * 2 + b"--b--", "", MULTIPART, "two files"),
        (
            b'--b\r\nContent-Disposition: form-data; name="step"\r\n\r\n1\r\n--b--',
            "",
            MULTIPART,
            "in the query",
        ),
        (b"not multipart at all", "", MULTIPART, "multipart body"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_upload_is_refused_and_makes_not_even_the_run(body, query, headers, words, checkpoints):
    reply = checkpoints.post(body, query, **headers)
    assert (reply.status, words in reply.json()["detail"]) == (422, True), reply.json()
    assert checkpoints.get().json()["code"] == "run_not_found"


def test_a_cut_upload_leaves_nothing_and_a_cut_download_lets_go_of_its_lease(new_service, project):
    service = new_service(**EAGER)
    checkpoints = Checkpoints(service, project)
    with checkpoints.connect() as connection:
        connection.request(
            "POST",
            checkpoints.path,
            bytes(5 << 20),
            checkpoints.authorization | {"Content-Length": str(9 << 20)},
        )
    assert checkpoints.post(os.urandom(40 << 20)).json()["version"] == 1
    with checkpoints.connect() as connection, closing(Collector(service, project)) as collector:
        connection.request("GET", f"{checkpoints.path}/1/download", headers=checkpoints.authorization)
        with connection.getresponse() as response:
            response.read(10)
            assert len(collector.rows(tables.leases)) == 1
        connection.close()
        deadline = time.monotonic() + 20
        while collector.rows(tables.leases) and time.monotonic() < deadline:
            time.sleep(0.05)
        service.request("DELETE", f"{checkpoints.path}/1")
        collector.assert_nothing_is_left()
    assert {path.name.partition("-")[0] for path in Path(service.env["MILEPOST_DATA_DIR"]).iterdir()} == {
        "blobs",
        "milepost.db",
    }
    assert "Traceback" not in service.log()


def test_a_damaged_chunk_never_downloads_as_a_complete_file(new_service, project):
    checkpoints = Checkpoints(service := new_service(), project)
    checkpoints.post(os.urandom(17 << 20))
    last = next(key for key, size in service.store().sizes().items() if 1 << 20 < size < 2 << 20)
    service.store().delete(last)
    with pytest.raises(urllib3.exceptions.ProtocolError):
        checkpoints.get()
    assert checkpoints.get(Range="bytes=-5").json()["code"] == "integrity_error"
