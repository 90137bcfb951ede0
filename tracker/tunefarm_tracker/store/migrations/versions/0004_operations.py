"""Tokens, submitters, the standing of devices, and trials that are set aside."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("created_unix_s", sa.Double, nullable=False),
        sa.Column("revoked_unix_s", sa.Double),
    )
    op.add_column("jobs", sa.Column("submitter", sa.Text, nullable=False, server_default="owner"))
    op.add_column("jobs", sa.Column("precedence", sa.Integer, nullable=False, server_default="0"))
    op.create_index("jobs_by_state", "jobs", ["state"])
    op.add_column("devices", sa.Column("driver", sa.Text, nullable=False, server_default=""))
    op.add_column("devices", sa.Column("standing", sa.JSON(none_as_null=True)))
    op.add_column("trials", sa.Column("finished_unix_s", sa.Double))
    op.add_column("trials", sa.Column("set_aside", sa.Text))
