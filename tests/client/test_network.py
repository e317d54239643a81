import os
import pty
import ssl
import subprocess
import sys
import time

import numpy as np
import pytest

from milepost import AuthError, IntegrityError, InvalidRequest, RemoteCheckpointRecorder, ServiceUnavailable
from tests.rig import forking
from tests.rig.proxy import Reply, flipped


def noise(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


STATE = {f"w{n}": noise(100_000, n) for n in range(6)}


def assert_loads(recorder):
    loaded = recorder.load()
    assert all(np.array_equal(loaded[name], array) for name, array in STATE.items())


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")


def lose_reply(exchange, forward):
    forward()
    return Reply(504)


def damage_request(exchange, forward):
    exchange.body = flipped(exchange.body)
    return forward()


FAULTS = {
    "reset": lambda exchange, forward: None,
    "busy": lambda exchange, forward: Reply(429),
    "lost reply": lose_reply,
    "cut body": lambda exchange, forward: Reply(
        (reply := forward()).status, reply.body, len(reply.body) // 2
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_the_first_try_of_every_request_changes_nothing(fault, proxy, open_run):
    seen = set()

    def is_first_try(exchange):
        key = (exchange.method, exchange.path, hash(exchange.body))
        return key not in seen and not seen.add(key)

    hits = proxy.fault(is_first_try, FAULTS[fault])
    recorder = RemoteCheckpointRecorder(open_run())
    assert [recorder.record(STATE).version, recorder.record(0).version] == [1, 2]
    recorder.delete(2)
    assert_loads(recorder)
    recorder.run.rewind(1)
    assert ([entry.version for entry in recorder.entries()], recorder.run.info().attempt) == ([1], 2)
    assert any(hit.path.endswith("/commit") for hit in hits)


def test_bytes_damaged_on_the_way_are_sent_or_fetched_again(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    sent = proxy.fault(lambda e: e.is_chunk, damage_request, times=2)
    recorder.record(STATE)
    fetched = proxy.fault(
        lambda e: e.is_chunk, lambda e, forward: Reply(200, flipped(forward().body)), times=2
    )
    assert_loads(recorder)
    assert len(sent) == len(fetched) == 2


def test_a_path_that_always_damages_gives_an_error_and_marks_nothing(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    recorder.record(STATE)
    proxy.fault(lambda e: e.is_chunk, lambda e, forward: Reply(200, flipped(forward().body)))
    with pytest.raises(IntegrityError, match="run@1"):
        recorder.load()
    proxy.fault(lambda e: e.is_chunk, damage_request)
    with pytest.raises(ServiceUnavailable, match="checksum"):
        recorder.record(noise(10))
    assert [entry.damaged for entry in recorder.entries()] == [False]


@pytest.mark.parametrize("backend", ["sqlite-folder", "sqlite-minio"])
def test_urls_that_expire_midway_are_renewed_and_no_chunk_travels_twice(
    backend, backend_env, new_service, new_proxy, open_run, monkeypatch
):
    monkeypatch.setattr("milepost_core.engine.window._STRAGGLER_SECS", 60)
    env = backend_env(backend) | {"MILEPOST_URL_TTL_SECS": "2"}
    if "MILEPOST_S3_ENDPOINT" in env:
        proxy = new_proxy(env["MILEPOST_S3_ENDPOINT"])
        url = new_service(**env, MILEPOST_S3_PUBLIC_ENDPOINT=proxy.url).url
    else:
        url = (proxy := new_proxy(new_service(**env).url)).url
    recorder = RemoteCheckpointRecorder(open_run(url=url))
    for method, transfer in {
        "PUT": lambda: recorder.record(STATE),
        "GET": lambda: assert_loads(recorder),
    }.items():
        is_late = lambda e, method=method: e.is_chunk and len(proxy.chunks(method)) >= 3  # noqa: E731
        proxy.fault(is_late, lambda e, forward: time.sleep(3.1) or forward(), times=1)
        transfer()
        statuses = [each.status for each in proxy.chunks(method)]
        assert 403 in statuses
        assert statuses.count(200) == len(STATE) + 1
    assert not any("Authorization" in each.headers for each in proxy.exchanges if each.is_chunk)


def test_keys_and_into_fetch_only_the_chunks_that_they_need(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    recorder.record(
        {"model": {"w": STATE["w0"], "b": noise(10)}, "optimizer": STATE | {"w0": noise(50_000, 9)}}
    )
    template = {"model": {"w": np.zeros(100_000, np.float32), "b": None}}
    for options in ({"keys": "model.*"}, {"into": template}):
        proxy.exchanges.clear()
        assert np.array_equal(recorder.load(**options)["model"]["w"], STATE["w0"])
        assert len(proxy.chunks("GET")) == 3  # with the manifest
        assert sum(each.received_bytes for each in proxy.chunks("GET")) < STATE["w0"].nbytes
    assert np.array_equal(template["model"]["w"], STATE["w0"])


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(401), AuthError),
        (Reply(503), ServiceUnavailable),
        (Reply(404, b"<h1>Not Found</h1>"), ServiceUnavailable),
        (Reply(302), ServiceUnavailable),
        (Reply(200, b"<h1>Sign in</h1>"), ServiceUnavailable),
        (Reply(200, b"{}"), ServiceUnavailable),
    ],
    ids=lambda value: getattr(value, "status", ""),
)
def test_a_look_up_that_fails_is_an_error_and_never_a_fresh_start(reply, error, proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.2")
    recorder = RemoteCheckpointRecorder(open_run())
    recorder.record({"step": 5})
    proxy.fault(lambda e: True, lambda e, forward: reply)
    for look_up in (recorder.latest, recorder.entries, recorder.load, lambda: recorder.resume({"step": 0})):
        with pytest.raises(error):
            look_up()
    proxy.mend()
    assert recorder.run.info().attempt == 1


def test_proxy_settings_are_honoured(service, new_proxy, open_run, monkeypatch):
    proxy = new_proxy(service.url)
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("://", "://me:p%40ss@"))
    with open_run() as run:
        RemoteCheckpointRecorder(run).record(STATE)
    assert len(proxy.chunks("PUT")) == len(STATE) + 1
    assert proxy.exchanges[0].headers["proxy-authorization"] == "Basic bWU6cEBzcw=="
    proxy.go_down()
    for exempt in ("127.0.0.1", "example.invalid, 10.0.0.0/8,127.0.0.0/8"):
        monkeypatch.setenv("NO_PROXY", exempt)
        assert_loads(RemoteCheckpointRecorder(open_run()))
    proxy.mend()
    proxy.exchanges.clear()
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/8,::1/128")
    assert_loads(RemoteCheckpointRecorder(open_run()))
    assert proxy.exchanges


@pytest.mark.parametrize("variable", ["MILEPOST_CA_FILE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_private_ca_is_trusted_only_when_named(
    variable, service, new_proxy, open_run, monkeypatch, tmp_path
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    url = new_proxy(service.url, tls=tls).url
    with pytest.raises(ServiceUnavailable, match="cannot trust"):
        open_run(url=url)
    monkeypatch.setenv(variable, str(certificate))
    with open_run(url=url) as run:
        RemoteCheckpointRecorder(run).record(STATE)
        assert_loads(RemoteCheckpointRecorder(run))


@pytest.mark.parametrize(
    ("name", "value"),
    [("MILEPOST_RETRY_SECS", "long"), ("MILEPOST_CACHE_BYTES", "-1"), ("MILEPOST_URL", "localhost:8470")],
)
def test_a_bad_setting_is_named(name, value, service, open_run, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidRequest, match=value):
        open_run()


def test_a_long_transfer_shows_a_bar_on_a_terminal_and_nothing_in_a_log(proxy, project):
    proxy.fault(lambda e: e.is_chunk, lambda e, forward: time.sleep(1.1) or forward())
    script = f"""
import milepost, os
milepost.RemoteCheckpointRecorder(milepost.ExperimentRun("{project}/run")).record(os.urandom(9000))
"""
    command, env = [sys.executable, "-c", script], os.environ | {"TERM": "xterm"}
    logged = forking.run(command, env=env)
    assert (logged.returncode, logged.stderr) == (0, "")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        assert forking.run(command, env=env, stderr=stderr).returncode == 0
        assert f"saving {project}/run".encode() in shown.read(4096)
