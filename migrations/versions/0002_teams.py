"""Who holds a run, what retention needs, followers, objects' formats, joint saves, and telemetry's copy."""

import struct

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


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
    for table, *columns in [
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
