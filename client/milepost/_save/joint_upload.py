"""One upload that several ranks fill, and that one of them commits."""

import contextlib
import dataclasses
from collections.abc import Sequence

from milepost._client.upload import Uploader
from milepost._distributed.metadata import Part, Pick
from milepost._distributed.plan import Blueprint
from milepost._save.saver import Order
from milepost._session.connection import Connection
from milepost_core.engine import writer
from milepost_core.engine.deltas import Policy
from milepost_core.engine.tensors import Snapshot
from milepost_core.protocol.catalog import Entry


class JointUpload:
    """Every rank opens it under the order's id. The service refuses a commit unless all chunks are there.

    Use it in a `with` block, which keeps its lease, and gives it up on an error.
    """

    def __init__(self, connection: Connection, order: Order, rank: int, size: int) -> None:
        self._connection, self._order, self._rank = connection, order, rank
        self._policy = Policy(order.policy.full_every, order.policy.threshold_bytes // size)
        self._uploader: Uploader | None = None
        self._leases = contextlib.ExitStack()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leases.close()
        if error is not None and self._uploader is not None:
            self._uploader.abort()

    def send(self, picks: Sequence[Pick], shards: Snapshot) -> Part:
        saver, link = self._connection.saver, self._connection.link
        plan = saver.plan(link, shards, self._policy, f"rank {self._rank}" if self._rank else "")
        uploader = self._open()
        self._sent = writer.write_chunks(shards, plan, uploader, saver.cache, saver.scratch)
        uploader.settle()
        return Part(picks, self._sent, plan.delta_from)

    def commit(self, blueprint: Blueprint, parts: Sequence[Part]) -> Entry:
        uploader = self._open()
        digest = writer.write_manifest(blueprint.manifest(parts), uploader)
        outbox = self._connection.session().outbox
        outbox.settle_telemetry()
        delta_from = max(part.delta_from or 0 for part in parts) or None
        entry = uploader.commit(self._order.commit(digest, delta_from))
        outbox.acknowledge(entry)
        return entry

    def remember(self, entry: Entry, generation: int) -> None:
        """With the whole checkpoint's generation, so that all ranks make their next full save together."""
        self._connection.saver.remember(dataclasses.replace(self._sent, generation=generation), entry)

    def _open(self) -> Uploader:
        self._leases.close()
        self._uploader = Uploader(self._connection.link, self._order.id)
        self._leases.enter_context(self._uploader.renewing())
        return self._uploader
