"""The schema. Times are seconds since the epoch. A change here needs a migration."""

from typing import Any

import orjson
import sqlalchemy as sa

from milepost_core.protocol import wire


class Json(sa.TypeDecorator[Any]):
    """JSON kept as text, which holds the same values on both databases."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return wire.dumps(value).decode()

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return orjson.loads(value)


class Digest(sa.TypeDecorator[str]):
    """Hex in Python, 32 bytes in the database."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else bytes.fromhex(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.hex()


metadata = sa.MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)

# SQLite numbers rows itself only for a key of exactly this type.
_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _table(name: str, *columns: Any) -> sa.Table:
    """A table with a numeric key that is never reused."""
    return sa.Table(
        name, metadata, sa.Column("id", _ID, primary_key=True), *columns, sqlite_autoincrement=True
    )


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _owner(name: str, table: str, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, _ID, sa.ForeignKey(f"{table}.id", ondelete="CASCADE"), nullable=False, **options)


# One row. `uid` is also written to the store, so that a database is never run against another's objects.
installation = sa.Table(
    "installation",
    metadata,
    _required("id", sa.Integer, primary_key=True, autoincrement=False),
    _required("uid", sa.Text),
    _required("signing_key", sa.Text),
    _required("store_claimed", sa.Boolean),
)

projects = _table(
    "projects",
    _required("uid", sa.Text, unique=True),
    _required("name", sa.Text, unique=True),
    _required("created_at", sa.Double),
    _required("used_bytes", sa.BigInteger),
    sa.Column("quota_bytes", sa.BigInteger),
    # A deleted project keeps its row, for its audit log. Its name becomes `NAME/UID`.
    sa.Column("deleted_at", sa.Double),
)

# Changes to a project's `used_bytes` that collection has yet to add to it. Writers only insert here.
charges = _table("charges", _owner("project_id", "projects", index=True), _required("size", sa.BigInteger))

tokens = _table(
    "tokens",
    _required("uid", sa.Text, unique=True),
    _owner("project_id", "projects", index=True),
    _required("hash", Digest, unique=True),
    _required("role", sa.Text),
    sa.Column("name", sa.Text),
    _required("created_at", sa.Double),
    sa.Column("expires_at", sa.Double),
    sa.Column("revoked_at", sa.Double),
)

# A token's roles in projects other than its own.
grants = sa.Table(
    "grants",
    metadata,
    _owner("token_id", "tokens", primary_key=True),
    _owner("project_id", "projects", primary_key=True, index=True),
    _required("role", sa.Text),
)

# Deleting a run takes its name away. Collection then removes its rows, a bounded number at a time.
runs = _table(
    "runs",
    _required("uid", sa.Text),
    _owner("project_id", "projects"),
    sa.Column("name", sa.Text),
    _required("state", sa.Text),
    sa.Column("reason", sa.Text),
    _required("attempt", sa.BigInteger),
    _required("last_version", sa.BigInteger, index=True),
    _required("config", Json),
    _required("retention", Json),
    # When retention must look again although nothing has happened, because an entry will have aged.
    sa.Column("retention_due_at", sa.Double, index=True),
    sa.Column("parent", sa.Text),
    _required("created_at", sa.Double),
    _required("heartbeat_at", sa.Double),
    # The job that holds the run, and those that it has displaced. `holding.py` gives the fields.
    _required("holding", Json, server_default="{}"),
    # True or null. A displaced job has lived on, and gets the run back if the holder falls silent.
    sa.Column("contested", sa.Boolean, index=True),
    # The names of the metrics that an update has added to an entry, and that other entries may yet get.
    _required("late_metrics", Json, server_default="[]"),
    _required("labels", Json, server_default="[]"),
    _required("notes", sa.Text, server_default=""),
    sa.Column("created_by", sa.Text),
    _required("provenance", Json, server_default="null"),
    # 1 until `terms` has its present name, config and labels, and then null.
    sa.Column("unindexed", sa.Integer, server_default="1", index=True),
    # A stamp that changes with its history, and is null once `diverged_step` has taken that into account.
    sa.Column("unjudged", sa.BigInteger, server_default="1", index=True),
    sa.Column("diverged_step", sa.BigInteger),
    # What has been announced: the last attempt that diverged, and the last heartbeat before a silence.
    sa.Column("diverged_attempt", sa.BigInteger),
    sa.Column("lost_at", sa.Double),
    sa.UniqueConstraint("project_id", "name"),
    sa.Index(None, "state", "project_id", "name"),
    sa.Index(None, "project_id", "diverged_step"),
)

