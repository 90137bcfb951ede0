"""A user's kernel may have several entries, since its lists of values are not in its key."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0005", "0004"


def upgrade() -> None:
    texts = ("template", "source", "binary", "compiler", "origin", "device")
    columns: list[sa.Column[Any]] = [
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("config", "entrypoint", "figures")),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("updated_unix_s", sa.Double, nullable=False),
    ]
    names = ", ".join(f'"{column.name}"' for column in columns)
    problem = sa.Column("problem", sa.Text, sa.ForeignKey("problems.key"), primary_key=True)
    op.create_table("slotted_entries", problem, sa.Column("slot", sa.Text, primary_key=True), *columns)
    op.execute(f"INSERT INTO slotted_entries (problem, slot, {names}) SELECT problem, '', {names} FROM entries")
    op.drop_table("entries")
    op.rename_table("slotted_entries", "entries")
