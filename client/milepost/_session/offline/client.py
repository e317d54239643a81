"""The stand-in for the service. Saving, loading and resuming call it as they would call the real one."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from milepost._queue import sightings
from milepost._queue.spool import SAVE, Spool
from milepost._session.offline import catalog, history, objects
from milepost._session.offline.ledger import Edit, Event, Opening, Save, Start, edited, locked
from milepost._session.offline.receipts import Receipts
from milepost._session.offline.uploads import OfflineTransfers
from milepost.errors import CheckpointNotFound, Conflict, ServiceUnavailable
from milepost_core.analysis import points
from milepost_core.engine.tensors import detail_of
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import (
    NOT_STORED,
    Attempt,
    Entry,
    EntryDetail,
    Heartbeat,
    HeartbeatReply,
    Labels,
    NewAttempt,
    Notice,
    Prune,
    Run,
    RunChange,
    RunSettings,
    Selector,
    Standing,
    Verdict,
)
from milepost_core.protocol.fields import MAX_BATCH, Name, Version
from milepost_core.protocol.following import EntryChange
from milepost_core.protocol.guards import Guards

_T = TypeVar("_T")
_HEARTBEAT_SECS = 5
_log = logging.getLogger("milepost")


class OfflineClient(OfflineTransfers):
    # The run and its timeline.

    def open(self, wanted: RunSettings | None = None) -> Run:
        ledger, wanted = self.ledger, wanted or RunSettings()
        if wanted.parent not in (None, parent := ledger.header.parent):
            was = f"a fork of {parent}" if parent else "not a fork"
            raise Conflict(f"{self.address} exists and is {was}; give the fork of {wanted.parent} a new name")
        seen = sightings.read(self.disk, self.address)

        def opening() -> Event | None:
            is_new_base = (
                self._is_blank() and seen != ledger.base and (seen and seen.run_id) != ledger.header.id
            )
            return (
                Event(self.job.id, opening=Opening(seen, wanted.provenance))
                if is_new_base or not ledger.events
                else None
            )

        ledger.add(opening)
        notes, labels = (
            None if ledger.notes else wanted.notes,
            sorted({*(wanted.labels or ())} - ledger.labels),
        )
        self.change(RunChange(wanted.config, wanted.retention, notes=notes, add_labels=labels or None))
        if elsewhere := self._checkpoints_elsewhere():
            _log.warning("milepost: %s, which this offline job cannot go on from", elsewhere)
        return self.info()

    def info(self) -> Run:
        ledger = self.ledger.refresh()
        ending, header = ledger.ending or RunChange(), ledger.header
        return Run(
            *(header.id, self.address.project, self.address.run, ending.state or "running", ending.reason),
            *(ledger.attempt, dict(ledger.config), ledger.retention, header.parent),
            created_at=0.0,
            heartbeat_at=0.0,
            labels=sorted(ledger.labels),
            notes=ledger.notes,
            provenance=ledger.provenance,
        )

    def change(self, wanted: RunChange) -> None:
        """A job that only looked does not say how the run ends, and neither does one that was displaced."""
        ledger = self.ledger

        def changed() -> Event | None:
            config = wire.parse(wire.Document, ledger.config | (wanted.config or {}), "the run's config")
            is_news = config != ledger.config or wanted.retention not in (None, ledger.retention)
            is_news |= bool(wanted.add_labels or wanted.remove_labels) or wanted.notes is not None
            ends = wanted.attempt is None or (self.job.trains and wanted.attempt == ledger.attempt)
            return Event(self.job.id, change=wanted) if (ends if wanted.state else is_news) else None

        ledger.add(changed)

    def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        with locked():
            run, ledger = self.info(), self.ledger
            standing: Standing = "visitor" if beat.attempt == run.attempt else "displaced"
            standing = "holder" if self.job.id == ledger.holder else standing
            # With nothing of its own to send, it would only repeat steps that an online job has made since.
            elsewhere = beat.about_to_resume and self._checkpoints_elsewhere()
            if elsewhere and not Receipts.of(ledger).unsent_saves(ledger):
                raise self._out_of_reach(elsewhere)
            return HeartbeatReply(run.state, run.attempt, _HEARTBEAT_SECS, standing)

    def release(self) -> None:
        pass

    def start_attempt(self, wanted: NewAttempt) -> Attempt:
        ledger, before = self.ledger, self._history_size()

        def started() -> Event:
            save = self._save(wanted.version) if wanted.version else None
            if save and not self._folder(save.id).exists():
                raise self._gone(self._described(save))
            stays = wanted.resumes and ledger.attempt == 1 and self._is_blank()
            cut = catalog.cut_at(ledger, save) if save else None
            start = Start(str(wanted.id), ledger.attempt + (not stays), wanted.resumes, wanted.version, cut)
            return Event(self.job.id, start=start)

        with locked():
            ledger.add(started)
            start = next(each for each in reversed(ledger.starts.values()) if each.id == wanted.id)
            attempt = Attempt(start.number, start.version, start.cut.step if start.cut else None, time.time())
        if wanted.resumes:
            self._sweep()
            objects.sweep(
                ledger, lambda save_id: save_id not in ledger.saves
            )  # what killed jobs left half done
            if (count := before - self._history_size()) > 0:
                detail = f"resuming {self.address} supersedes {count:,} later checkpoint(s); none is deleted"
                attempt.warnings.append(Notice("checkpoints_superseded", detail))
        return attempt

    def prune(self, wanted: Prune) -> list[Verdict]:
        ledger, verdicts = self.ledger.refresh(), list[Verdict]()

        def pruned() -> Event | None:
            verdicts[:] = catalog.verdicts(ledger, self.history, wanted.retention or ledger.retention)
            doomed = [verdict.version for verdict in verdicts if not (verdict.keep or wanted.dry_run)]
            if wanted.retention:  # the service will not know of these rules
                return (
                    Event(self.job.id, edits=[Edit(each, deletes=True) for each in doomed])
                    if doomed
                    else None
                )
            return Event(self.job.id, pruned=doomed) if doomed else None

        ledger.add(pruned)
        self._sweep()
        return verdicts

    # Entries.

    def entries(self, newest_first: bool = False, page: int = MAX_BATCH, **filters: Any) -> Iterator[Entry]:
        with locked():
            found = catalog.matching(self.ledger.refresh(), self.history, picked := Selector(**filters))
            listed = self._marked([entry for entry in found if picked.superseded or not entry.superseded])
        return reversed(listed) if newest_first else iter(listed)

    def find(self, selector: Selector, tensor_names: bool = False) -> EntryDetail:
        with locked():
            try:
                (entry,) = self._marked([catalog.find(self.ledger.refresh(), self.history, selector)])
            except CheckpointNotFound as error:
                if error.code == "no_checkpoint_yet" and (elsewhere := self._checkpoints_elsewhere()):
                    raise self._out_of_reach(elsewhere) from None
                raise
            save = self.ledger.kept[entry.version]
        if not tensor_names:
            return EntryDetail(**vars(entry))
        if not (held := self._folder(save.id).hold()):
            raise self._gone(entry)
        with held:
            return detail_of(entry, self._folder(save.id).manifests.view(save.manifest).outline)

    def delete_entry(self, version: int, force: bool = False) -> None:
        def deletion(entry: Entry) -> list[Edit]:
            Guards([] if force else entry.tags, []).check(f"{self.address}@{version}")
            return [
                *(Edit(entry.version, untag=tag) for tag in entry.tags),
                Edit(entry.version, deletes=True),
            ]

        self._edit(version, deletion)
        self._sweep()

    def update(self, version: int, wanted: EntryChange) -> Entry:
        return self._edit(version, lambda entry: [Edit(entry.version, change=wanted)])

    def tag(self, version: int, tag: str, move: bool) -> Entry:
        tag = wire.parse(Name, tag, "tag")

        def tagging(entry: Entry) -> list[Edit]:
            others = [each.version for each in self.ledger.entries() if move and tag in each.tags]
            return [
                Edit(entry.version, tag),
                *(Edit(each, untag=tag) for each in others if each != entry.version),
            ]

        return self._edit(version, tagging)

    def untag(self, version: int, tag: str) -> Entry:
        return self._edit(version, lambda entry: [Edit(entry.version, untag=wire.parse(Name, tag, "tag"))])

    # Telemetry.

    def log(self, kind: str, body: Any, attempt: int | None) -> None:
        if kind:
            self.history.append(attempt or self.ledger.refresh().attempt, kind, body)
        else:
            self.change(RunChange(body["config"]))

    def steps(self, row: type[_T], attempt: int | None = None, points: int | None = None) -> Iterator[_T]:
        return self._rows(row, history.STEPS, attempt, points)

    def metric_names(self) -> Iterator[str]:
        return iter(self.history.names())

    def metric(
        self, row: type[_T], name: str, attempt: int | None = None, points: int | None = None
    ) -> Iterator[_T]:
        return self._rows(row, name, attempt, points)

    def messages(self, row: type[_T]) -> Iterator[_T]:
        return (wire.parse(row, message) for message in self.history.messages())

    def _rows(self, row: type[_T], name: str, attempt: int | None, limit: int | None) -> Iterator[_T]:
        if limit is not None:
            self._refuse("thinning to a number of points")
        self.ledger.refresh()
        found = self.history.series(name, wire.parse(Version | None, attempt, "attempt"))
        rows = points.to_dicts(found, points.FIELDS if name == history.STEPS else ("value",))
        return (wire.parse(row, each) for each in rows)

    def _edit(self, version: int, decide: Callable[[Entry], list[Edit]]) -> Entry:
        def checked() -> Event:
            edits = decide(entry := self._save(version).entry)
            wire.parse(Labels, vars(edited(entry, edits[0])))  # its limits are those of a save
            return Event(self.job.id, edits=edits)

        with locked():
            self.ledger.refresh()
            save = self._save(version)
            self.ledger.add(checked)
            return self._described(save)

    def _save(self, version: int) -> Save:
        if (save := self.ledger.kept.get(wire.parse(Version, version, "version"))) is None:
            raise CheckpointNotFound(f"the spool of {self.address} has no checkpoint with version {version}")
        return save

    def _described(self, save: Save) -> Entry:
        with locked():
            now = (entry for entry in self.ledger.entries() if entry.version == save.entry.version)
            return self._marked([next(now, save.entry)])[0]

    def _marked(self, entries: list[Entry]) -> list[Entry]:
        sent = Receipts.of(self.ledger).versions
        stored = {save.entry.version for save in self.ledger.saves.values() if save.id in sent}
        detail = f"the run is offline: what it saves is only in {self.disk.spools} until `milepost sync`"
        return [
            dataclasses.replace(
                entry, warnings=[] if entry.version in stored else [Notice(NOT_STORED, detail)]
            )
            for entry in entries
        ]

    def _sweep(self) -> None:
        saves, kept = self.ledger.saves, self.ledger.kept
        with locked():
            deleted = {save_id for save_id, save in saves.items() if save.entry.version not in kept}
        objects.sweep(self.ledger, deleted.__contains__)

    def _history_size(self) -> int:
        return sum(not entry.superseded for entry in self.ledger.refresh().entries())

    def _is_blank(self) -> bool:
        return not (self.ledger.saves or any(path.stat().st_size for path in history.files(self.ledger)))

    def _checkpoints_elsewhere(self) -> str | None:
        """What this machine knows of checkpoints of the run that are not from this spool."""
        ledger = self.ledger
        if any(not start.resumes and not start.cut for start in ledger.starts.values()):
            return None  # the user has asked to start over
        for spool in Spool.every(self.disk):
            if spool.origin.address == self.address and spool.files(SAVE):
                return f"an online job has left saves of {self.address} in {spool.folder}"
        seen = sightings.read(self.disk, self.address)
        if seen is None or seen.run_id == ledger.header.id:
            return None
        if seen.is_offline:
            return f"{self.address} has checkpoints, from a spool that has been moved or deleted"
        if seen.version > max(Receipts.of(ledger).versions.values(), default=0):
            return f"{self.address} has checkpoints at the service, up to version {seen.version}"
        return None

    def _out_of_reach(self, elsewhere: str) -> ServiceUnavailable:
        return ServiceUnavailable(
            f"{elsewhere}, and an offline job can load only what was saved offline on this machine. Go on "
            "where the service can be reached, or give the offline run a new name. If the run has been "
            f"deleted, delete {sightings.path_of(self.disk, self.address)}",
            "offline",
        )
