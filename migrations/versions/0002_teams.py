"""What teams need: holders, followers, joint saves, search, aliases, webhooks, grants and the audit log."""

import struct
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_SUMMARIZED = ("last", "min", "max", "saved_min", "saved_max")


def upgrade() -> None:
    op.add_column("runs", sa.Column("holding", sa.Text, nullable=False, server_default="{}"))
    op.add_column("runs", sa.Column("contested", sa.Boolean, nullable=True))
    op.create_index("ix_runs_contested", "runs", ["contested"])
    op.add_column("attempts", sa.Column("job", sa.Text, nullable=True))
    op.add_column("attempts", sa.Column("returned_to", sa.BigInteger, nullable=True))
    op.add_column("entries", sa.Column("contact_at", sa.Double, nullable=True))
    op.add_column("entries", sa.Column("logged_metrics", sa.Text, nullable=False, server_default="{}"))
    op.add_column("runs", sa.Column("late_metrics", sa.Text, nullable=False, server_default="[]"))
    op.create_table(
        "followers",
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("uid", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("done_version", sa.BigInteger, nullable=False),
        sa.Column("renewed_at", sa.Double, nullable=False),
        sa.Column("lease_secs", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("run_id", "uid", name="pk_followers"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], "fk_followers_run_id", ondelete="CASCADE"),
    )
    op.create_table(
        "repeats",
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("series", sa.Text, nullable=False),
        sa.Column("attempt", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("last_step", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("first_step", sa.BigInteger, nullable=False),
        sa.Column("spliced", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("run_id", "series", "attempt", "last_step", name="pk_repeats"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], "fk_repeats_run_id", ondelete="CASCADE"),
    )

    op.add_column("objects", sa.Column("format", sa.Integer, nullable=False, server_default="1"))
    op.create_table(
        "charges",
        sa.Column("id", _ID, nullable=False),
        sa.Column("project_id", _ID, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_charges"),
        sa.ForeignKeyConstraint(["project_id"], ["projects.id"], "fk_charges_project_id", ondelete="CASCADE"),
        sqlite_autoincrement=True,
    )

    op.add_column("entries", sa.Column("num_parts", sa.Integer, nullable=False, server_default="1"))
    op.add_column("holds", sa.Column("part", sa.Integer))
    op.add_column("holds", sa.Column("awaited", sa.Boolean))
    op.add_column("receipts", sa.Column("failure", sa.Text))
    op.add_column("leases", sa.Column("merged", sa.LargeBinary))
    op.add_column("leases", sa.Column("root", sa.LargeBinary))
    op.create_table(
        "parts",
        sa.Column("upload_id", _ID, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("job", sa.Text),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("summary", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("upload_id", "number", name="pk_parts"),
        sa.ForeignKeyConstraint(["upload_id"], ["uploads.id"], "fk_parts_upload_id", ondelete="CASCADE"),
    )

    op.add_column("blocks", sa.Column("broken_step", sa.BigInteger))
    op.add_column("blocks", sa.Column("uncopied_from", sa.BigInteger, server_default="0"))
    op.add_column("blocks", sa.Column("stamp", sa.BigInteger, nullable=False, server_default="0"))
    _mark_broken_blocks()
    op.add_column("messages", sa.Column("uncopied", sa.Integer, server_default="1"))
    op.create_table(
        "segments",
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger),
        sa.Column("delete_after", sa.Double),
        sa.PrimaryKeyConstraint("key", name="pk_segments"),
    )
    _add_search()
    _add_sharing()
    for table, *columns in [
        ("aliases", "entry_id"),
        ("aliases", "previous_id"),
        ("audit_events", "project_id", "subject", "number"),
        ("deliveries", "due_at"),
        ("deliveries", "webhook_id", "due_at"),
        ("grants", "project_id"),
        ("runs", "project_id", "diverged_step"),
        ("runs", "state", "project_id", "name"),
        ("runs", "unindexed"),
        ("runs", "unjudged"),
        *(("summaries", "project_id", "metric", name, "run_id") for name in ("stale", *_SUMMARIZED)),
        ("summaries", "stale"),
        ("terms", "term", "project_id", "name"),
        ("webhooks", "project_id"),
        ("blocks", "uncopied_from"),
        ("blocks", "run_id", "broken_step"),
        ("blocks", "run_id", "attempt", "last_step"),
        ("charges", "project_id"),
        ("leases", "merged"),
        ("messages", "uncopied"),
        ("segments", "delete_after"),
        ("segments", "run_id", "number"),
    ]:
        op.create_index("_".join(["ix", table, *columns]), table, columns)


def _add_search() -> None:
    """Every run and summary starts out of date. The service fills them in as they are asked for."""
    op.add_column("runs", sa.Column("unindexed", sa.Integer, server_default="1"))
    op.add_column("runs", sa.Column("unjudged", sa.BigInteger, server_default="1"))
    op.add_column("runs", sa.Column("diverged_step", sa.BigInteger))
    op.add_column("runs", sa.Column("diverged_attempt", sa.BigInteger))
    op.add_column("runs", sa.Column("lost_at", sa.Double))
    _create("terms", ["run_id", "term"], {"run_id": "runs"}, term=sa.Text, project_id=_ID, name=sa.Text)
    optional = [sa.Column("stale", sa.BigInteger), sa.Column("has_values", sa.Boolean)]
    optional += [sa.Column(name, sa.Double) for name in _SUMMARIZED]
    _create("summaries", ["run_id", "metric"], {"run_id": "runs"}, *optional, metric=sa.Text, project_id=_ID)
    of_step_records = "".join(
        f" UNION SELECT run_id, '{name}' FROM blocks WHERE series = ''"
        for name in ("grad_norm", "grad_norm_clipped", "loss")
    )
    op.execute(
        "INSERT INTO summaries (run_id, metric, project_id, stale) "
        "SELECT run_id, metric, project_id, 1 FROM (SELECT run_id, metric FROM scores "
        f"UNION SELECT run_id, series FROM blocks WHERE series <> ''{of_step_records}) AS named "
        "JOIN runs ON runs.id = run_id"
    )


def _add_sharing() -> None:
    op.add_column("projects", sa.Column("deleted_at", sa.Double))
    op.add_column("runs", sa.Column("labels", sa.Text, nullable=False, server_default="[]"))
    op.add_column("runs", sa.Column("notes", sa.Text, nullable=False, server_default=""))
    for table in ("runs", "entries"):
        op.add_column(table, sa.Column("created_by", sa.Text))
    for table in ("runs", "attempts"):
        op.add_column(table, sa.Column("provenance", sa.Text, nullable=False, server_default="null"))
    in_project = {"project_id": "projects"}
    _create("grants", ["token_id", "project_id"], {"token_id": "tokens", **in_project}, role=sa.Text)
    _create(
        "audit_events",
        ["id"],
        in_project,
        sa.Column("by", sa.Text),
        sa.UniqueConstraint("project_id", "number", name="uq_audit_events_project_id_number"),
        **dict.fromkeys(("action", "subject", "details"), sa.Text),
        number=sa.BigInteger,
        at=sa.Double,
    )
    _create(
        "aliases",
        ["project_id", "name"],
        {"entry_id": "entries", **in_project},
        sa.Column("previous_id", _ID),
        name=sa.Text,
        number=sa.BigInteger,
        moved_at=sa.Double,
    )
    _create(
        "webhooks",
        ["id"],
        in_project,
        sa.Column("created_by", sa.Text),
        **dict.fromkeys(("uid", "url", "events", "secret", "service_url"), sa.Text),
        created_at=sa.Double,
    )
    _create(
        "deliveries",
        ["id"],
        {"webhook_id": "webhooks"},
        sa.Column("due_at", sa.Double),
        sa.Column("error", sa.Text),
        uid=sa.Text,
        type=sa.Text,
        body=sa.LargeBinary,
        created_at=sa.Double,
        tries=sa.Integer,
    )


def _create(table: str, key: list[str], owners: dict[str, str], /, *others: Any, **required: Any) -> None:
    """`owners` are the columns that refer to other tables, and go when their row there does."""
    is_numbered = key == ["id"]
    kinds = dict.fromkeys([*key[:is_numbered], *owners], _ID) | required
    op.create_table(
        table,
        *(sa.Column(name, kind, nullable=False) for name, kind in kinds.items()),
        *others,
        sa.PrimaryKeyConstraint(*key, name=f"pk_{table}"),
        *(
            sa.ForeignKeyConstraint([name], [f"{owner}.id"], f"fk_{table}_{name}", ondelete="CASCADE")
            for name, owner in owners.items()
        ),
        sqlite_autoincrement=is_numbered,
    )


def _mark_broken_blocks() -> None:
    """A block's extremes include its first NaN and its first infinity. One NaN stands for an absent loss."""
    sql, broken = op.get_bind(), []
    blocks = sa.text("SELECT run_id, attempt, first_step, extremes FROM blocks WHERE series = ''")
    for run_id, attempt, first_step, extremes in sql.execute(blocks):
        for step, loss in struct.iter_unpack("<q16xQ", extremes):
            if loss >> 52 & 0x7FF == 0x7FF and loss != 0x7FF8_0000_0000_0001:
                broken.append({"run": run_id, "attempt": attempt, "first": first_step, "step": step})
                break
    if broken:
        own = "run_id = :run AND series = '' AND attempt = :attempt AND first_step = :first"
        sql.execute(sa.text(f"UPDATE blocks SET broken_step = :step WHERE {own}"), broken)
