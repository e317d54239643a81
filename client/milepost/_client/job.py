"""A job's identity: what its requests say about it, and what it knows of its place in the run."""

import secrets
from dataclasses import dataclass, field

from milepost_core.protocol.catalog import JOB_HEADER, RUN_ID_HEADER

# Far more than a float's precision at today's dates.
_TICK_SECS = 1e-5


def new_id() -> str:
    return secrets.token_hex(16)


@dataclass
class Job:
    """One opening of a run for writing. Child processes and the ranks that resumed with it share its id."""

    id: str = field(default_factory=new_id)
    run_id: str | None = None
    attempt: int = 1
    # It has made, resumed or trained in the run. Until then, what it logs joins whichever attempt is current.
    trains: bool = False
    # The latest time that the service has told it.
    contact_at: float = 0.0

    def headers(self) -> dict[str, str]:
        return {JOB_HEADER: self.id} | ({RUN_ID_HEADER: self.run_id} if self.run_id else {})

    def note_time(self, service_time: float) -> None:
        self.contact_at = max(self.contact_at, service_time)

    def stamp(self) -> float:
        """A time for a new save, later than the last one's. It comes from the service's clock alone."""
        self.contact_at += _TICK_SECS
        return self.contact_at
