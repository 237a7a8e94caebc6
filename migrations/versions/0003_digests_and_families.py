"""Each stored invoker gets a digest, and there are tables for families and for tuning that jobs left undone.

Imported files list the uploads that they came in, and jobs keep the notes on how their workload was read.
"""

import hashlib

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
BATCH = 1000


def upgrade() -> None:
    op.add_column("trials", sa.Column("digest", sa.Text()))
    _add_digests(op.get_bind())
    # These were given up after 30 s, which MIOpen's first call can exceed. They will be measured again.
    op.execute("DELETE FROM baselines WHERE CAST(facts AS TEXT) LIKE '%PyTorch stalled, and was given up%'")
    op.create_table(
        "families",
        sa.Column("device_id", ROW_ID, sa.ForeignKey("devices.id", name="fk_families_device_id"), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("code_ids", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("merged", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.PrimaryKeyConstraint("device_id", "family", "id", name="pk_families"),
    )
    op.create_table(
        "pending",
        sa.Column("device_id", ROW_ID, sa.ForeignKey("devices.id", name="fk_pending_device_id"), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("weight", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("device_id", "key", name="pk_pending"),
    )
    _change_jobs()
    _limit_margins()
    _stop_guessing_machines(op.get_bind())


def _limit_margins() -> None:
    """A former winner is no longer kept against a lead of over 5%, so lists must show its rival as answers do."""
    same = "trials.problem_id = results.problem_id AND trials.device_id = results.device_id"
    too_wide = "margin_us > 0.05 * trials.time_us"
    op.execute(
        "UPDATE results SET (solver, config, time_us, workspace_bytes) = ("
        f" SELECT solver, config, time_us, workspace_bytes FROM trials WHERE {same} AND outcome = 'ok'"
        " ORDER BY time_us LIMIT 1"
        ") WHERE library = 'hipfind' AND EXISTS ("
        f" SELECT 1 FROM trials WHERE {same} AND trials.time_us = results.time_us AND {too_wide})"
    )
    op.execute(f"UPDATE trials SET margin_us = 0, message = '' WHERE {too_wide}")


def _change_jobs() -> None:
    op.add_column("jobs", sa.Column("notes", sa.JSON()))
    op.execute("UPDATE jobs SET notes = '[]'")
    op.drop_column("job_tasks", "began_at")


def _stop_guessing_machines(connection: sa.Connection) -> None:
    """Files that had been sorted into one machine count as one upload. One that a later state hid now stands alone."""
    op.add_column("miopen_files", sa.Column("origin_named", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.add_column("miopen_files", sa.Column("uploads", sa.JSON()))
    op.execute("UPDATE miopen_files SET uploads = '[]'")
    files = sa.table("miopen_files", sa.column("id"), sa.column("origin_named"), sa.column("uploads", sa.JSON()))
    unnamed = sa.text("SELECT id, machine, replaced_by FROM miopen_files WHERE machine IS NOT NULL")
    for file_id, machine, replaced_by in connection.execute(unnamed).all():
        uploads = [] if replaced_by else [machine]
        connection.execute(files.update().where(files.c.id == file_id).values(origin_named=False, uploads=uploads))
    op.drop_column("miopen_files", "machine")
    op.drop_column("miopen_files", "replaced_by")


def _add_digests(connection: sa.Connection) -> None:
    read = sa.text(
        "SELECT trials.id, network_config, invoker_json FROM trials JOIN problems ON problems.id = problem_id"
        f" WHERE invoker_json IS NOT NULL AND trials.id > :after ORDER BY trials.id LIMIT {BATCH}"
    )
    write = sa.text("UPDATE trials SET digest = :digest WHERE id = :id")
    after = -1
    while found := connection.execute(read, {"after": after}).all():
        digests = [
            {"id": trial_id, "digest": hashlib.sha256(f"{network_config}\0{invoker_json}".encode()).hexdigest()}
            for trial_id, network_config, invoker_json in found
        ]
        connection.execute(write, digests)
        after = found[-1].id
