import contextlib
import http.server
import json
import math
import os
import socket
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook

from milepost import AuthError, InvalidRequest, StepRecord
from milepost_server.usecases import calling
from tests.rig import forking
from tests.rig.waiting import eventually

HOSTS = {"MILEPOST_WEBHOOK_HOSTS": "127.0.0.1"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.calls.append((self.path, dict(self.headers), body, status))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.calls, self.status = f"http://127.0.0.1:{self.server_port}", [], 200

    def events(self, kind=None):
        """Those that it has accepted, each once."""
        taken = {
            headers["webhook-id"]: json.loads(body)
            for _, headers, body, status in self.calls
            if status == 200
        }
        return [event for event in taken.values() if kind in (None, event["type"])]


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_every_event_arrives_signed_and_as_text(backend, shared_service, receiver, save, team, project):
    shared_service(backend, **HOSTS)
    secret = team().add_webhook(f"{receiver.url}/all").secret
    good, bad = save("good", 0.5), save("bad", 0.5)
    team().set_alias("production", f"{project}/good@1")
    good.run.finish()
    bad.run.log_step(StepRecord(2, 1.0, loss=math.nan))
    bad.record({"a": 1}, step=3)
    bad.run.fail("<!channel> & <http://x|*y*>")
    eventually(lambda: len(receiver.events()) == 7)
    for _, headers, body, _ in receiver.calls:
        Webhook(secret).verify(body, headers)
    assert [each["data"]["checkpoint"] for each in receiver.events("alias.moved")] == [f"{project}/good@1"]
    assert len(receiver.events("checkpoint.saved")) == 3 and len(receiver.events("run.finished")) == 1
    ((diverged,), (failed,)) = receiver.events("run.diverged"), receiver.events("run.failed")
    assert (diverged["data"]["step"], diverged["data"]["last_healthy"]) == (2, f"{project}/bad@1")
    assert f"{project}/bad@1" in diverged["text"] and diverged["text"].endswith(f"/#/{project}/bad")
    assert "&lt;!channel&gt; &amp; &lt;" in failed["text"] and failed["mrkdwn"] is False
    assert failed["data"]["reason"].startswith("<!channel>")


def test_replicas_announce_a_divergence_and_a_lost_job_once(new_service, receiver, save, team, project):
    env = HOSTS | {"MILEPOST_LEASE_SECS": "2", "MILEPOST_PUBLIC_URL": "https://milepost.test/"}
    first = new_service("postgres-minio", MILEPOST_GC_INTERVAL_SECS="0", **env)
    new_service(**{name: value for name, value in first.env.items() if "_DIR" not in name})
    team().add_webhook(receiver.url, events=["run.diverged", "run.lost"])
    dying = "import milepost, os; milepost.RemoteCheckpointRecorder().record(1); os._exit(1)"
    forking.run([sys.executable, "-c", dying], env=os.environ | {"MILEPOST_RUN": f"{project}/dead"})
    # One job displaces another that lives on, and then both die.
    for job, method, path, body in [
        ("first", "PUT", "", {}),
        ("second", "POST", "/attempts", {"resumes": True}),
        ("first", "POST", "/heartbeat", {"attempt": 1}),
    ]:
        address = f"/v1/projects/{project}/runs/contested{path}"
        assert first.request(method, address, json=body, headers={"Milepost-Job": job}).status < 300
    recorder = save("run", 0.5)

    def diverge(step):
        recorder.run.log_step(StepRecord(step, 1.0, loss=math.nan))
        recorder.record({"a": step}, step=step)
        assert recorder.run.info().diverged_step is not None

    def told(kind, run):
        return [each["data"] for each in receiver.events(kind) if each["data"]["run"] == f"{project}/{run}"]

    diverge(2)
    diverge(3)
    recorder.resume({"a": 0})  # a restart from after the divergence is no news
    diverge(4)
    recorder.run.rewind(1)
    diverge(2)
    recorder.run.finish()
    eventually(lambda: told("run.lost", "dead") and len(told("run.diverged", "run")) >= 2)
    eventually(lambda: told("run.lost", "contested"))
    metrics = first.request("GET", "/metrics").data.decode()
    assert "milepost_diverged_runs 1.0" in metrics and "milepost_lost_runs 2.0" in metrics
    (lost,) = told("run.lost", "dead")
    assert (lost["last_healthy"], lost["link"]) == (
        f"{project}/dead@1",
        f"https://milepost.test/#/{project}/dead",
    )
    assert len(told("run.diverged", "run")) == 2


def test_a_message_outlasts_a_refusal_and_a_kill_and_follows_no_redirect(
    new_service, receiver, save, team, project
):
    service, receiver.status = new_service(**HOSTS), 307
    hook = team().add_webhook(f"{receiver.url}/hush-hush", events="checkpoint.saved")
    save("run", 0.5)
    (failure,) = eventually(team().webhook_failures)
    assert (failure.webhook, failure.type) == (hook.id, "checkpoint.saved") and "redirect" in failure.error
    service.kill()
    receiver.status = 200
    service.start()
    eventually(lambda: not team().webhook_failures(), 90)
    assert {(path, headers["webhook-id"]) for path, headers, *_ in receiver.calls} == {
        ("/hush-hush", failure.id)
    }
    assert len(receiver.events()) == 1 and "hush-hush" not in service.log() + str(team().audit_log())


def test_only_an_admin_adds_one_and_only_for_a_listed_host(
    new_service, shared_service, receiver, team, project, new_token
):
    shared_service("sqlite-folder")
    with pytest.raises(InvalidRequest, match="MILEPOST_WEBHOOK_HOSTS"):
        team().add_webhook(receiver.url)
    listed = receiver.url.removeprefix("http://")
    service = new_service(MILEPOST_WEBHOOK_HOSTS=f"{listed}, other.invalid:1")
    for url in (
        "http://127.0.0.1/",
        f"ftp://{listed}/",
        f"http://{listed}@a.invalid/",
        f"http://a.invalid\\@{listed}/",
        listed,
    ):
        with pytest.raises(InvalidRequest):
            team().add_webhook(url)
    for events in ([], ["run.exploded"]):
        with pytest.raises(InvalidRequest, match="events"):
            team().add_webhook(receiver.url, events=events)
    with pytest.raises(AuthError):
        team(token=new_token(service, "write")["token"]).add_webhook(receiver.url)
    secret = service.cli("webhook", "add", project, receiver.url).stdout.strip()
    assert team().add_webhook(receiver.url, events=["run.lost"]).secret == secret
    assert [hook.events for hook in team().webhooks()] == [["run.lost"]]
    assert secret not in service.cli("webhook", "list", project, "--json").stdout
    team().remove_webhook(receiver.url)
    assert team().webhooks() == [] and receiver.calls == []


def test_a_divergence_is_announced_though_the_job_goes_back_at_once(shared_service, receiver, save, team):
    shared_service("sqlite-folder", **HOSTS)
    team().add_webhook(receiver.url, events="run.diverged")
    recorder = save("run", 0.5)
    recorder.run.log_step(StepRecord(2, 1.0, loss=math.nan))
    recorder.run.flush()
    recorder.resume({"w": None}, healthy=True)
    assert [each["data"]["step"] for each in eventually(receiver.events)] == [2]


def test_a_receiver_that_drips_is_cut_off_and_its_url_is_not_logged(monkeypatch, caplog):
    monkeypatch.setattr(calling, "_ANSWER_SECS", 0.2)
    monkeypatch.setattr(calling, "_CONNECT_SECS", 0.2)
    # No single read times out, however busy the machine is.
    monkeypatch.setattr(calling.urllib3, "Timeout", lambda **_: 60)

    def drip(listener):
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            connection.sendall(b"HTTP/1.1 500 Sorry\r\nmalformed\r\n")
            while True:
                connection.sendall(b"x")
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=drip, args=[listener], daemon=True)).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/hush-hush"
        hook, delivery = SimpleNamespace(url=url, secret=""), SimpleNamespace(uid="msg_1", body=b"{}")
        assert calling.send(hook, delivery, ["127.0.0.1"])
        thread.join()
    assert "hush-hush" not in caplog.text
