"""A save that every rank of the process group takes part in."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence

from milepost._distributed import metadata as shares
from milepost._distributed import ranks
from milepost._distributed.metadata import Part, Pick, Share
from milepost._distributed.plan import Blueprint
from milepost._save.joint_upload import JointUpload
from milepost._save.saver import Order
from milepost._session.connection import Connection
from milepost.errors import Conflict, InvalidRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.protocol.catalog import Entry

_TRIES = 2
_channels: weakref.WeakKeyDictionary[Connection, ranks.Channel] = weakref.WeakKeyDictionary()


class CollectiveSave:
    """Making it settles who uploads what, on the calling thread. `deliver` may then run on any thread."""

    def __init__(
        self, connection: Connection, describe: Callable[[], Order], take: Callable[[], Snapshot]
    ) -> None:
        self._connection = connection
        self._blueprint: Blueprint | None = None
        taken: list[Snapshot] = []

        def get_ready() -> tuple[str, Order]:
            connection.session().outbox.wait_for_saves()
            return connection.opened.id, describe()

        def offer() -> Share:
            taken.append(take())
            return Share.of(taken[0], self._channel.size)

        # A round of its own: `state_dict()` may talk to the other ranks, so all must reach it or none.
        self.order = ranks.decide(get_ready, _first_order)
        if connection not in _channels or not _channels[connection].is_open():
            _channels[connection] = ranks.Channel()
        self._channel = _channels[connection]
        self._picks = ranks.decide(offer, self._divide)
        self.shards = shares.narrow(taken[0], self._picks)

    def deliver(self, shards: Snapshot) -> Entry:
        """Upload this rank's shards, or a copy of them, and return once rank 0 has committed them all."""
        order = self.order
        for attempt in range(1, _TRIES):
            try:
                return self._deliver(order, shards)
            except Conflict as error:
                # The lease ran out, or a chunk that it counted on was found damaged.
                if error.code != "upload_incomplete":
                    raise
                order = dataclasses.replace(order, id=f"{self.order.id}-{attempt}")
        return self._deliver(order, shards)

    def _divide(self, offered: Sequence[Share]) -> list[list[Pick]]:
        self._blueprint = Blueprint(offered)
        return self._blueprint.picks

    def _deliver(self, order: Order, shards: Snapshot) -> Entry:
        upload = JointUpload(self._connection, order, self._channel.rank, self._channel.size)

        def commit(parts: Sequence[Part]) -> list[tuple[Entry, int]]:
            assert self._blueprint is not None
            generation = max(part.manifest.generation for part in parts)
            return [(upload.commit(self._blueprint, parts), generation)] * len(parts)

        with upload:
            entry, generation = ranks.decide(lambda: upload.send(self._picks, shards), commit, self._channel)
        upload.remember(entry, generation)
        return entry


def _first_order(asked: Sequence[tuple[str, Order]]) -> list[Order]:
    run_id, first = asked[0]
    for rank, (other_id, order) in enumerate(asked):
        if other_id != run_id:
            raise InvalidRequest(f"rank {rank} has opened another run than rank 0; all must save to one")
        if (order.labels.name, order.labels.step) != (first.labels.name, first.labels.step):
            raise InvalidRequest(f"rank {rank} is saving another name or step than rank 0")
    return [first] * len(asked)
