"""The service before a store that is silent, busy, or not quite like the others."""

import contextlib
import itertools
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest

from milepost import ExperimentRun, RemoteCheckpointRecorder, StepRecord
from milepost_core.format import journal
from tests.rig import forking, s3
from tests.rig.process import free_ports
from tests.rig.relay import BUSY, Answer, Call, Relay
from tests.rig.waiting import eventually
from tests.storage.collector import EAGER, Collector

RUN = "/v1/projects/project/runs/run"


@pytest.fixture
def relay(minio):
    with contextlib.closing(Relay(minio.url)) as between:
        between.env = minio.new_bucket() | {"MILEPOST_S3_ENDPOINT": between.url}
        yield between


def saves_and_loads():
    with ExperimentRun("project/run") as run:
        recorder = RemoteCheckpointRecorder(run)
        return recorder.load(version=recorder.record("whole").version) == "whole"


def test_jobs_start_log_and_end_while_the_store_is_silent_and_requests_pile_up_in_it(relay, new_service):
    service, release, stuck = new_service(**relay.env), threading.Event(), []
    assert saves_and_loads()
    relay.rule = lambda call: (stuck.append(call), release.wait(100), call.forward())[2]

    def job(number):
        with ExperimentRun(f"project/job-{number}") as run:
            assert RemoteCheckpointRecorder(run).resume({}) is None
            run.log_step(StepRecord(1, 1.0))
        return run.info().state, len(run.steps())

    with ThreadPoolExecutor(200) as pool:
        try:
            reads = [pool.submit(service.request, "GET", f"{RUN}/checkpoints/1") for _ in range(150)]
            eventually(lambda: len(stuck) >= 32)
            assert set(pool.map(job, range(40), timeout=25)) == {("finished", 1)}
        finally:
            release.set()
    assert {read.result().status for read in reads} == {200, 503}


def test_plain_downloads_ride_out_a_store_that_often_answers_503(relay, new_service):
    service, turns = new_service(**relay.env), itertools.count()
    body = np.random.default_rng(0).bytes(20 << 20)
    service.request("POST", f"{RUN}/checkpoints", body=body)
    relay.rule = lambda call: BUSY if next(turns) % 4 else call.forward()
    assert service.request("GET", f"{RUN}/checkpoints/1/download").data == body


@pytest.mark.parametrize("refused", [0, 1])
def test_a_503_during_the_probe_changes_no_workers_checksum(refused, relay, new_service):
    probes = []

    def rule(call):
        if call.method == "PUT" and "/probe-" in call.path:
            probes.append(call)
        return BUSY if probes[refused:] == [call] else call.forward()

    relay.rule, service = rule, new_service(start=False, **relay.env)
    command = [sys.executable, "-m", "milepost", "serve", "--port", str(service.port), "--workers", "2"]
    service.spawn(command, lambda *a, **k: forking.Popen(*a, forking.SERVICE, **k), env=service.env)
    service.wait_until_ready()
    assert saves_and_loads()
    opened = [service.request("PUT", f"{RUN}/uploads/0123456789").json() for _ in range(8)]
    assert ({each["checksum"] for each in opened}, len(probes)) == ({"crc32"}, 3)
    service.stop()


def test_an_endpoint_without_a_region_takes_the_buckets(new_service, tmp_path):
    with s3.Minio(tmp_path / "minio", region="eu-west-1") as store:
        env = store.new_bucket()
        new_service(**env, AWS_REGION="eu-west-1").kill()
        service = new_service(**env, MILEPOST_DATA_DIR=str(tmp_path / "service-0/data"))
        assert (service.request("GET", "/readyz").status, saves_and_loads()) == (200, True)


def test_a_store_that_refuses_signed_urls_is_not_ready(relay, new_service):
    refusal = Answer(400, [], b"<Code>AuthorizationQueryParametersError</Code>")
    relay.rule = lambda call: refusal if "Signature=" in call.path else call.forward()
    service = new_service(**relay.env)
    reply = service.request("GET", "/readyz")
    assert (reply.status, "AWS_REGION" in reply.json()["detail"]) == (503, True)
    relay.rule = Call.forward
    assert service.request("GET", "/readyz").status == 200


def test_a_store_may_need_the_bucket_in_the_host_name(new_service, tmp_path, monkeypatch):
    """No name resolves here, so a proxy on loopback leads to the store."""
    monkeypatch.setenv("MINIO_DOMAIN", "store.invalid")
    with s3.Minio(tmp_path / "minio") as store, contextlib.closing(Relay(store.url)) as proxy:
        hosts = set()
        proxy.rule = lambda call: hosts.add(urlsplit(call.path).hostname) or call.forward()
        through = {"HTTP_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"}
        env = store.new_bucket() | through | {"MILEPOST_S3_ENDPOINT": "http://store.invalid"}
        new_service(**env, MILEPOST_S3_ADDRESSING="virtual")
        for name, value in through.items():
            monkeypatch.setenv(name, value)
        assert saves_and_loads()
    assert hosts == {f"{urlsplit(env['MILEPOST_STORAGE_URL']).hostname}.store.invalid"}


def test_the_service_honours_a_range_in_no_proxy(new_service):
    service = new_service(
        "sqlite-minio", HTTP_PROXY=f"http://127.0.0.1:{free_ports()}", NO_PROXY="127.0.0.0/8"
    )
    assert (service.request("GET", "/readyz").status, saves_and_loads()) == (200, True)


def test_a_versioned_bucket_is_not_said_to_be_freed_and_no_request_has_two_checksums(relay, new_service):
    service, sums = new_service(**relay.env, **EAGER), []
    bucket = service.store().bucket
    with s3.client(service.env) as client:
        client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    relay.rule = lambda call: (
        sums.append({"content-md5", "x-amz-checksum-crc32"} & set(call.headers)) or call.forward()
    )
    assert saves_and_loads()
    service.request("DELETE", RUN)
    held = sum(service.store().sizes().values())
    with contextlib.closing(Collector(service, "project")) as collector:
        collector.expire_urls()
    report = json.loads(service.cli("admin", "gc", "--json").stdout)
    assert (report["bytes_freed"], report["bytes_left_as_versions"], max(map(len, sums))) == (0, held, 1)


def test_the_newest_journal_entries_are_found_in_a_store_that_lists_in_no_order(relay, new_service):
    service, keys = new_service(start=False, **relay.env), [f"{journal.PREFIX}{n:03}" for n in range(250)]

    def backwards(call):
        if "list-type=2" not in call.path:
            return call.forward()
        start, size = (
            int((re.findall(rf"{name}=(\d+)", call.path) or [0])[0]) for name in ("token", "max-keys")
        )
        page = "".join(
            f"<Contents><Key>some/prefix/{key}</Key><Size>1</Size></Contents>"
            for key in keys[::-1][start : start + size]
        )
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{start + size}</NextContinuationToken>"
        return Answer(
            200, [], f"<ListBucketResult>{page}{more * (start + size < 250)}</ListBucketResult>".encode()
        )

    relay.rule = backwards
    with contextlib.closing(Collector(service, None)) as collector:
        assert [key for key, _ in collector.replica.store.listing(journal.PREFIX, 100)] == keys[:100]
