"""The store gets a sequence of its own, searchable sizes, tables for imports, a history of entries, and ages."""

import time

import sqlalchemy as sa
from alembic import op

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm_tracker.store.tables.problems import extents_of

revision, down_revision = "0008", "0007"

_TIMES = {
    "jobs": "created_unix_s",
    "trials": "finished_unix_s",
    "entries": "updated_unix_s",
    "problems": "used_unix_s",
}


def upgrade() -> None:
    _add_clock()
    op.add_column("jobs", sa.Column("stamp", sa.Double, nullable=False, server_default="0"))
    op.execute("UPDATE jobs SET stamp = created_unix_s")
    op.add_column("jobs", sa.Column("verifies", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_index("entries_in_order", "entries", ["updated_unix_s"])
    _add_extents()
    _add_history()
    _add_ages()
    op.create_table(
        "imported_schedules",
        sa.Column("problem", sa.Text, sa.ForeignKey("problems.key"), primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("variants", sa.JSON, nullable=False),
        sa.Column("job", sa.Text),
        sa.Column("device", sa.Text),
        sa.Column("judged_unix_s", sa.Double),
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


def _add_clock() -> None:
    """It starts past every stored time, since this host's clock may be behind the one that wrote them."""
    clock, connection = op.create_table("clock", sa.Column("unix_s", sa.Double, nullable=False)), op.get_bind()
    times = [connection.scalar(sa.text(f"SELECT max({column}) FROM {table}")) for table, column in _TIMES.items()]
    healths = connection.scalars(sa.select(sa.table("devices", sa.column("standing", sa.JSON))))
    times += [health.get("sound_unix_s") for health in healths if health]
    if latest := max(filter(None, times), default=None):
        op.bulk_insert(clock, [{"unix_s": latest}])


def _add_history() -> None:
    op.add_column("entries", sa.Column("verified_unix_s", sa.Double, nullable=False, server_default="0"))
    op.add_column("entries", sa.Column("scope", sa.JSON(none_as_null=True)))
    op.execute("UPDATE entries SET verified_unix_s = updated_unix_s")
    op.create_table(
        "entry_history",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("problem", sa.Text, sa.ForeignKey("problems.key"), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("slot", "device")),
        sa.Column("verified_unix_s", sa.Double, nullable=False),
        sa.Column("entry", sa.JSON(none_as_null=True)),
        *(sa.Column(name, sa.Text) for name in ("source", "binary")),
        sqlite_autoincrement=True,
    )
    op.create_index("entry_history_by_slot", "entry_history", ["problem", "slot"])
    for table in ("entries", "entry_history"):
        for column in ("source", "binary"):
            op.create_index(f"{table}_by_{column}", table, [column])


def _add_ages() -> None:
    """Nothing says when a device was last seen, so its age counts from the upgrade."""
    op.add_column("devices", sa.Column("seen_unix_s", sa.Double, nullable=False, server_default="0"))
    op.execute(sa.text("UPDATE devices SET seen_unix_s = :now").bindparams(now=time.time()))
    op.add_column("jobs", sa.Column("changed_unix_s", sa.Double))
    op.execute("UPDATE jobs SET changed_unix_s = (SELECT max(finished_unix_s) FROM trials WHERE job = jobs.id)")


def _add_extents() -> None:
    op.add_column("problems", sa.Column("extents", sa.Text))
    problems = sa.table("problems", sa.column("key"), sa.column("workload", sa.JSON), sa.column("extents"))
    connection = op.get_bind()
    found = connection.execute(sa.select(problems.c.key, problems.c.workload))
    if rows := [{"own": key, "extents": extents_of(workload_from_spec(spec))} for key, spec in found]:
        connection.execute(problems.update().where(problems.c.key == sa.bindparam("own")), rows)
