"""Cost at the usual size and at ten times it, on PostgreSQL and MinIO. Name parts to run only those."""

import contextlib
import sys
from unittest import mock

import msgpack
import numpy as np
import sqlalchemy as sa
import zstandard

from benchmarks.harness import empty_cache, measure, memory, seconds, serving, table
from milepost import ExperimentRun, RemoteCheckpointRecorder, Retention
from milepost_core.engine import chunking
from milepost_core.format.manifest import MAX_UNPACKED_BYTES, MAX_VALUES
from milepost_server.db import tables
from tests.storage.collector import EAGER, Collector


def round_trip(name, state):
    with (
        ExperimentRun(f"{name}/run") as run,
        mock.patch("zstandard.compress", wraps=zstandard.compress) as packing,
    ):
        saving = measure(lambda: RemoteCheckpointRecorder(run).record(state))
    empty_cache()
    sums = {name: array.view(np.uint32).sum() for name, array in state.items()}
    for array in state.values():
        array[...] = 0
    recorder = RemoteCheckpointRecorder(ExperimentRun(f"{name}/run", mode="read"))
    loading = measure(lambda: recorder.load(into=state))
    assert sums == {name: array.view(np.uint32).sum() for name, array in state.items()}
    figures = {"save, s": saving.secs, "load, s": loading.secs, "client's MiB": max(saving.mib, loading.mib)}
    manifest = packing.call_args[0][0]
    return figures | {
        "manifest, share of its limit in bytes": len(manifest) / MAX_UNPACKED_BYTES,
        "and in values": values_in(msgpack.unpackb(manifest)) / MAX_VALUES,
    }


def values_in(value):
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return 1 + sum(map(values_in, inner))


def state(service, gigabytes):
    block = np.random.default_rng(gigabytes).standard_normal(12_500_000, np.float32)
    return round_trip(f"state-{gigabytes}", {f"w{i}": block * (1 + i / 1000) for i in range(20 * gigabytes)})


def tensors(service, count):
    rows = np.random.default_rng(count).standard_normal((count, 256), np.float32)
    return round_trip(f"tensors-{count}", {f"layers.{i}.weight": row for i, row in enumerate(rows)})


def chunks(service, count):
    """The real client, cutting chunks of 64 bytes. 120,000 chunks of the usual size are a terabyte."""
    rows = np.random.default_rng(count).standard_normal((count // 100, 1600), np.float32)
    with mock.patch.multiple(chunking, CHUNK_BYTES=64, SMALL_BYTES=64, TINY_BYTES=64):
        figures = round_trip(f"chunks-{count}", {f"w{i}": row for i, row in enumerate(rows)})
    service.request("DELETE", f"/v1/projects/chunks-{count}/runs/run")
    with contextlib.closing(Collector(service, f"chunks-{count}")) as collector:
        figures["collect, s"] = seconds(collector.collect)
        assert not collector.rows(tables.objects)
    return figures | {"service's MiB": memory("VmHWM", service.process.pid) >> 20}


def entries(service, count):
    """The first is saved. The others are copies of its rows, as saving them all would take an hour."""
    name, steps = f"entries-{count}", iter(range(count + 1, 2 * count))
    with (
        ExperimentRun(f"{name}/run", retention=Retention(keep_every_steps=1)) as run,
        contextlib.closing(Collector(service, name)) as collector,
    ):
        recorder = RemoteCheckpointRecorder(run)
        recorder.record({"w": np.zeros(9)}, step=1, metrics={"loss": 1})
        multiply(collector.replica.database, run.info().id, count)
        quick = {
            "save, ms": lambda: recorder.record({"w": np.random.rand(9)}, step=next(steps)),
            "load the latest, ms": recorder.load,
            "find the best, ms": lambda: recorder.entry(best=("loss", "min")),
            "resume, ms": lambda: recorder.resume({"w": np.zeros(9)}),
        }
        figures = {what: 1000 * np.median([seconds(call) for _ in range(9)]) for what, call in quick.items()}
        slow = {"list all, s": recorder.entries, "retention, s": collector.collect, "stats, s": run.stats}
        return figures | {what: seconds(call) for what, call in slow.items()}


def multiply(database, run_uid, count):
    def copy(table, which, **changes):
        columns = [column for column in table.c if column.name != "id" or "id" in changes]
        source = sa.select(*(changes.get(column.name, column) for column in columns)).where(which)
        sql.execute(sa.insert(table).from_select(columns, source.select_from(table.join(numbers, sa.true()))))

    with database.write() as sql:
        run_id = sql.scalar(sa.select(tables.runs.c.id).filter_by(uid=run_uid))
        first = sql.execute(sa.select(tables.uploads).filter_by(run_id=run_id)).one()
        numbers = sa.func.generate_series(2, count).table_valued("n").render_derived()
        n = numbers.c.n
        fresh = n + 1000 * count
        copy(tables.entries, tables.entries.c.id == first.entry_id, id=fresh, version=n, step=n, position=n)
        copy(
            tables.scores, tables.scores.c.entry_id == first.entry_id, entry_id=fresh, value=sa.func.random()
        )
        copy(
            tables.uploads,
            tables.uploads.c.id == first.id,
            id=fresh,
            entry_id=fresh,
            request_id=sa.cast(n, sa.Text),
        )
        copy(tables.holds, tables.holds.c.upload_id == first.id, upload_id=fresh)
        sql.execute(sa.update(tables.runs).filter_by(id=run_id).values(last_version=count))
        sql.exec_driver_sql("ANALYZE")


PARTS = {
    state: (1, "GB"),
    tensors: (10_000, "tensors"),
    entries: (10_000, "entries"),
    chunks: (12_000, "chunks"),
}

if __name__ == "__main__":
    for part, (usual, unit) in PARTS.items():
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with serving("postgres-minio", **EAGER) as service:
                small, large = part(service, usual), part(service, 10 * usual)
            rows = [[what, small[what], large[what], large[what] / (small[what] or np.nan)] for what in small]
            table(["", f"{usual:,} {unit}", f"{10 * usual:,} {unit}", "ratio"], rows)