attempts = sa.Table(
    "attempts",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("request_id", sa.Text),
    # The starting point; all null for a start from nothing. `through_version` ends its save point.
    sa.Column("from_attempt", sa.BigInteger),
    sa.Column("from_version", sa.BigInteger),
    sa.Column("through_version", sa.BigInteger),
    sa.Column("from_step", sa.BigInteger),
    # How much of this attempt is in the run's history today. Derived from the columns above.
    _required("last_version", sa.BigInteger),
    _required("last_step", sa.BigInteger),
    _required("created_at", sa.Double),
    # The job whose resume started it and, if that job wrote nothing, the attempt that got the run back.
    sa.Column("job", sa.Text),
    sa.Column("returned_to", sa.BigInteger),
    _required("provenance", Json, server_default="null"),
)

entries = _table(
    "entries",
    _owner("run_id", "runs"),
    _required("version", sa.BigInteger),
    _required("attempt", sa.BigInteger),
    _required("manifest", Digest),
    _required("kind", sa.Text),
    sa.Column("name", sa.Text),
    sa.Column("step", sa.BigInteger),
    # Its place in the telemetry: `step`, or else the last step logged before it.
    sa.Column("position", sa.BigInteger),
    _required("metrics", Json),
    _required("metadata", Json),
    _required("timestamp_secs", sa.Double),
    _required("full_bytes", sa.BigInteger),
    _required("stored_bytes", sa.BigInteger),
    _required("num_tensors", sa.BigInteger),
    sa.Column("delta_from", sa.BigInteger),
    _required("has_nan", sa.Boolean),
    _required("created_at", sa.Double),
    sa.Column("superseded_at", sa.Double),
    # It came from a spool after its attempt had saved later state, so it is superseded within that attempt.
    _required("overtaken", sa.Boolean),
    # The service's time when the job last heard from it before making this save. Null means `created_at`.
    sa.Column("contact_at", sa.Double),
    # Values that it was saved without, and that retention took from the telemetry at its step.
    _required("logged_metrics", Json, server_default="{}"),
    # With more than one, `manifest` is their root.
    _required("num_parts", sa.Integer, server_default="1"),
    sa.Column("created_by", sa.Text),
    sa.UniqueConstraint("run_id", "version"),
    sa.Index(None, "run_id", "step"),
)

tags = sa.Table(
    "tags",
    metadata,
    _owner("entry_id", "entries", primary_key=True),
    _required("tag", sa.Text, primary_key=True),
    _owner("run_id", "runs"),
    sa.Index(None, "run_id", "tag"),
)

# An entry's metrics other than NaN, so that SQL can rank them.
scores = sa.Table(
    "scores",
    metadata,
    _owner("entry_id", "entries", primary_key=True),
    _required("metric", sa.Text, primary_key=True),
    _owner("run_id", "runs"),
    _required("value", sa.Double),
    sa.Index(None, "run_id", "metric", "value"),
)

# The index of runs that `search/terms.py` describes. With the name in it, it gives them in order.
terms = sa.Table(
    "terms",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("term", sa.Text, primary_key=True),
    _required("project_id", _ID),
    _required("name", sa.Text),
    sa.Index(None, "term", "project_id", "name"),
)

_SUMMARIZED = ("last", "min", "max", "saved_min", "saved_max")
# What `search/summaries.py` describes. A value is null if it is NaN, or if there is none.
summaries = sa.Table(
    "summaries",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("metric", sa.Text, primary_key=True),
    _required("project_id", _ID),
    sa.Column("stale", sa.BigInteger, index=True),
    sa.Column("has_values", sa.Boolean),
    *(sa.Column(name, sa.Double) for name in _SUMMARIZED),
    *(sa.Index(None, "project_id", "metric", name, "run_id") for name in ("stale", *_SUMMARIZED)),
)

