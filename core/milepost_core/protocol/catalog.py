"""Projects, runs, entries and the rules for keeping them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import (
    MAX_BATCH,
    MAX_BODY_VALUES,
    MAX_METRICS,
    MAX_TAGS,
    Count,
    Digest,
    Id,
    Label,
    MetricName,
    Name,
    Number,
    Rule,
    Seconds,
    Text,
    Version,
    at_most,
)
from milepost_core.protocol.wire import Document, Request, check_fields, dumps

_T = TypeVar("_T")

Mode: TypeAlias = Literal["min", "max"]
Kind: TypeAlias = Literal["record", "file", "folder"]
RunState: TypeAlias = Literal["running", "finished", "failed", "cancelled", "lost"]
Ending: TypeAlias = Literal["finished", "failed", "cancelled"]
Standing: TypeAlias = Literal["holder", "visitor", "waiting", "displaced"]

# A request may name the run's id, so that it never reaches a namesake, and the job that it comes from.
RUN_ID_HEADER, JOB_HEADER = "Milepost-Run-Id", "Milepost-Job"
# In place of a job's id, for a writer that is never to hold the run.
VISITOR = "visitor"
# It begins the id of a job that ran offline, under which its spool is sent.
OFFLINE_PREFIX = "offline-"
# The code of the warning on an offline run's entries, and that of the error for a `Position` that is past.
NOT_STORED, MOVED_ON = "not_stored_yet", "run_moved_on"


@dataclass(frozen=True)
class Page(Generic[_T]):
    """Part of a list. Pass `next` as `cursor` for more; it is null on the last page."""

    items: list[_T]
    next: str | None


@dataclass(frozen=True)
class Problem:
    """An RFC 9457 problem document. Programs should go by `code`."""

    title: str
    status: int
    detail: str
    code: str
    type: str = "about:blank"


@dataclass(frozen=True)
class Notice:
    """A warning about a request that succeeded. Programs should go by `code`."""

    code: str
    detail: str


@dataclass(frozen=True)
class Retention(Request):
    """Which checkpoints of a run to keep: all that any one rule keeps. With no rule, everything.

    `keep_last` and `keep_best` count steps, the latter by the `mode` ("min" or "max") of `metric`.
    `keep_every_steps` keeps its multiples, and `keep_within_secs` what is recent. A wrong value raises
    `InvalidRequest`.
    """

    keep_last: Version | None = None
    keep_best: Version | None = None
    metric: MetricName | None = None
    mode: Mode = "min"
    keep_every_steps: Version | None = None
    keep_within_secs: Seconds | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.keep_best is not None and self.metric is None:
            raise InvalidRequest("keep_best needs the name of a metric, such as metric='val_loss'")

    def keeps_everything(self) -> bool:
        """Whether no rule is set."""
        rules = (self.keep_last, self.keep_best, self.keep_every_steps, self.keep_within_secs)
        return all(rule is None for rule in rules)


@dataclass(frozen=True)
class Verdict:
    """What retention decides for one entry, and why."""

    version: int
    step: int | None
    keep: bool
    reasons: list[str]


@dataclass(frozen=True)
class Prune(Request):
    """Apply the run's retention now, or try out other rules. With `only`, no other version is deleted."""

    retention: Retention | None = None
    dry_run: bool = False
    only: Annotated[list[Version], at_most(MAX_BODY_VALUES)] | None = None


@dataclass(frozen=True)
class Project:
    """`used_bytes` is what counts against the quota: all its objects, except those about to be deleted."""

    name: str
    created_at: float
    used_bytes: int = 0
    quota_bytes: int | None = None


@dataclass(frozen=True)
class Quota(Request):
    """Null is for no limit."""

    quota_bytes: Count | None


