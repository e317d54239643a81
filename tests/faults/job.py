"""The client's process. It takes an order from each line of its input, and prints what comes of it."""

import base64
import hashlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode

import urllib3

import milepost
from tests.faults import contents
from tests.rig.waiting import eventually


def say(**event):
    os.write(1, json.dumps(event).encode() + b"\n")


class Job:
    def __init__(self, address, mode, folder):
        self.folder = folder
        retention = milepost.Retention(contents.KEEP_LAST, 1, "loss") if mode == "write" else None
        self.run = milepost.ExperimentRun(address, mode=mode, retention=retention)
        self.recorder = milepost.RemoteCheckpointRecorder(self.run, full_every=3, delta_threshold_bytes=0)
        self.url = "{}/v1/projects/{}/runs/{}".format(os.environ["MILEPOST_URL"], *address.split("/"))
        self.tag, self.untag, self.delete = self.recorder.tag, self.recorder.untag, self.recorder.delete

    def send_spool(self):
        self.run.flush()
        self.recorder.wait()

    def visit(self, crashes):
        self.run.log_metrics(0, {"score": 1})
        self.run.__exit__(None, OSError("a visitor's trouble") if crashes else None, None)

    def finish(self):
        self.run.finish()

    def wait_until_cancelled(self):
        eventually(lambda: self.run.cancelled)

    def save(self, step):
        say(saved=vars_of(self.recorder.record(contents.state(step), **description(step))), step=step)

    def save_in_background(self, *steps):
        """The second pushes the first into the spool, if it is still on its way."""
        futures = {
            step: self.recorder.record_async(contents.state(step), **description(step)) for step in steps
        }
        try:
            for step, future in futures.items():
                say(saved=vars_of(future.result(20)), step=step)
        except TimeoutError:
            self.recorder.wait()

    def save_and_stop(self, step):
        with milepost.StopSignal():
            signal.raise_signal(signal.SIGTERM)
            self._spool(step)
            say(spooled=step)
            signal.raise_signal(signal.SIGKILL)

    def purge_save_and_stop(self, lost, step):
        with milepost.StopSignal():
            signal.raise_signal(signal.SIGTERM)
            self._spool(lost)
            for folder in Path(os.environ["MILEPOST_CACHE_DIR"]).glob("[cs]*"):
                shutil.rmtree(folder)
            self.save_and_stop(step)

    def _spool(self, step):
        """It must be there long before a scheduler would kill the job."""
        self.recorder.record_async(contents.state(step), **description(step))
        eventually(lambda: any(Path(os.environ["MILEPOST_CACHE_DIR"]).glob("spool/*/*.save")), 7)

    def upload(self, step):
        body, labels = contents.file(step), contents.labels(step, "file")
        query = [(key, value if key == "name" else json.dumps(value)) for key, value in labels.items()]
        query += [("tag", tag) for tag in contents.first_tags(step)]
        headers = {"Idempotency-Key": f"step-{step}", "Content-Digest": digest_of(body)}
        answer = self._plainly("POST", f"/checkpoints?{urlencode(query)}", headers, body)
        say(saved=json.loads(answer), step=step)

    def load(self, version, name):
        if name == "state":
            say(loaded=contents.fingerprint(self.recorder.load(version=version)))
            return
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            self.recorder.load_files(folder, version=version)
            say(loaded=contents.fingerprint(b"".join(path.read_bytes() for path in Path(folder).iterdir())))

    def download(self, version):
        say(loaded=contents.fingerprint(self._plainly("GET", f"/checkpoints/{version}/download", {})))

    def resume(self):
        state = contents.state(0)
        entry = self.recorder.resume(state)
        say(loaded=contents.fingerprint(state), version=entry and entry.version)

    def log(self, *steps):
        for step in steps:
            self.run.log_step(milepost.StepRecord(**contents.telemetry(step)))
            self.run.log_metrics(step, {"rate": 1 / step})
            self.run.log_info(f"step {step}")
        self.run.flush()

    def _plainly(self, method, route, headers, body=None):
        """As a careful client in another language would: it retries, and checks the digest if it gets one."""
        headers |= {"Authorization": f"Bearer {os.environ['MILEPOST_TOKEN']}"}
        deadline = time.monotonic() + float(os.environ["MILEPOST_RETRY_SECS"])
        while time.monotonic() < deadline:
            try:
                reply = urllib3.request(
                    method, self.url + route, body=body, headers=headers, retries=False, timeout=4
                )
            except urllib3.exceptions.HTTPError:
                pass
            else:
                intact = reply.headers.get("Content-Digest") in (None, digest_of(reply.data))
                if intact and reply.status < 300:
                    return reply.data
                if intact and reply.status < 500 and b"digest_mismatch" not in reply.data:
                    raise RuntimeError(reply.data)
            time.sleep(0.2)
        raise milepost.ServiceUnavailable("no good answer in time")


def digest_of(body):
    return f"sha-256=:{base64.b64encode(hashlib.sha256(body).digest()).decode()}:"


def description(step):
    return contents.labels(step, "state") | {"tags": contents.first_tags(step)}


def vars_of(entry):
    return {name: getattr(entry, name) for name in entry.__dataclass_fields__.keys() - {"warnings"}}


class Echo(logging.Handler):
    def emit(self, record):
        say(logged=record.getMessage())


if __name__ == "__main__":
    logging.getLogger("milepost").addHandler(Echo())
    logging.getLogger("milepost").setLevel(logging.DEBUG)
    time.time = lambda now=time.time: now() + contents.skew_secs(os.getpid())
    job = None
    for line in sys.stdin:
        action, *arguments = json.loads(line)
        try:
            job = job or Job(*sys.argv[1:])
            getattr(job, action)(*arguments)
        except Exception as error:
            say(done=False, error=type(error).__name__, message=str(error))
        else:
            say(done=True)
