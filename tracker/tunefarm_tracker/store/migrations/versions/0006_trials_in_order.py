"""A page of a long job's trials needs no sorting."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0006", "0005"


def upgrade() -> None:
    of_a_job = sa.text("job IS NOT NULL")  # So an import pays nothing for it.
    op.create_index("trials_in_order", "trials", ["job", "id"], sqlite_where=of_a_job, postgresql_where=of_a_job)
