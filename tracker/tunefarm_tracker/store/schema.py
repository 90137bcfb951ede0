"""The tables. A change here needs a migration, and `REVISION` then names it."""

import time

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

REVISION = "0008"

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")

clock = Table("clock", metadata, Column("unix_s", Double, nullable=False))  # One row: the last stamp.

targets = Table(
    "targets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("spec", JSON, nullable=False),
)

devices = Table(
    "devices",
    metadata,
    Column("id", Text, primary_key=True),
    Column("host", Text, nullable=False),
    Column("target", Text, ForeignKey("targets.name"), nullable=False),
    Column("cores", Integer, nullable=False),
    Column("memory_bytes", BigInteger, nullable=False),
    Column("driver", Text, nullable=False, server_default=""),
    Column("standing", JSON(none_as_null=True)),  # A DeviceHealth.
    Column("seen_unix_s", Double, nullable=False, server_default="0"),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sha256", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_unix_s", Double, nullable=False),
    Column("revoked_unix_s", Double),
)

problems = Table(
    "problems",
    metadata,
    Column("key", Text, primary_key=True),
    Column("workload", JSON, nullable=False),  # As it was first spelt.
    Column("variant", Text, nullable=False),
    Column("target", Text, ForeignKey("targets.name"), nullable=False),
    Column("timing", Text, nullable=False),
    Column("family", Text),  # The template that tunes it.
    Column("used_unix_s", Double, nullable=False, server_default="0"),
    Column("choices", LargeBinary),
    Column("extents", Text),  # The workload's sizes, with spaces between them. Null for a range.
    Index("problems_by_variant", "variant", "target"),
    Index("problems_by_family", "family", "used_unix_s"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False),
    Column("request_id", Text, nullable=False),
    Column("workload", JSON, nullable=False),
    Column("target", Text, nullable=False),  # As asked, and then as chosen.
    Column("problem", Text, ForeignKey("problems.key")),
    Column("budget", JSON, nullable=False),
    Column("state", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("spent_s", Double, nullable=False),
    Column("best", JSON(none_as_null=True)),
    Column("created_unix_s", Double, nullable=False),
    Column("submitter", Text, nullable=False, server_default="owner"),
    Column("precedence", Integer, nullable=False, server_default="0"),
    Column("stamp", Double, nullable=False, server_default="0"),  # When it was accepted, in the store's sequence.
    Column("verifies", Boolean, nullable=False, server_default=false()),  # It only verifies imported schedules.
    Column("changed_unix_s", Double, onupdate=lambda: time.time()),  # So for one that has ended, when it did.
    Index("jobs_by_state", "state"),
    UniqueConstraint("id", name="one_job_an_id"),
    UniqueConstraint("request_id", name="one_job_a_request"),
)
UNFINISHED = jobs.c.state.in_(("queued", "running"))

trials = Table(
    "trials",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("job", Text, ForeignKey("jobs.id")),
    Column("problem", Text, ForeignKey("problems.key"), nullable=False),
    Column("schedule", Text, nullable=False),
    Column("template", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("config", JSON, nullable=False),
    Column("binary", Text),
    Column("lease", Text),
    Column("outcome", Text),  # Null until there is a result.
    Column("latency_us", Double),
    Column("yardstick_us", Double),  # The baseline's time, from samples interleaved with the trial's.
    Column("samples_us", JSON(none_as_null=True)),
    Column("message", Text),
    Column("origin", Text),
    Column("device", Text),
    Column("resources", JSON(none_as_null=True)),
    Column("finished_unix_s", Double),
    Column("set_aside", Text),  # Why it may guide no search and no model.
    Column("by_size", JSON(none_as_null=True)),  # For a range: sizes, latency and baseline, wherever it was timed.
    UniqueConstraint("job", "schedule", name="one_trial_a_schedule"),
    Index(
        "trials_in_order", "job", "id", sqlite_where=text("job IS NOT NULL"), postgresql_where=text("job IS NOT NULL")
    ),
    Index("trials_by_speed", "problem", "latency_us"),
    Index("trials_by_schedule", "problem", "schedule"),
    Index("trials_by_outcome", "job", "outcome", "latency_us"),
    sqlite_autoincrement=True,
)
SUPERSEDED = "job {} measured its workload afresh"
# A superseded trial guides nothing, but unlike others that are set aside it still tells how its own job went.
TRUSTED = trials.c.set_aside.is_(None) | trials.c.set_aside.like(SUPERSEDED.format("%"))

artifacts = Table(
    "artifacts",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

entries = Table(
    "entries",
    metadata,
    Column("problem", Text, ForeignKey("problems.key"), primary_key=True),
    Column("slot", Text, primary_key=True),  # Empty, or for a user's kernel its schedule's digest.
    Column("template", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("config", JSON, nullable=False),
    Column("entrypoint", JSON, nullable=False),
    Column("source", Text, nullable=False),  # An artifact's digest, as is the binary.
    Column("binary", Text, nullable=False),
    Column("compiler", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("figures", JSON, nullable=False),
    Column("updated_unix_s", Double, nullable=False),  # The stamp at which it entered this table.
    Column("verified_unix_s", Double, nullable=False, server_default="0"),  # Earlier, if a quarantine brought it back.
    Column("scope", JSON(none_as_null=True)),  # For a user's kernel, a Scope.
    Index("entries_in_order", "updated_unix_s"),
    Index("entries_by_source", "source"),
    Index("entries_by_binary", "binary"),
)

entry_history = Table(
    "entry_history",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("problem", Text, ForeignKey("problems.key"), nullable=False),
    Column("slot", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("verified_unix_s", Double, nullable=False),
    Column("entry", JSON(none_as_null=True)),  # A whole row of entries. Null says that the device emptied the slot.
    Column("source", Text),
    Column("binary", Text),
    Index("entry_history_by_slot", "problem", "slot"),
    Index("entry_history_by_source", "source"),
    Index("entry_history_by_binary", "binary"),
    sqlite_autoincrement=True,
)

imported_schedules = Table(
    "imported_schedules",
    metadata,
    Column("problem", Text, ForeignKey("problems.key"), primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("template", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("variants", JSON, nullable=False),  # One config, or those of a range.
    Column("job", Text),  # The last that set out to verify it.
    Column("device", Text),  # The one whose result the verdict rests on.
    Column("judged_unix_s", Double),  # That result's stamp.
    Column("state", Text, nullable=False),  # waiting, verifying, verified, failed or guiding
    Column("message", Text, nullable=False),
    Column("submitter", Text, nullable=False),
    Index("imported_schedules_by_state", "state", "problem"),
)

staged_imports = Table(
    "staged_imports",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("import_id", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),  # Some of its trials. An empty one says that all are here.
    sqlite_autoincrement=True,
)

models = Table(
    "models",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("family", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("artifact", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("trials", Integer, nullable=False),
    Column("last_trial", BigInteger, nullable=False),
    Column("report", JSON, nullable=False),
    Column("created_unix_s", Double, nullable=False),
    sqlite_autoincrement=True,
)