# `number` counts a project's events from 1, and is also the event's place in the journal.
audit_events = _table(
    "audit_events",
    _owner("project_id", "projects"),
    _required("number", sa.BigInteger),
    _required("at", sa.Double),
    sa.Column("by", sa.Text),
    _required("action", sa.Text),
    _required("subject", sa.Text),
    _required("details", Json),
    sa.UniqueConstraint("project_id", "number"),
    sa.Index(None, "project_id", "subject", "number"),
)

# Where the audit log has left each alias. `number` is that of its last move, from the entry `previous_id`.
aliases = sa.Table(
    "aliases",
    metadata,
    _owner("project_id", "projects", primary_key=True),
    _required("name", sa.Text, primary_key=True),
    _owner("entry_id", "entries", index=True),
    sa.Column("previous_id", _ID, index=True),
    _required("number", sa.BigInteger),
    _required("moved_at", sa.Double),
)

# `service_url` is where the links in its messages lead.
webhooks = _table(
    "webhooks",
    _required("uid", sa.Text),
    _owner("project_id", "projects", index=True),
    _required("url", sa.Text),
    _required("events", Json),
    _required("secret", sa.Text),
    _required("service_url", sa.Text),
    _required("created_at", sa.Double),
    sa.Column("created_by", sa.Text),
)

# A message until it has arrived. One that has been given up has no `due_at`.
deliveries = _table(
    "deliveries",
    _required("uid", sa.Text),
    _owner("webhook_id", "webhooks"),
    _required("type", sa.Text),
    _required("body", sa.LargeBinary),
    _required("created_at", sa.Double),
    sa.Column("due_at", sa.Double, index=True),
    _required("tries", sa.Integer),
    sa.Column("error", sa.Text),
    sa.Index(None, "webhook_id", "due_at"),
)

# An upload is open while it has `expires_at`, committed while it has a living `entry_id`, and then
# `released_at`. It outlives its run and its entry, until collection has let go of its holds.
uploads = _table(
    "uploads",
    _owner("project_id", "projects"),
    _required("run_id", _ID),
    sa.Column("request_id", sa.Text),
    sa.Column("expires_at", sa.Double, index=True),
    sa.Column("entry_id", _ID, index=True),
    sa.Column("released_at", sa.Double, index=True),
    _required("stored_bytes", sa.BigInteger),
    sa.UniqueConstraint("run_id", "request_id"),
)

# What each commit was answered. It outlives the entry, so that a late repeat of the commit adds nothing.
receipts = sa.Table(
    "receipts",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("request_id", sa.Text, primary_key=True),
    _required("entry", Json),
    # Of a plain HTTP upload, so that its key cannot be used again for other bytes unnoticed.
    sa.Column("fingerprint", sa.Text),
    # Why a joint save was given up. It then has no entry, and parts that come late are refused.
    sa.Column("failure", sa.Text),
)

# The parts of a joint save that have arrived, until it is committed.
parts = sa.Table(
    "parts",
    metadata,
    _owner("upload_id", "uploads", primary_key=True),
    _required("number", sa.Integer, primary_key=True, autoincrement=False),
    _required("total", sa.Integer),
    sa.Column("job", sa.Text),
    _required("request", Json),
    _required("summary", sa.LargeBinary),
)

# A pin while its upload is open, and a reference once that is committed: committing changes no row here.
holds = sa.Table(
    "holds",
    metadata,
    _owner("upload_id", "uploads", primary_key=True),
    _required("digest", Digest, primary_key=True),
    _required("project_id", _ID),
    # In a joint save, the part that pinned it first and so must send it; and whether another relies on that.
    sa.Column("part", sa.Integer),
    sa.Column("awaited", sa.Boolean),
    sa.Index(None, "project_id", "digest"),
)

# A running load. It keeps the holds of its entry even after the entry has been deleted.
leases = _table(
    "leases",
    _required("uid", sa.Text, unique=True),
    _owner("project_id", "projects"),
    _required("entry_id", _ID, index=True),
    _required("expires_at", sa.Double),
    # For a client that cannot read parts: the digest of the one manifest that it gets, and of their root.
    sa.Column("merged", Digest, index=True),
    sa.Column("root", Digest),
)

