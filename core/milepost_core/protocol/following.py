"""Following a run's checkpoints as they commit, and adding scores to them."""

from dataclasses import dataclass, field
from typing import Annotated

from milepost_core.protocol.catalog import Entry, RunState
from milepost_core.protocol.fields import MAX_METRICS, MetricName, Number, at_most
from milepost_core.protocol.wire import Document, Request

# Proxies commonly drop a request that has had no answer for a minute.
MAX_WAIT_SECS = 30


@dataclass(frozen=True)
class EntryChange(Request):
    """Each key replaces the entry's own of that name, and the entry's other keys stay."""

    metrics: Annotated[dict[MetricName, Number], at_most(MAX_METRICS)] = field(default_factory=dict)
    metadata: Document = field(default_factory=dict)


@dataclass(frozen=True)
class FollowerHold:
    """It lasts `lease_secs` from the request. If it `is_new` and was asked for before, it had lapsed."""

    lease_secs: float
    is_new: bool


@dataclass(frozen=True)
class NewEntries:
    """The next entries, oldest first. With `ended`, no job is at work in the run and no entry follows."""

    items: list[Entry]
    state: RunState
    ended: bool
    hold: FollowerHold | None = None
