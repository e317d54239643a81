"""The short form. benchmarks/faults.py is the long one."""

from tests.faults import engine
from tests.faults.company import SCENES
from tests.faults.injection import KINDS, Fault
from tests.faults.stages import SAVE

ON_S3 = [
    Fault("kill service", "commit in SQL"),
    Fault("kill service, collecting", "sweep"),
    Fault("restart PostgreSQL", "commit in SQL"),
    Fault("restart store", "put", after=True),
    Fault("reset, store", "look for object"),
    Fault("lose reply, store", "write record"),
    Fault("truncate request, store", "put"),
    Fault("truncate reply, store", "get"),
    Fault("flip request, store", "manifest"),
    Fault("flip reply, store", "get"),
    Fault("flip reply, store", "read object"),
    Fault("busy, store", "read object"),
    Fault("crawl, store", "get"),
    Fault("silence, store", "write record"),
]
EMBEDDED = [
    *(Fault("kill client", stage) for stage in SAVE),
    Fault("kill client", "commit", after=True),
    Fault("kill service", "commit", after=True),
    Fault("reset, service", "tag"),
    Fault("lose reply, service", "commit"),
    Fault("lose reply, service", "upload"),
    Fault("lose reply, service", "delete"),
    Fault("truncate request, service", "upload"),
    Fault("truncate reply, service", "download"),
    Fault("flip request, service", "commit"),
    Fault("flip request, service", "telemetry"),
    Fault("flip reply, service", "lease"),
    Fault("full disk, service", "put"),
    Fault("full disk, client", "cache"),
    Fault("busy, service", "sign"),
    Fault("filled disk, service", "lease"),
]
# These mostly wait, so they do it beside the others.
SLOW = [
    Fault("stall, service", "attempt"),
    Fault("stall, store", "get"),
    Fault("expire URL", "put"),
    Fault("full disk, client", "spool"),
    Fault("crawl, service", "offer"),
    Fault("silence, service", "commit"),
    Fault("late reset, store", "put"),
    Fault("stop client", "stop"),
    Fault("stop client", "stop after a purge"),
]


def test_no_fault_loses_a_checkpoint_changes_a_load_or_leaks_an_object(tmp_path):
    plans = [("postgres-minio", ON_S3), ("sqlite-folder", EMBEDDED), ("sqlite-folder", SLOW)]
    report = engine.run(tmp_path, 1, plans)
    assert report.complaints == []
    assert report.hits == ON_S3 + EMBEDDED + SLOW
    assert {fault.kind for fault in report.hits} == KINDS.keys()
    assert all(report.seen[what] for what in ("acknowledged", "deltas", "loads", "taken by retention"))
    assert all(report.seen[what] for what in (*SCENES, "best spared", "highest spared"))
