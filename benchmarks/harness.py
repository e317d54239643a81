"""What the benchmarks share: a service to run against, a stopwatch and a table."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.distant import relayed
from tests.rig.postgres import Postgres
from tests.rig.s3 import Minio
from tests.rig.service import Service


@contextlib.contextmanager
def serving(backend="sqlite-folder", distant=False, tls=False, **env):
    """A new service, with this process's client pointed at it.

    If `distant`, the client, the service and the store are each far from both others. `tls` is the store's.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def reach(url):
            return stack.enter_context(relayed(url)) if distant else url

        if "postgres" in backend:
            env["MILEPOST_DATABASE_URL"] = stack.enter_context(Postgres()).new_database()
        if tls:
            env |= _new_certificate(folder)
        if "minio" in backend:
            store = stack.enter_context(Minio(folder / "minio", certificates=folder if tls else None))
            env |= store.new_bucket() | {"MILEPOST_S3_ENDPOINT": reach(store.url)}
        service = stack.enter_context(Service(folder / "service", env))
        os.environ.update(service.client_env(), MILEPOST_CACHE_DIR=str(folder / "cache"))
        os.environ["MILEPOST_URL"] = reach(service.url)
        yield service


def _new_certificate(folder):
    """This process and its children trust it from now on."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=store"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout private.key -out public.crt"
    subprocess.run(["openssl", *request.split(), *files.split()], cwd=folder, check=True, capture_output=True)
    os.environ.update(trust := dict.fromkeys(("SSL_CERT_FILE", "AWS_CA_BUNDLE"), str(folder / "public.crt")))
    return trust


def empty_cache():
    shutil.rmtree(os.environ["MILEPOST_CACHE_DIR"], ignore_errors=True)


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


class Figures(NamedTuple):
    secs: float
    own_cpu_secs: float
    # Of the whole machine: the client, the service, its database and the store.
    all_cpu_secs: float
    # How far this process's memory rose at its peak.
    mib: int


def measure(action):
    os.sync()  # or the kernel would still be writing out the try before
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = memory("VmRSS"), time.process_time(), _busy_secs()
    secs = seconds(action)
    return Figures(
        secs, time.process_time() - before[1], _busy_secs() - before[2], (memory("VmHWM") - before[0]) >> 20
    )


def memory(field, pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def _busy_secs():
    user, nice, system, _, _, irq, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + soft) / os.sysconf("SC_CLK_TCK")


def in_a_fork(function, *arguments):
    """So that no try inherits the memory or the connections of another."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function(*arguments)))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row), "|")
    print(flush=True)
