"""A save from start to finish, and the earlier saves that it may be a delta against."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from milepost._client import download
from milepost._client.routes import Link
from milepost._client.upload import Uploader
from milepost._save.cache import Cache
from milepost.errors import Conflict, DeserializeError, IntegrityError, NotFound, ServiceUnavailable
from milepost_core.engine import deltas, writer
from milepost_core.engine.deltas import Baseline, Policy
from milepost_core.engine.tensors import Snapshot
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.catalog import Entry, Labels, Page, Selector
from milepost_core.protocol.references import parse_checkpoint
from milepost_core.protocol.uploads import Commit

# A job may keep a few kinds of record in one run, such as a model and an optimizer.
_BASELINES = 4
_TRIES = 3


@dataclass(frozen=True)
class Order:
    """All that a save is, besides its state. The same id never makes two entries."""

    labels: Labels
    attempt: int | None
    policy: Policy
    logged_step: int | None
    contact_at: float | None = None
    inherited: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def what(self) -> str:
        name, step = self.labels.name, self.labels.step
        return "the save" + f" {name!r}" * bool(name) + f" at step {step}" * (step is not None)

    def commit(self, manifest: str, delta_from: int | None) -> Commit:
        return Commit(
            **vars(self.labels),
            manifest=manifest,
            attempt=self.attempt,
            delta_from=delta_from,
            logged_step=self.logged_step,
            inherited=self.inherited,
            contact_at=self.contact_at,
        )


class Saver:
    def __init__(self, cache: Cache, parent: str | None) -> None:
        self.cache, self._parent = cache, parent
        # Newest first. Replaced, never changed, so threads need no lock.
        self._baselines: list[Baseline] = []
        self._recalled = False
        self.scratch = writer.Scratch()

    def __reduce__(self) -> tuple[object, ...]:
        return Saver, (self.cache, self._parent)

    def save(
        self,
        link: Link,
        snapshot: Snapshot,
        order: Order,
        before_commit: Callable[[], None],
        advance: Callable[[int], None] = lambda _: None,
    ) -> Entry:
        tries = _TRIES
        while True:
            uploader = Uploader(link, order.id)
            if uploader.opened.entry is not None:
                return uploader.opened.entry
            try:
                with uploader.renewing():
                    plan = self.plan(link, snapshot, order.policy)
                    manifest = writer.write_chunks(
                        snapshot, plan, uploader, self.cache, self.scratch, advance
                    )
                    digest = writer.write_manifest(manifest, uploader)
                    before_commit()
                    entry = uploader.commit(order.commit(digest, plan.delta_from))
            except ServiceUnavailable:
                raise  # the upload stays open, so that another try finds its chunks
            except BaseException as error:
                tries -= 1
                # The upload's lease ran out, or a chunk that it counted on was found damaged.
                if tries and isinstance(error, Conflict) and error.code == "upload_incomplete":
                    continue
                uploader.abort()
                raise
            self.remember(manifest, entry)
            return entry

    def free_memory(self) -> None:
        self.scratch = writer.Scratch()

    def plan(self, link: Link, snapshot: Snapshot, policy: Policy, writer: str = "") -> deltas.Plan:
        return deltas.plan(snapshot, self._known(link, snapshot, policy), policy, self.cache, writer)

    def remember(self, manifest: Manifest, entry: Entry) -> None:
        """The next save of these tensors will follow this checkpoint, which was just saved or loaded."""
        self._recalled = True
        new = Baseline(manifest, entry.version, entry.delta_from)
        others = [old for old in self._baselines if not new.replaces(old)]
        self._baselines = [new, *others][:_BASELINES]

    def _known(self, link: Link, snapshot: Snapshot, policy: Policy) -> list[Baseline]:
        """A process that has neither saved nor loaded may still have the run's last bases in its cache."""
        if not self._recalled and snapshot.nbytes > policy.threshold_bytes and not self.cache.is_empty():
            recent = link.call(Page[Entry], "GET", "/checkpoints", order="newest", limit=_BASELINES).items
            sources = [(link, Selector(version=entry.version)) for entry in reversed(recent)]
            if not recent and self._parent:
                address, selector = parse_checkpoint(self._parent)
                sources = (
                    [(Link(link.api, address), selector)] if address.project == link.address.project else []
                )
            for source in sources:
                with (
                    contextlib.suppress(NotFound, IntegrityError, DeserializeError),
                    download.opened(*source) as old,
                ):
                    self.remember(old.manifest, old.entry)
            self._recalled = True
        return self._baselines
