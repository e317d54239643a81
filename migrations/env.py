"""Alembic's entry point. The service passes a connection on which it holds the migration lock."""

from alembic import context

from milepost_server.db.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
context.run_migrations()
