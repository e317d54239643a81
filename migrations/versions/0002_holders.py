"""Who holds a run, and what its entries need so that no ordinary mistake deletes or sidelines one."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("holding", sa.Text, nullable=False, server_default="{}"))
    op.add_column("runs", sa.Column("contested", sa.Boolean, nullable=True))
    op.create_index("ix_runs_contested", "runs", ["contested"])
    op.add_column("attempts", sa.Column("job", sa.Text, nullable=True))
    op.add_column("attempts", sa.Column("returned_to", sa.BigInteger, nullable=True))
    op.add_column("entries", sa.Column("contact_at", sa.Double, nullable=True))
    op.add_column("entries", sa.Column("logged_metrics", sa.Text, nullable=False, server_default="{}"))
