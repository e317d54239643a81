import contextlib
import sqlite3
import stat
import sys
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from milepost import AuthError, ExperimentRun, RemoteCheckpointRecorder, ServiceUnavailable
from milepost_server.db import installation, tables
from milepost_server.db.database import Database
from tests.rig import forking
from tests.rig.process import free_ports
from tests.rig.s3 import Minio


def refusal(service):
    """The one line with which a service declines to start."""
    command = [sys.executable, "-m", "milepost", "serve", "--port", str(service.port)]
    result = forking.run(command, forking.SERVICE, env=service.env, timeout=90)
    assert result.returncode != 0
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-folder"])
def test_the_migrations_give_exactly_the_tables_that_the_code_expects(backend, backend_env, tmp_path):
    with contextlib.closing(
        Database(backend_env(backend).get("MILEPOST_DATABASE_URL", tmp_path / "db"))
    ) as database:
        assert installation.install(database) == installation.install(database)
        with database.read() as sql:
            assert compare_metadata(MigrationContext.configure(sql), tables.metadata) == []


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_two_services_that_start_at_once_on_a_new_database_serve_the_same_runs(backend, new_service):
    first = new_service(backend, start=False, MILEPOST_ADMIN_TOKEN=None)
    second = new_service(start=False, **first.env | {"MILEPOST_ADMIN_TOKEN": None})
    for step in ("launch", "wait_until_ready"):
        for service in (first, second):
            getattr(service, step)()
    token = (Path(first.env["MILEPOST_DATA_DIR"]) / "admin-token").read_text().strip()
    with ExperimentRun("project/run", url=first.url, token=token) as run:
        RemoteCheckpointRecorder(run).record("shared")
    with ExperimentRun("project/run", url=second.url, token=token, mode="read") as run:
        assert RemoteCheckpointRecorder(run).load() == "shared"


def test_on_the_same_account_the_client_needs_no_configuration(new_service, new_proxy, monkeypatch):
    service = new_service(MILEPOST_ADMIN_TOKEN=None)
    config = Path(service.env["MILEPOST_CONFIG_DIR"])
    monkeypatch.delenv("MILEPOST_URL")
    monkeypatch.setenv("MILEPOST_CONFIG_DIR", str(config))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_ports()}")
    with ExperimentRun("project/run") as run:
        RemoteCheckpointRecorder(run).record(1)
        service.restart()
        assert RemoteCheckpointRecorder(run).load() == 1
    for secret in (config / "local-server.json", service.folder / "data/admin-token"):
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    with pytest.raises(AuthError, match="no token for"):  # a saved token goes to no other service
        ExperimentRun("project/run", url=new_proxy(service.url).url)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"MILEPOST_DATABASE_URL": "mysql://user:hunter2@host/db"}, "MILEPOST_DATABASE_URL"),
        (
            {"MILEPOST_DATABASE_URL": "postgresql://user:hunter2@127.0.0.1:{closed}/db"},
            "database is not available",
        ),
        ({"MILEPOST_STORAGE_URL": "bucket"}, "MILEPOST_STORAGE_URL"),
        ({"MILEPOST_S3_ENDPOINT": "http://127.0.0.1:{closed}"}, "MILEPOST_STORAGE_URL"),
        ({"MILEPOST_S3_ENDPOINT": "minio:9000"}, "MILEPOST_S3_ENDPOINT"),
        ({"MILEPOST_GC_GRACE_SECS": "soon"}, "MILEPOST_GC_GRACE_SECS"),
        ({"MILEPOST_ADMIN_TOKEN": "hunter2"}, "MILEPOST_ADMIN_TOKEN"),
        ({"MILEPOST_DATA_DIR": "/dev/null/data"}, "MILEPOST_DATA_DIR"),
    ],
)
def test_a_bad_setting_stops_the_service_with_one_line_and_no_secret(env, words, new_service):
    line = refusal(
        new_service(start=False, **{name: v.format(closed=free_ports()) for name, v in env.items()})
    )
    assert words in line
    assert "hunter2" not in line


def test_wrong_s3_credentials_stop_the_service_with_one_line(new_service):
    assert "S3 store" in refusal(new_service("sqlite-minio", start=False, AWS_SECRET_ACCESS_KEY="wrong"))


def test_the_service_will_not_run_on_a_port_or_a_database_that_is_not_its_own(new_service):
    service = new_service()
    assert "cannot listen" in refusal(service)
    service.stop()
    data = service.folder / "data"
    with contextlib.closing(sqlite3.connect(data / "milepost.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer Milepost" in refusal(service)


def test_a_store_that_has_gone_is_not_mistaken_for_missing_chunks(new_service, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    service = new_service()
    recorder = RemoteCheckpointRecorder(open_run())
    recorder.record("kept")
    blobs = service.folder / "data/blobs"
    away = blobs.rename(blobs.with_name("away"))
    assert service.request("GET", "/readyz").status == 503
    with pytest.raises(ServiceUnavailable):
        recorder.load()
    away.rename(blobs)
    assert service.request("GET", "/readyz").status == 200
    assert (recorder.load(), recorder.latest().damaged) == ("kept", False)


def test_a_bucket_in_another_region_is_made_there_and_later_found_there(new_service, tmp_path):
    with Minio(tmp_path / "minio", region="eu-west-1") as store:
        env = store.new_bucket()
        first = new_service(**env, AWS_REGION="eu-west-1")
        with ExperimentRun("project/run") as run:
            RemoteCheckpointRecorder(run).record("made")
        first.kill()
        # As on AWS, the service is given no endpoint. This variable sends boto3 to the test's store.
        like_aws = {"MILEPOST_S3_ENDPOINT": None, "AWS_REGION": None, "AWS_ENDPOINT_URL": store.url}
        new_service(**first.env | like_aws)
        with ExperimentRun("project/run") as run:
            recorder = RemoteCheckpointRecorder(run)
            recorder.record("found")
            assert [recorder.load(version=version) for version in (1, 2)] == ["made", "found"]
