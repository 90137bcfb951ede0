"""Models become bundles with a history, and recordings join the pool."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("problems", sa.Column("family", sa.Text))
    op.add_column("problems", sa.Column("used_unix_s", sa.Double, nullable=False, server_default="0"))
    op.add_column("problems", sa.Column("choices", sa.LargeBinary))
    op.execute("UPDATE problems SET family = (SELECT max(template) FROM trials WHERE trials.problem = problems.key)")
    op.create_index("problems_by_family", "problems", ["family", "used_unix_s"])
    op.drop_index("trials_by_problem", "trials")
    op.create_index("trials_by_speed", "trials", ["problem", "latency_us"])
    op.create_index("trials_by_schedule", "trials", ["problem", "schedule"])
    # An earlier model has seen the trials that are now held out. The next job trains a new one from the same pool.
    op.execute("DELETE FROM artifacts WHERE digest IN (SELECT artifact FROM models)")
    op.drop_table("models")
    op.create_table(
        "models",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("family", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("artifact", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("last_trial", sa.BigInteger, nullable=False),
        sa.Column("report", sa.JSON, nullable=False),
        sa.Column("created_unix_s", sa.Double, nullable=False),
        sqlite_autoincrement=True,
    )