@dataclass(frozen=True)
class Provenance:
    """Where a job's code came from. `git_dirty` says that tracked files had changes beyond the commit."""

    command: Annotated[list[Text], at_most(MAX_BATCH)] = field(default_factory=list)
    git_commit: Label | None = None
    git_branch: Label | None = None
    git_dirty: bool | None = None
    versions: Annotated[dict[Label, Label], at_most(MAX_BATCH)] = field(default_factory=dict)


RunLabels: TypeAlias = Annotated[list[Label], at_most(MAX_TAGS)]
SmallProvenance: TypeAlias = Annotated[
    Provenance, Rule(lambda given: len(dumps(given)) <= 1 << 16, "at most 64 KiB as JSON")
]


@dataclass(frozen=True)
class RunSettings(Request):
    """What to set when a run is created or opened. Keys of `config`, and `labels`, join those that it has.

    `notes` and `provenance` count only for a run that has none, so that a restart overwrites nothing.
    """

    config: Document | None = None
    retention: Retention | None = None
    parent: Label | None = None
    labels: RunLabels | None = None
    notes: Text | None = None
    provenance: SmallProvenance | None = None


@dataclass(frozen=True)
class RunChange(Request):
    """A change to a run. With `attempt`, `state` is a job's own end, and counts only if it holds the run."""

    config: Document | None = None
    retention: Retention | None = None
    state: Ending | None = None
    reason: Text | None = None
    attempt: Version | None = None
    notes: Text | None = None
    add_labels: RunLabels | None = None
    remove_labels: RunLabels | None = None


@dataclass(frozen=True)
class MetricSummary:
    """A metric's value at the highest step of a run's history, and its lowest and highest anywhere in it."""

    last: Number
    min: Number
    max: Number


@dataclass(frozen=True)
class Run:
    """`id` tells a run from an earlier, deleted one of the same name.

    `created_by` is the name of the token that made it. Only a list fills `metrics`, with those asked for.
    """

    id: str
    project: str
    name: str
    state: RunState
    reason: str | None
    attempt: int
    config: dict[str, Any]
    retention: Retention
    parent: str | None
    created_at: float
    heartbeat_at: float
    labels: list[str] = field(default_factory=list)
    notes: str = ""
    created_by: str | None = None
    provenance: Provenance | None = None
    diverged_step: int | None = None
    metrics: dict[str, MetricSummary] = field(default_factory=dict)


@dataclass(frozen=True)
class Position(Request):
    """A run's attempt, and the last version that it has given out, as an offline job's sender expects them.

    If they differ, or another job holds the run, the request changes nothing and fails with `run_moved_on`.
    With `may_take`, the sender takes the run from a job that has ended or fallen silent.
    """

    attempt: Version
    version: Count
    may_take: bool = False


@dataclass(frozen=True)
class Heartbeat(Request):
    """`leads` is for a process that will say how the run ends; while one beats, the run is not finished.

    With `about_to_resume`, a job that has resumed and written nothing gives way to one that has saved since.
    """

    attempt: Version
    leads: bool = True
    about_to_resume: bool = False
    only_at: Position | None = None


@dataclass(frozen=True)
class HeartbeatReply:
    """The answer to a heartbeat.

    A job is `waiting` while the one that resumed after it has written nothing; once `displaced`, it should
    stop. `undecided_secs` is how long it may yet take to hear from a job that the holder has displaced.
    `now` is the time by the service's clock, and `last_version` the last that the run has given out.
    """

    state: RunState
    attempt: int
    next_in_secs: float
    standing: Standing = "visitor"
    undecided_secs: float = 0.0
    now: float = 0.0
    last_version: int = 0


@dataclass(frozen=True)
class Cut(Request):
    """The last version and step that stay in the history of an attempt that is left."""

    attempt: Version
    version: Count
    step: Count | None


@dataclass(frozen=True)
class NewAttempt(Request):
    """Continue from a version, from the last healthy checkpoint, or with neither from nothing.

    Sending the same `id` again starts no second attempt. With `resumes`, the calling job holds the run from
    now on; without, this is a rewind. With `cut`, no entry is looked up: an offline job may have deleted the
    checkpoint that it resumed from before anything was sent.
    """

    version: Version | None = None
    healthy: bool = False
    id: Id | None = None
    resumes: bool = False
    cut: Cut | None = None
    only_at: Position | None = None
    provenance: SmallProvenance | None = None


