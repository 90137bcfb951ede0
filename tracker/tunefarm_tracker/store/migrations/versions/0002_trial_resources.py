"""Trials keep what the compiler reported of them, for the cost model."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("trials", sa.Column("resources", sa.JSON(none_as_null=True)))
