"""The service on databases and disks that are full, old, pooled, read-only or shared."""

import contextlib
import json
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from milepost import InvalidRequest, RemoteCheckpointRecorder, ServiceUnavailable, StepRecord
from milepost_server import disk
from milepost_server.db.database import Database
from tests.rig.postgres import PgBouncer, Postgres
from tests.rig.volume import Volume
from tests.rig.waiting import eventually
from tests.storage.collector import EAGER, Collector, weights


@pytest.mark.parametrize("filled_by", ["saves", "another program"])
def test_on_a_full_disk_saves_are_refused_and_loading_and_freeing_work(
    filled_by, new_service, open_run, project, monkeypatch
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")
    service = new_service(start=False, **EAGER)
    with contextlib.closing(Volume(Path(service.env["MILEPOST_DATA_DIR"]), "48m")) as volume:
        if not volume.mounted:
            pytest.skip("this user may not mount a tmpfs")
        service.start()
        recorder = RemoteCheckpointRecorder(open_run())
        for seed in range(3):
            recorder.record(weights(seed, 1_000_000))
        if filled_by == "another program":
            with contextlib.suppress(OSError), (volume.folder / "other").open("wb", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass
            assert service.request("GET", "/readyz").status == 503
        with pytest.raises(ServiceUnavailable, match="disk is full"):
            for seed in range(3, 20):
                recorder.record(weights(seed, 1_000_000))
        path = f"/v1/projects/{project}/runs/run/checkpoints"
        refused = service.request("POST", path, body=bytes(4 << 20))
        assert (refused.status, refused.json()["code"], refused.headers["Retry-After"]) == (
            503,
            "disk_full",
            "1",
        )

        service.restart()
        assert np.array_equal(recorder.load(version=1), weights(0, 1_000_000))
        assert service.request("GET", f"{path}/2/download").status == 200
        for entry in recorder.entries():
            recorder.delete(entry.version)
        with contextlib.closing(Collector(service, project)) as collector:
            collector.expire_urls()
        assert json.loads(service.cli("admin", "gc", "--json").stdout)["bytes_freed"] > 9_000_000
        assert (service.request("GET", "/readyz").status, recorder.record(1).version > 3) == (200, True)
        service.kill()


def test_an_old_sqlite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(InvalidRequest, match=r"SQLite 3\.35"):
        Database(tmp_path / "db")


@pytest.mark.parametrize(("kind", "mode"), [("nfs4", "delete"), ("lustre", "delete"), ("ext4", "wal")])
def test_sqlite_has_no_write_ahead_log_on_a_network_file_system(kind, mode, tmp_path, monkeypatch, caplog):
    (home := tmp_path / "my home").mkdir()
    (tmp_path / "mounts").write_text(
        f"a / nfs rw 0 0\nb {tmp_path}/my\\040home {kind} rw 0 0\nc {home.parent}/my tmpfs rw 0 0\n"
    )
    monkeypatch.setattr(disk, "_MOUNTS", tmp_path / "mounts")
    with contextlib.closing(Database(home / "db")) as database, database.read() as sql:
        assert sql.exec_driver_sql("PRAGMA journal_mode").scalar() == mode
    assert (kind in caplog.text) == (mode == "delete")


def test_a_database_that_has_become_read_only_is_not_ready_until_it_takes_writes(
    new_service, postgres, open_run, monkeypatch
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    service = new_service("postgres-folder")
    recorder, name = (
        RemoteCheckpointRecorder(open_run()),
        service.env["MILEPOST_DATABASE_URL"].rpartition("/")[2],
    )
    postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    postgres.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
    assert (service.request("GET", "/readyz").status, recorder.entries()) == (503, [])
    with pytest.raises(ServiceUnavailable, match="read-only"):
        recorder.record(1)
    postgres.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    eventually(lambda: service.request("GET", "/readyz").status == 200)
    assert recorder.record(1).version == 1


def test_pgbouncer_in_transaction_mode_gives_no_error(new_service, postgres, open_run):
    def job(number):
        recorder = RemoteCheckpointRecorder(open_run(f"run-{number}"))
        for step in range(8):
            recorder.run.log_step(StepRecord(step, 1.0))
            recorder.record(step)
        return recorder.load()

    with PgBouncer(postgres) as pooler:
        service = new_service(
            MILEPOST_DATABASE_URL=postgres.new_database().replace(f":{postgres.port}/", f":{pooler.port}/")
        )
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(job, range(4))) == [7] * 4
        assert '"status": 5' not in service.log()


def test_postgres_is_verified_with_the_settings_that_the_docs_give(new_service):
    server = Postgres(fsync=False)
    key, certificate = (server.folder / "data" / f"server.{suffix}" for suffix in ("key", "crt"))
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
        **server.as_user,
    )
    server.flags.append("-l")
    with server:
        url = f"{server.new_database()}?sslmode=verify-full&sslrootcert={certificate}"
        assert new_service(MILEPOST_DATABASE_URL=url).request("GET", "/readyz").status == 200
