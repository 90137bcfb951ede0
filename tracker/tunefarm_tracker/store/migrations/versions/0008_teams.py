"""The store gets a sequence of its own, sizes that can be searched, and tables for what is imported."""

import sqlalchemy as sa
from alembic import op

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm_tracker.store.problems import extents_of

revision, down_revision = "0008", "0007"

_TIMES = {
    "jobs": "created_unix_s",
    "trials": "finished_unix_s",
    "entries": "updated_unix_s",
    "problems": "used_unix_s",
}


def upgrade() -> None:
    op.create_table("clock", sa.Column("unix_s", sa.Double, nullable=False))
    latest = " UNION ALL ".join(f"SELECT max({column}) AS unix_s FROM {table}" for table, column in _TIMES.items())
    op.execute(f"INSERT INTO clock SELECT unix_s FROM ({latest}) AS times WHERE unix_s > 0 ORDER BY 1 DESC LIMIT 1")
    op.add_column("jobs", sa.Column("stamp", sa.Double, nullable=False, server_default="0"))
    op.execute("UPDATE jobs SET stamp = created_unix_s")
    op.add_column("jobs", sa.Column("verifies", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_index("entries_in_order", "entries", ["updated_unix_s"])
    _add_extents()
    op.create_table(
        "imported_schedules",
        sa.Column("problem", sa.Text, sa.ForeignKey("problems.key"), primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("variants", sa.JSON, nullable=False),
        sa.Column("job", sa.Text),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("template", "state", "message", "submitter")),
    )
    op.create_index("imported_schedules_by_state", "imported_schedules", ["state", "problem"])
    op.create_table(
        "staged_imports",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("import_id", sa.Text, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )


def _add_extents() -> None:
    op.add_column("problems", sa.Column("extents", sa.Text))
    problems = sa.table("problems", sa.column("key"), sa.column("workload", sa.JSON), sa.column("extents"))
    connection = op.get_bind()
    found = connection.execute(sa.select(problems.c.key, problems.c.workload))
    if rows := [{"own": key, "extents": extents_of(workload_from_spec(spec))} for key, spec in found]:
        connection.execute(problems.update().where(problems.c.key == sa.bindparam("own")), rows)