# A follower's hold. Retention spares the entries after `done_version`: those of `name`, or without one all.
followers = sa.Table(
    "followers",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("uid", sa.Text, primary_key=True),
    sa.Column("name", sa.Text),
    _required("done_version", sa.BigInteger),
    _required("renewed_at", sa.Double),
    _required("lease_secs", sa.Double),
)

# Every key that was ever signed for, until it has been deleted from the store. An object is pending
# (`upload_id`), then the digest's one `chosen` object, and at last condemned (`delete_after`), for good.
objects = _table(
    "objects",
    _owner("project_id", "projects"),
    _required("digest", Digest),
    _required("suffix", sa.Text),
    _required("size", sa.BigInteger),
    sa.Column("base", Digest),
    _required("writable_until", sa.Double),
    sa.Column("upload_id", _ID, index=True),
    sa.Column("chosen", sa.Boolean),  # true or null: nulls never collide in the unique index
    sa.Column("delete_after", sa.Double, index=True),
    # Something let go of it, so collection should see whether anything still needs it.
    sa.Column("released_at", sa.Double, index=True),
    sa.Column("damaged_at", sa.Double, index=True),
    sa.Column("format", sa.Integer, nullable=False, server_default="1"),
    sa.UniqueConstraint("project_id", "digest", "chosen"),
    sa.Index(None, "project_id", "base"),
)

# Every journal entry that the store has, or is about to get. Until it is written, it has its body, and the id
# of the run whose acknowledgements wait for it.
records = sa.Table(
    "records",
    metadata,
    _required("key", sa.Text, primary_key=True),
    _required("number", sa.BigInteger, index=True),
    _required("subject", sa.Text, index=True),
    sa.Column("body", sa.LargeBinary),
    sa.Column("waiting_for", _ID, index=True),
    sa.Column("outdated_at", sa.Double, index=True),
)

# Telemetry, packed. The blocks of one series and attempt are sorted by step and do not overlap.
blocks = sa.Table(
    "blocks",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("series", sa.Text, primary_key=True),
    _required("attempt", sa.BigInteger, primary_key=True, autoincrement=False),
    _required("first_step", sa.BigInteger, primary_key=True, autoincrement=False),
    _required("last_step", sa.BigInteger),
    _required("extremes", sa.LargeBinary),
    _required("points", sa.LargeBinary),
    # The first step in it whose loss is not finite.
    sa.Column("broken_step", sa.BigInteger),
    # The store's copy may lack its points from this step on. `stamp` changes whenever the block does.
    sa.Column("uncopied_from", sa.BigInteger, server_default="0", index=True),
    _required("stamp", sa.BigInteger, server_default="0"),
    sa.Index(None, "run_id", "broken_step"),
    sa.Index(None, "run_id", "attempt", "last_step"),
)

# A span of steps whose values were replaced. It is `spliced` if older values go on after it.
repeats = sa.Table(
    "repeats",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    _required("series", sa.Text, primary_key=True),
    _required("attempt", sa.BigInteger, primary_key=True, autoincrement=False),
    _required("last_step", sa.BigInteger, primary_key=True, autoincrement=False),
    _required("first_step", sa.BigInteger),
    _required("spliced", sa.Boolean),
)

messages = _table(
    "messages",
    _owner("run_id", "runs"),
    _required("request_id", sa.Text),
    _required("attempt", sa.BigInteger),
    _required("level", sa.Text),
    _required("text", sa.Text),
    _required("timestamp_secs", sa.Double),
    # 1 until the store has a copy of it, and then null.
    sa.Column("uncopied", sa.Integer, server_default="1", index=True),
    sa.UniqueConstraint("run_id", "request_id"),
    sa.Index(None, "run_id", "id"),
)

# Every object of telemetry that the store may have. It outlives its run, until that object has been deleted.
segments = sa.Table(
    "segments",
    metadata,
    _required("key", sa.Text, primary_key=True),
    _required("run_id", _ID),
    _required("number", sa.BigInteger),
    # Null until it is known to have been written.
    sa.Column("size", sa.BigInteger),
    # Set while it is being written too, so that collection clears a write that never finishes.
    sa.Column("delete_after", sa.Double, index=True),
    sa.Index(None, "run_id", "number"),
)
