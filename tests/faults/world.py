"""One installation with its clients, all real processes, and a relay or a tap on every link between them."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.rig import forking, s3
from tests.rig.postgres import Postgres
from tests.rig.process import ROOT
from tests.rig.relay import Relay
from tests.rig.service import Service, clean_environment
from tests.rig.splice import SqlTap
from tests.rig.volume import Volume

ADDRESS, RUN = "faults/run", "/v1/projects/faults/runs/run"
RETRY_SECS, URL_SECS = 8, 2
# Short, so that leases lapse and collection works all the while.
_SETTINGS = {"URL_TTL_SECS": URL_SECS, "LEASE_SECS": 4, "GC_GRACE_SECS": 1, "GC_INTERVAL_SECS": 1}
_SETTINGS["TELEMETRY_COPY_SECS"] = 3
_HANG_SECS = 120


class Client:
    """A process of job.py. It starts again when it is next needed."""

    def __init__(self, folder, mode, env):
        self._command = [sys.executable, "-m", "tests.faults.job", ADDRESS, mode, str(folder)]
        self._env, self.process = env, None

    def ask(self, *order):
        """All that it says, up to how it ended. One that dies or hangs has the error Killed or Hung."""
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = forking.Popen(self._command, env=self._env, cwd=ROOT, **pipes)
        said, events = b"", []
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), json.dumps(order).encode() + b"\n")
        while not (ends := [event for event in events if "done" in event]):
            if not select.select([self.process.stdout], [], [], _HANG_SECS)[0]:
                events.append({"done": False, "error": "Hung"})
            elif part := os.read(self.process.stdout.fileno(), 1 << 16):
                *lines, said = (said + part).split(b"\n")
                events += map(json.loads, lines)
            else:
                events.append({"done": False, "error": "Killed"})
        return events, ends[0]

    def close(self):
        if self.process:
            with self.process:
                self.process.kill()
            self.process = None


class World:
    """`backend` is postgres-minio or sqlite-folder."""

    def __init__(self, folder, backend):
        with contextlib.ExitStack() as stack:

            def own(thing):
                return stack.enter_context(contextlib.closing(thing))

            env = {f"MILEPOST_{name}": str(value) for name, value in _SETTINGS.items()}
            self.relays, self.postgres, self.minio, self.tap = [], None, None, None
            if backend == "postgres-minio":
                self.minio = s3.Minio(folder / "minio")
                stack.callback(self.minio.start().kill)
                self.postgres = stack.enter_context(Postgres())
                self.tap = own(SqlTap(self.postgres.port))
                self.relays.append(own(Relay(self.minio.url)))
                database = self.postgres.new_database().replace(
                    f":{self.postgres.port}/", f":{self.tap.port}/"
                )
                env |= self.minio.new_bucket()
                env |= {"MILEPOST_DATABASE_URL": database, "MILEPOST_S3_ENDPOINT": self.relays[0].url}
            self.service = Service(folder / "service", env, forked=True)
            self.service_disk = own(Volume(Path(self.service.env["MILEPOST_DATA_DIR"])))
            self.client_disk = own(Volume(folder / "cache"))
            stack.callback(self.service.start().kill)
            self.relays.append(own(Relay(self.service.url)))

            env = clean_environment() | self.service.client_env() | {"MILEPOST_CONFIG_DIR": str(folder)}
            exposed = {
                "MILEPOST_URL": self.relays[-1].url,
                "MILEPOST_CACHE_DIR": str(self.client_disk.folder),
                "MILEPOST_RETRY_SECS": str(RETRY_SECS),
            }
            self.client = own(Client(folder, "write", env | exposed))
            self.guest = own(Client(folder, "write", env | {"MILEPOST_CACHE_DIR": str(folder / "guest")}))
            # With no cache, so that what it loads is what the store has.
            uncached = {"MILEPOST_CACHE_DIR": str(folder / "no-cache"), "MILEPOST_CACHE_BYTES": "0"}
            self.auditor = own(Client(folder, "read", env | uncached))
            self.close = stack.pop_all().close

    def listed(self, route):
        """All pages of a list, straight from the service."""
        items, cursor = [], ""
        while cursor is not None:
            path = f"{RUN}{route}{'&' if '?' in route else '?'}limit=1000{cursor and '&cursor=' + cursor}"
            page = self.insist("GET", path).json()
            items, cursor = items + page["items"], page["next"]
        return items

    def history_can_be_recovered(self):
        """Whether an empty database, recovered from a copy of the store, gives the same telemetry."""
        self.client.close()
        self.service.stop()  # it copies the last of the telemetry
        heir = Service(self.service.folder.with_name("heir"), forked=True)
        blobs = heir.folder / "data/blobs"
        if self.minio:
            bucket = self.service.store()
            for key in self._keys():
                (blobs / key).parent.mkdir(parents=True, exist_ok=True)
                (blobs / key).write_bytes(bucket.read(key))
        else:
            shutil.copytree(self.service_disk.folder / "blobs", blobs)
        self.service.start()
        heir.cli("admin", "recover")
        with heir:
            routes = (f"{RUN}/export?kind={kind}" for kind in ("steps", "metrics", "messages"))
            return all(heir.request("GET", route).data == self.insist("GET", route).data for route in routes)

    def delete_everything(self):
        """Returns the objects that are left once collection has had its time."""
        self.client.close()
        self.insist("DELETE", f"{RUN}?force=true")
        deadline = time.monotonic() + 30
        while (left := self._objects()) and time.monotonic() < deadline:
            time.sleep(0.3)
        return left

    def _objects(self):
        return [key for key in self._keys() if not key.startswith("_milepost/")]

    def _keys(self):
        if self.minio:
            bucket = self.service.store()
            with s3.client(self.service.env) as client:
                pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket.bucket)
                keys = [
                    each["Key"].removeprefix(bucket.prefix)
                    for page in pages
                    for each in page.get("Contents", [])
                ]
        else:
            root = self.service_disk.folder / "blobs"
            for unfinished in root.glob(".tmp/*"):  # these are left alone for an hour
                with contextlib.suppress(FileNotFoundError):
                    os.utime(unfinished, (0, 0))
            keys = [os.path.relpath(f"{at}/{name}", root) for at, _, names in os.walk(root) for name in names]
        return keys

    def insist(self, method, path, body=None):
        deadline = time.monotonic() + 30
        while (
            reply := self.service.request(method, path, json=body)
        ).status >= 500 and time.monotonic() < deadline:
            time.sleep(0.2)
        assert reply.status < 300, (path, reply.data, self.service.log()[-2000:])
        return reply
