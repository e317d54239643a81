import contextlib
import gc
import itertools
import os
import tempfile
import uuid

import psutil
import pytest

from milepost import ExperimentRun, RecorderError, RemoteCheckpointRecorder
from tests.rig.postgres import Postgres
from tests.rig.process import Missing
from tests.rig.proxy import Proxy
from tests.rig.s3 import Minio, SeaweedFS
from tests.rig.service import Service, clean_environment

BACKENDS = ["sqlite-folder", "postgres-minio", "postgres-seaweedfs"]
SLOW = (
    "tests/background/test_kills.py",
    "tests/compat/test_frameworks.py",
    "tests/faults/test_faults.py",
    "tests/format/test_sanitizers.py",
    "tests/frozen/test_old_client.py",
    "tests/integrations/test_sharded_examples.py",
    "tests/packaging/test_install.py",
    "tests/service/test_bad_stores.py",
    "tests/service/test_schemathesis.py",
    "tests/storage/test_races.py",
    "tests/storage/test_state_machine.py",
    "tests/telemetry/test_long_runs.py",
    "tests/test_main_job.py",
    "tests/test_manual.py",
)
# These go first, so that the workers end together.
LONGEST = ("tests/storage/test_state_machine.py", "tests/dashboard/", "tests/integrations/")
NO_SKIPS = bool(os.environ.get("MILEPOST_TEST_NO_SKIP"))


@pytest.hookimpl(tryfirst=True)
def pytest_configure():
    # Torch's idle threads would spin, on cores that the servers and the other workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # No test cuts the power, so waiting for a disk would prove nothing. Set TMPDIR to use one all the same.
    if "TMPDIR" not in os.environ and _has_room("/dev/shm"):
        tempfile.tempdir = os.environ["TMPDIR"] = "/dev/shm"


def _has_room(folder):
    if not os.access(folder, os.W_OK):
        return False
    found = os.statvfs(folder)
    free = min(found.f_bavail * found.f_frsize, psutil.virtual_memory().available)
    return free > 14 << 30 and not found.f_flag & os.ST_NOEXEC


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of lasting objects, which no garbage collection need go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker("slow")
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """A missing program skips the tests that need it, except where every test must run."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing) and not NO_SKIPS:
        report.outcome, report.longrepr = "skipped", (*report.location[:2], str(call.excinfo.value))
    elif report.skipped and NO_SKIPS:
        report.outcome, report.longrepr = "failed", f"no test may be skipped here: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    clean = clean_environment()
    for name in os.environ.keys() - clean.keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MILEPOST_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "20")


@pytest.fixture(scope="session")
def postgres():
    with Postgres(fsync=False) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def backend_env(request):
    """Gives the settings for a new database and store, of a kind such as those in BACKENDS."""

    def make(backend):
        database, store = backend.split("-")
        env = {} if store == "folder" else request.getfixturevalue(store).new_bucket()
        if database == "postgres":
            env["MILEPOST_DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
        return env

    return make


@pytest.fixture
def use(monkeypatch):
    """Points this process's clients, and its children's, at a service."""

    def point_at(service):
        for name, value in service.client_env().items():
            monkeypatch.setenv(name, value or "")
        return service

    return point_at


@pytest.fixture(scope="session")
def _running():
    services = {}
    yield services
    for service in services.values():
        service.kill()


@pytest.fixture
def shared_service(_running, backend_env, use, tmp_path_factory):
    """Gives a service that outlives the test. Tests keep apart by using projects of their own."""

    def get(backend, **env):
        key = (backend, *env.items())
        if key not in _running:
            folder = tmp_path_factory.mktemp("service")
            _running[key] = Service(folder, backend_env(backend) | env, forked=True).start()
        return use(_running[key])

    return get


@pytest.fixture
def service(shared_service):
    return shared_service("sqlite-folder")


@pytest.fixture(params=BACKENDS)
def any_service(shared_service, request):
    return shared_service(request.param)


@pytest.fixture(params=BACKENDS[:2])
def any_database(shared_service, request):
    """A service on each database, for what does not depend on the store."""
    return shared_service(request.param)


@pytest.fixture
def new_service(backend_env, use, tmp_path):
    """Gives a service for this test alone."""
    numbers = itertools.count()
    with contextlib.ExitStack() as running:

        def make(backend="sqlite-folder", start=True, **env):
            service = Service(tmp_path / f"service-{next(numbers)}", backend_env(backend) | env, forked=True)
            running.callback(service.kill)
            return use(service.start() if start else service)

        yield make


@pytest.fixture
def new_proxy():
    with contextlib.ExitStack() as running:
        yield lambda *args, **options: running.enter_context(contextlib.closing(Proxy(*args, **options)))


@pytest.fixture
def proxy(service, new_proxy, monkeypatch):
    """Stands, with a path prefix, before the service and its folder store."""
    between = new_proxy(service.url, "/behind/a/prefix")
    monkeypatch.setenv("MILEPOST_URL", between.url)
    return between


@pytest.fixture
def project():
    return f"project-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def open_run(project):
    """Opens runs of the test's project, and ends them with the test, without waiting out any outage."""
    runs = []

    def open_one(name="run", **options):
        runs.append(ExperimentRun(f"{project}/{name}", **options))
        return runs[-1]

    yield open_one
    for run in runs:
        with contextlib.suppress(RecorderError):
            run.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)


@pytest.fixture
def recorder(service, open_run):
    return RemoteCheckpointRecorder(open_run())
