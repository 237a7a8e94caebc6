"""Each stored invoker gets a digest, and there are tables for families and for tuning that jobs left undone."""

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
