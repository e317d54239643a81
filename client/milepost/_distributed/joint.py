"""A save that several ranks take part in. All fill one upload, and one of them commits it."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from milepost._distributed import ranks
from milepost._distributed.metadata import Part, Pick, RankMetadata, narrow
from milepost._distributed.plan import SavePlan
from milepost._save.saver import ClientSave
from milepost._session.connection import Connection
from milepost.entry import CheckpointEntry
from milepost.errors import InvalidRequest, RecorderError
from milepost_core.engine.deltas import Policy
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.format.manifest import Manifest
from milepost_core.format.tree import Item, Node
from milepost_core.protocol.catalog import Entry

_channels: weakref.WeakKeyDictionary[Connection, ranks.Channel] = weakref.WeakKeyDictionary()


class RankSave:
    """One rank's share of the work. The service refuses the commit unless every rank's chunks are there."""

    def __init__(self, connection: Connection, request: SaveRequest, rank: int, size: int) -> None:
        policy = Policy(request.policy.full_every, request.policy.threshold_bytes // size)
        self._saver, self._writer = connection.saver, f"rank {rank}" if rank else ""
        request, telemetry = (
            dataclasses.replace(request, policy=policy),
            connection.session().outbox.telemetry,
        )
        self.driver = ClientSave(connection.client, self._saver, request, telemetry)

    def send(self, picks: Sequence[Pick], shards: Snapshot) -> Part:
        self._sent, delta_from = self.driver.send(shards, self._writer)
        return Part(picks, self._sent, delta_from)

    def commit(self, plan: SavePlan, parts: Sequence[Part]) -> tuple[Entry, int]:
        """Returns the entry, and the whole checkpoint's generation."""
        manifest = plan.manifest(parts)
        entry = self.driver.commit(manifest, max(part.delta_from or 0 for part in parts) or None)
        self._saver.report(entry)
        return entry, manifest.generation

    def remember(self, entry: Entry, generation: int) -> None:
        """With the whole checkpoint's generation, so that all ranks make their next full save together."""
        self._saver.remember(dataclasses.replace(self._sent, generation=generation), entry)


class PlannedSave(RankSave):
    """For a framework that has decided which rank writes what, and that gathers the ranks' results itself."""

    def write(self, state: Snapshot) -> tuple[RankMetadata, Part]:
        held = RankMetadata.of(state)
        part = self.driver.run(lambda: self.send(held.picks(), narrow(state, held.picks())))
        # Only the coordinator will learn the version, and the others need none to make their next deltas.
        self.remember(Entry(version=0, delta_from=part.delta_from), part.manifest.generation)
        return held, part

    def finish(
        self, results: Sequence[tuple[RankMetadata, Part] | None], nest: Callable[[Item], Item]
    ) -> Entry:
        """`nest` makes the checkpoint's tree from the union of what the ranks wrote."""
        nothing = RankMetadata(Node("dict", None, [], []), []), Part([], Manifest(None, [], [], 0), None)
        held, parts = zip(*(each or nothing for each in results), strict=True)
        plan = SavePlan(held)
        plan.tree, plan.ranks = nest(plan.tree), []
        entry, generation = self.driver.run(lambda: self.commit(plan, parts))
        self.remember(entry, generation)
        return entry


class JointSave:
    """Making it settles who uploads what, on the calling thread. `deliver` may then run on any thread."""

    def __init__(
        self, connection: Connection, describe: Callable[[], SaveRequest], take: Callable[[], Snapshot]
    ) -> None:
        self._connection = connection
        taken: list[Snapshot] = []

        def get_ready() -> tuple[str, SaveRequest]:
            connection.session().outbox.saves.wait()
            return connection.opened.id, describe()

        def offer() -> RankMetadata:
            taken.append(take())
            return RankMetadata.of(taken[0], self._channel.size)

        # A round of its own: `state_dict()` may talk to the other ranks, so all must reach it or none.
        self.request = ranks.decide(get_ready, _first_request)
        if connection not in _channels or not _channels[connection].is_open():
            _channels[connection] = ranks.Channel()
        self._channel = _channels[connection]
        self._picks = ranks.decide(offer, self._divide)
        self.shards = narrow(taken[0], self._picks)

    def deliver(self, shards: Snapshot) -> Entry:
        """Upload this rank's shards, or a copy of them, and return once rank 0 has committed them all."""
        save = RankSave(self._connection, self.request, self._channel.rank, self._channel.size)

        def commit(parts: Sequence[Part]) -> list[tuple[Entry, int]]:
            return [save.commit(self._plan, parts)] * len(parts)

        entry, generation = save.driver.run(
            lambda: ranks.decide(lambda: save.send(self._picks, shards), commit, self._channel)
        )
        save.remember(entry, generation)
        return entry

    def deliver_later(self, finish: Callable[[Entry], CheckpointEntry]) -> Future[CheckpointEntry]:
        """Copy this rank's shards, and deliver them in the background."""
        saves = self._connection.session().outbox.saves
        # No rank's thread may start to wait for the others before all have made their copies.
        all_copied: Future[None] = Future()

        def deliver(copy: Snapshot) -> CheckpointEntry:
            all_copied.result()
            return finish(self.deliver(copy))

        try:
            future = ranks.in_step(lambda: saves.save_later(self.shards, self.request, deliver))
        except BaseException as error:
            all_copied.set_exception(RecorderError(f"it was not begun: {error!r}"))
            raise
        all_copied.set_result(None)
        return future

    def _divide(self, offered: Sequence[RankMetadata]) -> list[list[Pick]]:
        self._plan = SavePlan(offered)
        return self._plan.picks


def _first_request(asked: Sequence[tuple[str, SaveRequest]]) -> list[SaveRequest]:
    run_id, first = asked[0]
    for rank, (other_id, request) in enumerate(asked):
        if other_id != run_id:
            raise InvalidRequest(f"rank {rank} has opened another run than rank 0; all must save to one")
        if (request.labels.name, request.labels.step) != (first.labels.name, first.labels.step):
            raise InvalidRequest(f"rank {rank} is saving another name or step than rank 0")
    return [first] * len(asked)
