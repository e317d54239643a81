"""Sends an offline run: its events in order, each only if the run is where the events before it left it.

The service knows every save and attempt by its id, so any copy of the folder can find out what has been sent.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from milepost._client.job import Job
from milepost._client.routes import RunClient, ServiceClient
from milepost._client.upload import Uploader
from milepost._save.cache import Cache
from milepost._save.saver import ClientSave, Saver
from milepost._session.offline import catalog, history, objects
from milepost._session.offline.history import History
from milepost._session.offline.ledger import Edit, Event, Ledger, Save, Start
from milepost._session.offline.log_replay import LogReplay
from milepost._session.offline.objects import SaveFolder
from milepost._session.offline.receipts import Receipts
from milepost.errors import (
    CheckpointNotFound,
    Conflict,
    DeserializeError,
    IntegrityError,
    RecorderError,
    RunNotFound,
)
from milepost_core.engine.driver import OpenUpload, SaveRequest
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.catalog import (
    MOVED_ON,
    Cut,
    Entry,
    Heartbeat,
    Labels,
    NewAttempt,
    Position,
    RunSettings,
    Selector,
)
from milepost_core.protocol.references import Address
from milepost_core.protocol.uploads import GIVEN_UP, Commit, Part

_log = logging.getLogger("milepost")


class Replay:
    """It sends what the ledger shows now. A job that is still running may add more, for the next time."""

    def __init__(self, service: ServiceClient, ledger: Ledger, cache: Cache, target: Address | None) -> None:
        self._ledger, self._sent = ledger, Receipts.of(ledger)
        self._service, self._target, self._cache = service, target, cache
        self._job = Job(ledger.header.id)
        self._client = service.run(target or Address.parse(self._sent.run), self._job)
        # The service's number for each attempt, and its last version from before the offline run.
        self._attempts, self._base_version = {1: 1}, 0

    def send(self) -> Iterator[RecorderError]:
        """Yields the error of each save that is passed over, and raises one that stops it all."""
        try:
            self._open()
            with self._client.renewing(self._beat, 4 * self._beat(self._client)):
                yield from self._send_all()
        except Conflict as error:
            if error.code != MOVED_ON:
                raise
            if self._sent.has_unsent_work(self._ledger):
                raise self._moved_on(error) from None
            self._sent.dismissed = len(self._ledger.events)
            _log.warning("milepost: %s, so the offline job's settings and state are left out", error)
        finally:
            self._store()
        self._free()

    def _open(self) -> None:
        ledger, address = self._ledger, self._client.address
        try:
            run_id = self._service.run(address).info().id
        except RunNotFound:
            run_id = None
        if self._sent.run_id not in (None, run_id) and not self._target:
            raise Conflict(
                f"the run {address} that this spool was sent to is not at {self._client.url}", MOVED_ON
            )
        self._run = self._client.open(RunSettings(parent=ledger.header.parent, provenance=ledger.provenance))
        self._job.run_id, self._saver = self._run.id, Saver(self._cache, self._run.parent)
        if self._sent.run_id != self._run.id:
            earlier = [*self._sent.versions, *self._sent.freed]
            freed = [each for each in earlier if not SaveFolder(ledger, each).exists()]
            self._sent = Receipts(str(address), freed=freed)
        if ledger.base and ledger.base.run_id == self._run.id:
            self._attempts[1], self._base_version = ledger.base.attempt, ledger.base.version

    def _send_all(self) -> Iterator[RecorderError]:
        self._learn()
        while True:
            try:
                yield from self._send_rest()
                return
            except Conflict as error:
                # It may be another copy of this folder that has moved the run on.
                before = self._position()
                if error.code != MOVED_ON or self._learn() == before:
                    raise

    def _learn(self) -> Position:
        """Ask what the service has already. All the events before the last of that have been sent too."""
        ledger, sent = self._ledger, self._sent
        started = {each.id: each.number for each in self._client.attempts()}
        done = sent.events
        # Newest first, so that none is missed while another copy is being sent.
        for index, event in reversed(list(enumerate(ledger.events))):
            save, is_there = event.save, False
            if event.start and (is_there := event.start.id in started):
                self._attempts[event.start.number] = started[event.start.id]
            elif save and (index >= done or save.id in sent.refused) and (entry := self._receipt(save)):
                sent.versions[save.id], is_there = entry.version, True
            if is_there:
                sent.events = max(sent.events, index + 1)
        return self._position()

    def _send_rest(self) -> Iterator[RecorderError]:
        ledger, sent = self._ledger, self._sent
        self._check_sequel()
        self._claim()
        sent.run_id = self._run.id
        logs = LogReplay(self._client, ledger, sent, self._attempts, self._claim)
        late = {save.id for save in sent.unsent_saves(ledger)} - {
            event.save.id for event in ledger.events[sent.events :] if event.save
        }
        for event in ledger.events[sent.events :]:
            if event.save:
                logs.send()  # the service's retention reads the history
                yield from self._send_save(event.save)
            else:
                self._send_event(event)
            sent.events += 1
        logs.send()
        # A save that was passed over may be whole now.
        for save in (save for save in ledger.saves.values() if save.id in late):
            yield from self._send_save(save)
        if ledger.ending:
            self._claim()
            self._client.change(dataclasses.replace(ledger.ending, attempt=self._position().attempt))

    def _send_event(self, event: Event) -> None:
        if event.start and event.start.number not in self._attempts:
            self._start(event.start)
        if (change := event.change) and not change.state:
            self._client.change(change)
        for edit in event.edits:
            # A tag or a fork that was made at the service keeps the entry, or retention came first.
            with contextlib.suppress(CheckpointNotFound, Conflict):
                self._edit(edit)

    def _start(self, start: Start) -> None:
        versions, cut = self._versions(), start.cut
        if cut:
            later = (stored - 1 for own, stored in versions.items() if own > cut.version)
            cut = Cut(self._attempts[cut.attempt], min(later, default=self._position().version), cut.step)
        # To the service, every offline rewind is the holder's own.
        wanted = NewAttempt(versions.get(start.version or 0), False, start.id, True, cut, self._position())
        self._attempts[start.number] = self._client.start_attempt(wanted).number

    def _edit(self, edit: Edit) -> None:
        """A tag that was put back later stays on, so that retention never sees the entry without it."""
        if (version := self._versions().get(edit.version)) is None:
            return
        now = self._ledger.kept.get(edit.version)
        if edit.tag and now and edit.tag in now.entry.tags:
            self._client.tag(version, edit.tag, move=False)
        if edit.untag and not (now and edit.untag in now.entry.tags):
            self._client.untag(version, edit.untag)
        if edit.change:
            self._client.update(version, edit.change)
        if edit.deletes:
            self._client.delete_entry(version)

    def _send_save(self, saved: Save) -> Iterator[RecorderError]:
        ledger, sent, folder = self._ledger, self._sent, SaveFolder(self._ledger, saved.id)
        if (save := ledger.kept.get(saved.entry.version)) is None or save.id in sent.freed:
            return
        # The service supersedes an inherited save that later state has overtaken, and all is later than 1.
        is_late = max(self._versions(), default=0) > save.entry.version
        labels = Labels(**{name: getattr(save.entry, name) for name in Labels.__dataclass_fields__})
        request = SaveRequest(
            labels,
            self._attempts[save.entry.attempt],
            logged_step=save.position,
            contact_at=1.0 if is_late else None,
            inherited=is_late,
            id=save.id,
        )
        try:
            with folder.hold() or contextlib.nullcontext():
                entry = self._upload(folder, save, request)
        except (IntegrityError, DeserializeError) as error:
            if save.entry.version in Ledger(ledger.folder).kept:  # or else the job's retention came first
                sent.refused = [*{*sent.refused, save.id}]
                yield IntegrityError(
                    f"{request} is not sent, since it cannot be read from {folder.path}: {error}"
                )
            return
        if is_late and entry.superseded:
            self._saver.report(entry)
        sent.versions[save.id] = entry.version
        self._store()

    def _upload(self, folder: SaveFolder, save: Save, request: SaveRequest) -> Entry:
        stored = folder.manifests.read(save.manifest)
        if isinstance(stored, Manifest):
            parts: Iterator[tuple[int, Manifest]] = enumerate([stored])
        else:
            parts = enumerate(folder.manifests.parts(stored.parts))
        for number, manifest in parts:
            if not isinstance(stored, Manifest):
                request = dataclasses.replace(request, part=Part(number, len(stored.parts)))
            driver = _GuardedSave(self._client, self._saver, request, self._position())
            if entry := driver.save(folder.snapshot(manifest)):
                return entry
        raise Conflict(f"the service has not joined the parts of {request}")

    def _check_sequel(self) -> None:
        """A job that never resumed may follow the run's earlier checkpoints, but not repeat their steps."""
        ledger, position = self._ledger, self._position()
        if not (self._base_version and position.may_take) or self._sent.run_id:
            return
        logged = History(ledger)
        firsts = [logged.series(name, 1)["step"][:1].tolist() for name in (history.STEPS, *logged.names())]
        firsts += [[save.entry.step or 0] for save in ledger.saves.values() if save.entry.attempt == 1]
        with contextlib.suppress(CheckpointNotFound):
            reached = self._client.find(Selector()).step
            if any(firsts) and (reached is None or min(filter(None, firsts))[0] <= reached):
                raise Conflict(
                    f"{self._client.address} has checkpoints that the offline job does not follow", MOVED_ON
                )

    def _position(self) -> Position:
        versions = self._sent.versions.values()
        is_first = not versions and len(self._attempts) == 1 and not self._sent.run_id
        return Position(max(self._attempts.values()), max(versions, default=self._base_version), is_first)

    def _versions(self) -> dict[int, int]:
        """The service's version for each of the ledger's that it has."""
        return {
            self._ledger.saves[key].entry.version: each
            for key, each in self._sent.versions.items()
            if key in self._ledger.saves
        }

    def _receipt(self, save: Save) -> Entry | None:
        try:
            return self._client.parts(save.id).entry
        except Conflict as error:
            if error.code != GIVEN_UP:
                raise
        return None

    def _claim(self) -> None:
        position = self._position()
        self._client.heartbeat(Heartbeat(position.attempt, leads=False, only_at=position))

    def _beat(self, client: RunClient) -> float:
        """It keeps the run from looking lost, and gets it back from a job that resumed and wrote nothing."""
        return client.heartbeat(Heartbeat(self._run.attempt, leads=False)).next_in_secs

    def _store(self) -> None:
        """The receipts stay as they were if the run that `--as` names takes nothing."""
        if self._sent.run_id or (self._sent.dismissed and not self._target):
            self._sent.store(self._ledger)

    def _free(self) -> None:
        """What has been sent goes, except what a job that goes on offline would resume from or ask for."""
        ledger = Ledger(self._ledger.folder)
        rules = dataclasses.replace(
            ledger.retention, keep_last=1, keep_every_steps=None, keep_within_secs=None
        )
        current = {entry.version for entry in ledger.entries() if not entry.superseded}
        verdicts = catalog.verdicts(ledger, History(ledger), rules)
        needed = {ledger.kept[each.version].id for each in verdicts if each.keep and each.version in current}
        needed |= {save.id for save in self._sent.unsent_saves(ledger)}
        # A job that deletes its own checkpoints, as Lightning does, may yet load any that it has left.
        is_finished = ledger.ending and ledger.ending.state == "finished"
        if not is_finished and any(edit.deletes for event in ledger.events for edit in event.edits):
            needed |= {ledger.kept[version].id for version in current}
        objects.sweep(ledger, lambda save_id: save_id in ledger.saves and save_id not in needed)

    def _moved_on(self, cause: Conflict) -> Conflict:
        run = self._ledger.header.address
        return Conflict(
            f"{cause}. Nothing there is overwritten, and {len(self._sent.unsent_saves(self._ledger))} "
            f"save(s) and their history stay in {self._ledger.folder}. To store them as another run, run "
            f"`milepost sync` with `--run {run} --as {run}-offline`; to delete them, with `--discard {run}`",
            MOVED_ON,
        )


class _GuardedSave(ClientSave):
    """It commits only at that position. A failure never ends the upload, which another try will need."""

    def __init__(self, client: RunClient, saver: Saver, request: SaveRequest, position: Position) -> None:
        super().__init__(client, saver, request)
        self._position = position

    def _open(self) -> OpenUpload:
        return _OpenEnded(self._client, self.request.id, self.request.part)

    def _commit(self, upload: OpenUpload, manifest: Manifest, wanted: Commit) -> Entry | None:
        return super()._commit(upload, manifest, dataclasses.replace(wanted, only_at=self._position))


class _OpenEnded(Uploader):
    def close(self, failure: BaseException | None) -> None:
        super().close(None)
