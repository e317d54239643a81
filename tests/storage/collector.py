"""Collects as a second replica would, and lets time pass without waiting for it."""

import contextlib
import os
import time
from unittest import mock

import numpy as np
import sqlalchemy as sa

from milepost_core.protocol.references import Address
from milepost_server.db import tables
from milepost_server.db.catalog import projects, runs
from milepost_server.jobs.collect import collect
from milepost_server.service import assemble
from milepost_server.settings import Settings

EAGER = {"MILEPOST_GC_GRACE_SECS": "0", "MILEPOST_GC_INTERVAL_SECS": "0"}


def weights(seed, count=100_000):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def nudged(array, steps=1):
    return (array.view(np.int32) + np.random.default_rng(steps).integers(0, 9, array.shape, np.int32)).view(
        np.float32
    )


class Collector:
    def __init__(self, service, project):
        self.service, self.project = service, project
        self._open = contextlib.ExitStack()
        with mock.patch.dict(os.environ, service.env):
            self.replica = self._open.enter_context(assemble(Settings.from_environment()))

    def close(self):
        self._open.close()

    def begin(self, project):
        """Forget the earlier tests' projects, through which every collection would have to go."""
        self.project = project
        with self.replica.database.write() as sql:
            for table in reversed(tables.metadata.sorted_tables):
                if table not in (tables.installation, tables.records):
                    sql.execute(sa.delete(table))
        return self

    def collect(self):
        """Mark, let the marked objects' URLs expire, and sweep."""
        collect(self.replica)
        self._backdate(tables.objects.c.delete_after)
        collect(self.replica)

    def expire_urls(self):
        self._backdate(tables.objects.c.writable_until)

    def expire_leases(self):
        self._backdate(tables.uploads.c.expires_at)
        self._backdate(tables.leases.c.expires_at)

    def expire_leases_by(self, secs):
        with self.replica.database.write() as sql:
            is_open = tables.uploads.c.expires_at.is_not(None)
            sql.execute(sa.update(tables.uploads).where(is_open).values(expires_at=time.time() - secs))

    def run(self, name):
        return runs.find(self.replica.database, Address(self.project, name))

    def silence_holders(self):
        key = projects.find(self.replica.database, self.project)
        with self.replica.database.write() as sql:
            sql.execute(sa.update(tables.runs).filter_by(project_id=key.id).values(heartbeat_at=1))

    def objects(self):
        """The project's objects in the store, with their sizes."""
        uid = projects.find(self.replica.database, self.project).uid
        return {key: size for key, size in self.service.store().sizes().items() if key.startswith(f"{uid}/")}

    def rows(self, table):
        key = projects.find(self.replica.database, self.project)
        with self.replica.database.read() as sql:
            return sql.execute(sa.select(table).filter_by(project_id=key.id)).all()

    def assert_nothing_is_left(self):
        self.collect()
        assert self.objects() == {}
        assert [self.rows(table) for table in (tables.objects, tables.holds, tables.uploads)] == [[], [], []]

    def _backdate(self, column):
        with self.replica.database.write() as sql:
            sql.execute(sa.update(column.table).where(column.is_not(None)).values({column: 1}))