@dataclass(frozen=True)
class Attempt:
    number: int
    from_version: int | None
    from_step: int | None
    created_at: float
    warnings: list[Notice] = field(default_factory=list)
    # That of the request that started it.
    id: str | None = None
    # That of the job that resumed, which may run other code than the one that made the run.
    provenance: Provenance | None = None


@dataclass(frozen=True, kw_only=True)
class Labels(Request):
    """What the caller says about a checkpoint when saving it."""

    name: Label | None = None
    step: Count | None = None
    tags: Annotated[list[Name], at_most(MAX_TAGS)] = field(default_factory=list)
    metrics: Annotated[dict[MetricName, Number], at_most(MAX_METRICS)] = field(default_factory=dict)
    metadata: Document = field(default_factory=dict)
    timestamp_secs: Seconds | None = None

    def describe(self) -> str:
        return (
            "the save"
            + f" {self.name!r}" * bool(self.name)
            + f" at step {self.step}" * (self.step is not None)
        )


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A checkpoint. `full_bytes` is its tensors' raw size; `stored_bytes` what it added to the store.

    Only the answer to its save has `warnings`, and every entry of an offline run.
    """

    version: int
    run: str = ""
    kind: Kind = "record"
    timestamp_secs: float = 0.0
    full_bytes: int = 0
    tags: list[str] = field(default_factory=list)
    delta_from: int | None = None
    name: str | None = None
    step: int | None = None
    metrics: dict[str, Number] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    attempt: int = 1
    stored_bytes: int = 0
    num_tensors: int = 0
    has_nan: bool = False
    damaged: bool = False
    superseded: bool = False
    created_at: float = 0.0
    created_by: str | None = None
    warnings: list[Notice] = field(default_factory=list, compare=False)

    def is_delta(self) -> bool:
        """Whether it was stored as differences from an earlier save. It loads alike either way."""
        return self.delta_from is not None

    def is_stored(self) -> bool:
        """False for an entry of an offline run that is only in the spool so far."""
        return all(notice.code != NOT_STORED for notice in self.warnings)


@dataclass(frozen=True)
class FileInfo:
    """Without a `format`, the file is stored as plain bytes, and `note` says why."""

    name: str
    size: int
    format: str | None
    note: str | None


@dataclass(frozen=True, kw_only=True)
class EntryDetail(Entry):
    """An entry with the names of its tensors and files, unless the request declined them."""

    tensor_names: list[str] | None = None
    files: list[FileInfo] | None = None


@dataclass(frozen=True, kw_only=True)
class Selector(Request):
    """Picks the newest entry that matches all that is given, or with `best` the best of them.

    A superseded entry matches by its `version`, with `superseded`, or by a `tag` that the history lacks.
    """

    version: Version | None = None
    name: Label | None = None
    tag: Name | None = None
    step: Count | None = None
    superseded: bool = False
    healthy: bool = False
    best: bool = False
    metric: MetricName | None = None
    mode: Mode | None = None


@dataclass(frozen=True)
class Lease:
    """Keeps an entry's chunks in the store while they are read, even if the entry is deleted.

    `urls` has signed URLs for the first chunks that the reader will want.
    """

    id: Id
    entry: Entry
    manifest: Digest
    lease_secs: Seconds
    urls: dict[Digest, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stats:
    """`stored_bytes` counts each object that the checkpoints need once, bases included."""

    num_checkpoints: int
    num_full: int
    num_delta: int
    logical_bytes: int
    stored_bytes: int


@dataclass(frozen=True)
class ProjectStats(Stats):
    """`other_bytes` belongs to unfinished uploads, or awaits collection."""

    other_bytes: int
