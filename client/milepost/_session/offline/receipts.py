"""What has been sent of an offline run. Losing this costs only time: the service knows each save's id."""

import contextlib
from dataclasses import dataclass, field

import orjson

from milepost._queue.sightings import replace
from milepost._session.offline import history
from milepost._session.offline.ledger import Ledger, Save
from milepost_core.protocol import wire

_FILE = "sent.json"


@dataclass
class Receipts:
    """`run` is the run that it goes to, which may have another name than the job gave it."""

    run: str
    run_id: str | None = None
    # The service's version for each save's id, and the saves that could not be sent.
    versions: dict[str, int] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    # The saves that went to another run, before `--as` named this one, and have left the spool since.
    freed: list[str] = field(default_factory=list)
    # How many events are done, and how many bytes of each file of telemetry.
    events: int = 0
    offsets: dict[str, int] = field(default_factory=dict)
    # Up to this many events there was no work, only jobs that came and went, and the run had moved on.
    dismissed: int = 0

    @classmethod
    def of(cls, ledger: Ledger) -> "Receipts":
        with contextlib.suppress(OSError, ValueError):
            return wire.parse(cls, orjson.loads((ledger.folder / _FILE).read_bytes()))
        return cls(str(ledger.header.address))

    def store(self, ledger: Ledger) -> None:
        with contextlib.suppress(OSError):  # the folder may be on a disk that is mounted read-only
            replace(ledger.folder / _FILE, wire.dumps(self))

    def unsent_saves(self, ledger: Ledger) -> list[Save]:
        done = {*self.versions, *self.freed}
        return [save for save in list(ledger.kept.values()) if save.id not in done]

    def unsent_batches(self, ledger: Ledger) -> int:
        return sum(
            1
            for path in history.files(ledger)
            for _ in history.whole_lines(path, self.offsets.get(path.name, 0))
        )

    def has_unsent_work(self, ledger: Ledger) -> bool:
        edits = any(event.edits for event in ledger.events[self.events :])
        return bool(edits or self.unsent_saves(ledger) or self.unsent_batches(ledger))

    def has_unsent(self, ledger: Ledger) -> bool:
        """A job that could not resume, and did nothing else, must not take over the run that it found."""
        if ledger.base and not (ledger.saves or history.files(ledger)):
            return False
        return len(ledger.events) > max(self.events, self.dismissed) or self.has_unsent_work(ledger)
