"""A trial keeps its invoker, hosts with different compilers keep their own searches, and baselines are stored."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
SEARCH_KEY = ("problem_id", "device_id", "solver", "effort", "limits", "solver_version", "source_hash", "compiler")


def upgrade() -> None:
    op.add_column("trials", sa.Column("prepared_time_us", sa.Double()))
    op.add_column("trials", sa.Column("margin_us", sa.Double(), nullable=False, server_default="0"))
    op.add_column("trials", sa.Column("alignment_bytes", sa.Integer(), nullable=False, server_default="16"))
    op.add_column("trials", sa.Column("invoker_json", sa.Text()))
    op.add_column("trials", sa.Column("merged", sa.Boolean(), nullable=False, server_default=sa.false()))
    _keep_served_invokers(op.get_bind())
    op.drop_table("answers")

    with op.batch_alter_table("searches") as searches:
        searches.add_column(sa.Column("merged", sa.Boolean(), nullable=False, server_default=sa.false()))
        searches.drop_constraint("pk_searches", type_="primary")
        searches.create_primary_key("pk_searches", list(SEARCH_KEY))

    op.create_table(
        "baselines",
        sa.Column("problem_id", ROW_ID, sa.ForeignKey("problems.id", name="fk_baselines_problem_id"), nullable=False),
        sa.Column("device_id", ROW_ID, sa.ForeignKey("devices.id", name="fk_baselines_device_id"), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("facts", sa.JSON(), nullable=False),
        sa.Column("measured_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("problem_id", "device_id", "version", name="pk_baselines"),
    )
    op.add_column("jobs", sa.Column("baseline", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("job_tasks", sa.Column("began_at", sa.Double()))
    op.add_column("job_tasks", sa.Column("baseline_us", sa.Double()))


def _keep_served_invokers(connection: sa.Connection) -> None:
    """Format 0001 kept invokers only inside saved answers. Each now goes to the trial that it was served for."""
    code_ids = set(connection.scalars(sa.text("SELECT id FROM code_objects")))
    read = sa.text("SELECT body FROM answers WHERE problem_id = :problem_id AND device_id = :device_id")
    write = sa.text(
        "UPDATE trials SET invoker_json = :invoker WHERE problem_id = :problem_id AND device_id = :device_id"
        " AND solver = :solver AND config = :config AND time_us = :time_us"
    )
    for subject in connection.execute(sa.text("SELECT problem_id, device_id FROM answers")).mappings().all():
        for candidate in json.loads(bytes(connection.execute(read, dict(subject)).scalar_one()))["candidates"]:
            if all(launch["code"] in code_ids for launch in candidate["invoker"]["launches"]):
                config = json.dumps(candidate["config"], sort_keys=True, separators=(",", ":"))
                connection.execute(
                    write, {**subject, **candidate, "config": config, "invoker": json.dumps(candidate["invoker"])}
                )
