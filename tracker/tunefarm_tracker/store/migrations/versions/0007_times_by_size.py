"""A range's trials keep their time at each size."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("trials", sa.Column("by_size", sa.JSON(none_as_null=True)))
