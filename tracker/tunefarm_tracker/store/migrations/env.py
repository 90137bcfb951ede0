"""Alembic runs this to apply the migrations, on the connection and in the transaction that `Database` gives it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True, render_as_batch=True)
context.run_migrations()
